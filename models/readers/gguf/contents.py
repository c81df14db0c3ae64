"""A GGUF model's tensors, with what llama.cpp's converter did to them undone."""

import functools
import re

import numpy as np

from ....common.errors import UserError
from ...architecture import Architecture, MatrixKey, MoeSpec, NgramSpec
from ...families.common import spellings
from ...families.gguf import NGRAM_TABLE, ROPE_FACTORS, GgufForm
from ...hf.config import Config
from ...hf.tensor_files import TensorFiles, TensorInfo
from ...network.attention import AttentionSpec
from ...network.indexed import IndexedSpec
from ...network.latent import LatentSpec
from ...network.recurrence import DeltaSpec
from ..ngram_table import NgramTable
from ..stored import Contents, Shape, Stored, expert_shapes, values_of
from . import recurrence
from .blocks import BLOCK_TYPES
from .description import Description
from .places import Shards

_OWN_NAMES = {"embedding": "token_embd.weight", "norm.weight": "output_norm.weight", "head": "output.weight"}
_OWN_NAMES |= {"norm.scale": "output_hc_norm.weight"}
_OWN_NAMES |= {f"norm.{x}.weight": f"output_hc_{x}.weight" for x in ("down", "up")}
_OFFSET = re.compile(r"(norm\.weight|(?<!output_)scale)$")  # The parameters that have `Architecture.norm_offset`.
# Newer files hold two matrices that read the same input as one.
_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
_JOINED |= {f"hc_{x}_down_inject": (f"hc_{x}_down", f"hc_{x}_inject") for x in ("attn", "ffn")}
_HALVES = "drafter.embedding_projection.weight", "drafter.hidden_projection.weight"  # Of one matrix's inputs.
_HASHING = "layer_multipliers", "head_vocab_sizes", "head_offsets"
_QKV = "attn_q", "attn_k", "attn_v"
_EXPERT_MATRICES: tuple[str, ...] = "gate", "up", "down"


