"""A GGUF model's tensors, with what llama.cpp's converter did to them undone."""

import functools

import numpy as np

from ...architecture import Architecture, MatrixKey, MoeSpec
from ...families.common import spellings
from ...families.gguf import ROPE_FACTORS, GgufForm
from ...hf.tensor_files import TensorFiles, TensorInfo
from ...network.attention import AttentionSpec
from ...network.latent import LatentSpec
from ...network.recurrence import DeltaSpec
from ..stored import Contents, Shape, Stored, expert_shapes, values_of
from . import recurrence
from .blocks import BLOCK_TYPES
from .description import Description
from .places import Shards

_OWN_NAMES = {"embedding": "token_embd.weight", "norm.weight": "output_norm.weight", "head": "output.weight"}
_QKV = "attn_q", "attn_k", "attn_v"
_EXPERT_MATRICES: tuple[str, ...] = "gate", "up", "down"


class Gguf(Contents):
    """Nothing but reading needs the files to be here."""

    advice = "it is of a variant of the model that is not supported, or was converted wrongly"

    def __init__(self, shards: Shards, description: Description, form: GgufForm) -> None:
        self._tensors, self._form = description.tensors, form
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
        if architecture.norm_offset and key[1].endswith("norm.weight"):  # The converter has added it.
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
            return recurrence.restored(self._find, self._tensors, name, shape, attention.sizes)
        if module not in _QKV or not isinstance(attention, AttentionSpec):
            return self._find(name, shape)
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