class Gguf(Contents):
    """Nothing but reading needs the files to be here."""

    advice = "it is of a variant of the model that is not supported, or was converted wrongly"

    def __init__(self, shards: Shards, description: Description, form: GgufForm) -> None:
        self._tensors, self._metadata, self._form = description.tensors, description.metadata, form
        self._joined_rows: dict[str, dict[str, int]] = {}  # Of each half that has been asked for.
        mapped = {
            name: TensorInfo(shards.folder / each.shard, (*each.shape[:-1], each.row_bytes), "U8", each.offset)
            if each.kind in BLOCK_TYPES
            else TensorInfo(shards.folder / each.shard, each.shape, each.kind, each.offset)
            for name, each in self._tensors.items()
        }
        super().__init__(TensorFiles(shards.folder / next(iter(shards.sizes)), mapped))
        self.used |= {ROPE_FACTORS} if form.rope_factors else set()

    def has(self, architecture: Architecture, key: MatrixKey) -> bool:
        return self._name(architecture, key) in self._tensors

    def parameter(self, architecture: Architecture, key: MatrixKey, shape: Shape) -> Stored:
        if architecture.norm_offset and _OFFSET.search(key[1]):  # The converter has added it.
            return self._stored(architecture, key, shape).viewed(shape, lambda x: x - architecture.norm_offset)
        return self._stored(architecture, key, shape)

    def _name(self, architecture: Architecture, key: MatrixKey) -> str:
        layer, path = key
        if layer is None:
            return _OWN_NAMES[path]
        return f"blk.{layer}.{spellings(self._form.names, architecture.layers[layer], path)[0]}"

    def _stored(self, architecture: Architecture, key: MatrixKey, shape: Shape) -> Stored:
        (layer, path), name = key, self._name(architecture, key)
        if layer is None:
            return self._find(name, shape)
        module, suffix = name.split(".")[-2:]
        attention, fused = architecture.layers[layer].mixer, f"blk.{layer}.attn_qkv.{suffix}"
        if isinstance(attention, LatentSpec) and module == "attn_kv_b" and name not in self._tensors:
            return self._expansion(layer, attention, shape)
        if isinstance(attention, DeltaSpec) and path.startswith("attention."):
            return recurrence.restored(self._maybe_joined(name, shape), name.split(".")[2], attention.sizes)
        if path in _HALVES:
            both = self._find(name, (shape[0], 2 * shape[1]))
            return both.viewed(shape, lambda x: np.hsplit(x, 2)[_HALVES.index(path)])
        if isinstance(attention, IndexedSpec):
            if path == "attention.index_proj.weight":
                return self._indexer(name, attention, shape)
            attention = attention.attention
        if module not in _QKV or not isinstance(attention, AttentionSpec):
            return self._maybe_joined(name, shape)
        if fused in self._tensors:
            queries = attention.heads * (1 + attention.gated)
            sizes = [heads * attention.head_size for heads in (queries, attention.kv_heads, attention.kv_heads)]
            stored = self._find(fused, (sum(sizes), *shape[1:])).part(sum(sizes[: _QKV.index(module)]), shape[0])
        else:
            stored = self._find(name, shape)
        if self._form.interleaves_pairs and module != "attn_v":
            return stored.taken(shape[0], functools.partial(_in_halves, attention.head_size))
        return stored

    def experts(self, architecture: Architecture, layer: int, moe: MoeSpec) -> list[list[Stored]]:
        count, width, hidden = moe.experts, moe.width, architecture.hidden
        prefix, matrices = f"blk.{layer}.ffn_", list(zip(_EXPERT_MATRICES, expert_shapes(width, hidden), strict=True))
        if f"{prefix}gate.0.weight" in self._tensors:  # As Mixtral's first files have them.
            return [[self._find(f"{prefix}{name}.{e}.weight", shape) for name, shape in matrices] for e in range(count)]
        if f"{prefix}gate_up_exps.weight" in self._tensors:
            matrices[:2] = [("gate_up", (2 * width, hidden))]
        stacks = [
            self._find(f"{prefix}{name}_exps.weight", (count, *shape)).unstacked(2 if name == "gate_up" else 1)
            for name, shape in matrices
        ]
        return [[matrix for stack in stacks for matrix in stack[expert]] for expert in range(count)]

    def ngram_table(self, layer: int, spec: NgramSpec) -> NgramTable:
        if (tensor := self._tensors.get(NGRAM_TABLE)) is None:
            raise self.lacking([NGRAM_TABLE])
        self._find(NGRAM_TABLE, (tensor.shape[0], spec.width // spec.heads))
        metadata, block = Config(self._metadata, str(self.files.origin)), BLOCK_TYPES.get(tensor.kind)
        multipliers, sizes, offsets = (
            np.array(metadata.require(f"{self._form.architecture}.ple.{name}", list), np.int64) for name in _HASHING
        )
        if (len(multipliers), len(sizes), len(offsets)) != (spec.length, spec.heads, spec.heads):
            raise UserError(f"{self.files.origin} has the wrong count of numbers to hash n-grams with; {self.advice}")
        values = (lambda rows: block.decode(rows).values()) if block else np.float32
        return NgramTable(spec, (multipliers, sizes, offsets), self.files, [NGRAM_TABLE], values)

    def _maybe_joined(self, name: str, shape: Shape) -> Stored:
        module = name.split(".")[2]
        for joined, halves in _JOINED.items():
            if module in halves and (whole := name.replace(module, joined)) in self._tensors:
                rows, asked = self._tensors[whole].shape[0], self._joined_rows.setdefault(whole, {})
                asked[module] = shape[0]
                stored = self._find(whole, (sum(asked.values()) if len(asked) == len(halves) else rows, shape[1]))
                return stored.part(halves.index(module) * (rows - shape[0]), shape[0])
        return self._find(name, shape)

    def _indexer(self, name: str, spec: IndexedSpec, shape: Shape) -> Stored:
        """The converter parts its queries from its key."""
        queries = self._find(name, (shape[0] - spec.head_size, shape[1]))
        key = self._find(name.replace("q_proj", "k_proj"), (spec.head_size, shape[1]))
        return queries.viewed(shape, lambda x: np.concatenate([x, values_of(key.read())], dtype=np.float32))

    def _expansion(self, layer: int, spec: LatentSpec, shape: Shape) -> Stored:
        """The converter parts each head's keys from its values, and transposes the keys."""
        keys = self._find(f"blk.{layer}.attn_k_b.weight", (spec.heads, spec.rank, spec.plain_size))
        values = self._find(f"blk.{layer}.attn_v_b.weight", (spec.heads, spec.value_size, spec.rank))

        def read(rows: slice) -> np.ndarray:
            heads = zip(keys.unstacked(), values.unstacked(), strict=True)
            return np.concatenate([x for (k,), (v,) in heads for x in (values_of(k.read()).T, values_of(v.read()))])[
                rows
            ]

        return Stored(keys.name, shape, None, read)

    def _find(self, name: str, shape: Shape) -> Stored:
        if (tensor := self._tensors.get(name)) is None:
            raise self.lacking([name])
        if (1, *tensor.shape) == shape:  # The converter and the quantiser may each drop an axis of one row.
            return self._find(name, tensor.shape).viewed(shape, np.atleast_2d)
        if tensor.shape != shape:
            raise self.misshapen(name, tensor.shape, shape)
        self.used.add(name)
        read = functools.partial(self.files.read, name)
        if block := BLOCK_TYPES.get(tensor.kind):
            return Stored(name, shape, block.encoding, lambda rows: block.decode(read(rows)))
        return Stored(name, shape, None, read)


def _in_halves(head_size: int, rows: np.ndarray) -> np.ndarray:
    """RoPE's pairs are (i, i + D / 2) for us, and (2i, 2i + 1) in the file."""
    half, pair = np.divmod(rows % head_size, head_size // 2)
    return rows // head_size * head_size + 2 * pair + half
