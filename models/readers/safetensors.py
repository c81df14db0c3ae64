"""A Hugging Face checkpoint's tensors, plain or quantised."""

import functools
import itertools
import math
import re

import numpy as np

from ...common.errors import UserError
from ...kernels.formats.coded import Encoding
from ..architecture import EXPERT_MATRICES, Architecture, MatrixKey, MoeSpec, NgramSpec
from ..families.common import Family
from ..hf.config import Config
from ..hf.tensor_files import FLOAT_TYPES, TensorFiles
from .ngram_table import TYPES, NgramTable
from .schemes.common import HEAD, Matrix, Quantisation
from .stored import Contents, Shape, Stored, expert_shapes

_PREFIX = re.compile(r"^(model\.language_model\.|language_model\.model\.|language_model\.|model\.)")
_NOT_TEXT = re.compile(r"^(vision_tower|visual|embed_vision|audio_tower|embed_audio|mtp)\.|\.rotary_emb\.inv_freq$")
# Activations and the KV cache stay in the model's type.
_NOT_OF_WEIGHTS = re.compile(
    r"[._](input|input_global|output|activation|[qkv]|kv|prob)_(scale|zero_point)$"
    r"|\.[kv]_proj\.[kv]_bias$|_bmm_quantizer\."
)
_CODES = re.compile(r"(\.qweight|_packed|_blocks)$")
_BIASES = "moe.gate_bias", "moe.up_bias"
_NGRAM_HASHING = "layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"


def expected_encoding(
    config: Config, family: Family, architecture: Architecture, quantisation: Quantisation, key: MatrixKey
) -> Encoding | None:
    """From the config alone. Libraries leave embeddings and routers alone, mostly without saying so."""
    layer, path = key
    if path == "embedding" or path.startswith("moe."):
        return None
    if layer is None:
        module = HEAD
    else:
        if path in EXPERT_MATRICES:
            fused = family.fused_experts[0]
            name = (family.separate_experts or [(fused[0], *fused)])[0][EXPERT_MATRICES.index(path)]
            name = family.prefix(architecture, layer) + name.format(0)
        else:
            name = family.tensor_names(architecture, key)[0]
        text_model = f"model.{'language_model.' * ('text_config' in config.values)}"
        module = text_model * name.startswith("layers.") + name
    scheme = quantisation.choose(module.removesuffix(".weight"))
    return scheme.encoding if scheme else None


class Safetensors(Contents):
    advice = "check that the download is complete and that config.json belongs to these weights"

    def __init__(self, files: TensorFiles, family: Family, quantisation: Quantisation) -> None:
        super().__init__(files)
        self._family, self._quantisation = family, quantisation
        self._names = {_PREFIX.sub("", name): name for name in map(_plain_name, files.tensors)}

    def has(self, architecture: Architecture, key: MatrixKey) -> bool:
        return self._family.tensor_names(architecture, key)[0] in self._names

    def parameter(self, architecture: Architecture, key: MatrixKey, shape: Shape) -> Stored:
        names, path = self._family.tensor_names(architecture, key), key[1]
        if self._family.alternating and path in _BIASES:
            return self._find(names, (shape[0], 2 * shape[1])).viewed(shape, lambda x: x[:, _BIASES.index(path) :: 2])
        if path.endswith(".convolution"):  # torch gives it an axis for the one channel that each output reads.
            return self._find(names, (shape[0], 1, shape[1])).viewed(shape, lambda x: x.reshape(shape))
        return self._find(names, shape)

    def experts(self, architecture: Architecture, layer: int, moe: MoeSpec) -> list[list[Stored]]:
        count, width, hidden = moe.experts, moe.width, architecture.hidden
        prefix = self._family.prefix(architecture, layer)
        for names in self._family.separate_experts:
            if any(prefix + name.format(0) in self._names for name in names):
                each = list(zip(names, expert_shapes(width, hidden), strict=True))
                return [[self._find([prefix + name.format(e)], shape) for name, shape in each] for e in range(count)]
        gate_up, down = (
            self._stack([prefix + names[part] for names in self._family.fused_experts], count, shape)
            for part, shape in enumerate([(2 * width, hidden), (hidden, width)])
        )

        def half(both: Stored, first: int) -> Stored:
            return (
                both.taken(width, lambda rows: 2 * rows + first)
                if self._family.alternating
                else both.part(first * width, width)
            )

        return [[half(both, 0), half(both, 1), last] for both, last in zip(gate_up, down, strict=True)]

    def ngram_table(self, layer: int, spec: NgramSpec) -> NgramTable:
        """It is one tensor or numbered shards. In FP8, it has one scale."""
        module = f"layers.{layer}.ple.ple_embedding"
        table, row = f"{module}.ngram_embedding", (spec.width // spec.heads,)
        numbered = (f"{table}.shard_{number}.weight" for number in itertools.count())
        shorts = list(itertools.takewhile(self._names.__contains__, numbered)) or [f"{table}.weight"]
        shards = [self._taken(short, None) for short in shorts]
        first, *_ = infos = [self.files.tensors[name] for name in shards]
        if first.dtype not in TYPES or any((info.dtype, info.shape[1:]) != (first.dtype, row) for info in infos):
            raise UserError(
                f"{shards[0]} in {self.files.origin} and its other shards must have rows of {row[0]} values, in one of "
                f"{', '.join(TYPES)}; use a release whose n-gram table has"
            )
        multipliers, sizes, offsets = (
            np.array(self.files.read(self._taken(f"{module}.{name}", count)))
            for name, count in zip(_NGRAM_HASHING, (spec.length, spec.heads, spec.heads), strict=True)
        )
        scale = 1 if first.dtype in FLOAT_TYPES else self.files.read(self._taken(f"{table}.weight_scale", 1)).item()
        return NgramTable(spec, (multipliers, sizes, offsets), self.files, shards, lambda x: np.float32(x) * scale)

    def _taken(self, short: str, size: int | None) -> str:
        """The name of a tensor that is read as it is stored, and has so many values."""
        if (name := self._names.get(short)) is None or name not in self.files.tensors:
            raise self.lacking([short])
        if size and math.prod(shape := self.files.tensors[name].shape) != size:
            raise self.misshapen(name, shape, (size,))
        self.used.add(name)
        return name

    def _stack(self, candidates: list[str], count: int, shape: Shape) -> list[Stored]:
        turned = self._family.alternating and any(self._names.get(name) in self.files.tensors for name in candidates)
        stack = self._find(candidates, (count, *(shape[::-1] if turned else shape)))
        return [matrix.viewed(shape, np.transpose) if turned else matrix for (matrix,) in stack.unstacked()]

    def surplus(self) -> list[str]:
        return [name for name in super().surplus() if not self._has_no_effect(name)]

    def _has_no_effect(self, name: str) -> bool:
        if name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in self.used:  # AutoGPTQ gives all one.
            return self.files.tensors[name].dtype in FLOAT_TYPES and not self.files.read(name).any()
        return bool(_NOT_TEXT.search(_PREFIX.sub("", name)) or _NOT_OF_WEIGHTS.search(name))

    def _find(self, candidates: list[str], shape: Shape) -> Stored:
        name = next((self._names[short] for short in candidates if short in self._names), None)
        if name is None:
            raise self.lacking(candidates)
        if (info := self.files.tensors.get(name)) is None or info.dtype not in FLOAT_TYPES:
            return self._quantised(name, shape)
        if info.shape != shape:
            raise self.misshapen(name, info.shape, shape)
        self.used.add(name)
        return Stored(name, shape, None, functools.partial(self.files.read, name))

    def _quantised(self, name: str, shape: Shape) -> Stored:
        """In the scheme that the config has for it, or else in whichever of the config's fits its tensors."""
        (schemes, choose), refusals = self._quantisation, []
        expected = [choose(name.removesuffix(".weight"))] if len(schemes) > 1 else []
        for scheme in filter(None, dict.fromkeys([*expected, *schemes]) if len(shape) > 1 else ()):
            try:
                stored = scheme.open(matrix := Matrix(self, name, shape))
            except UserError as error:
                refusals.append(error)
            else:
                self.used.update(matrix.taken)
                return stored
        if refusals:
            raise refusals[0]
        found = next(each for each in self.files.tensors if _plain_name(each) == name)
        dtype = self.files.tensors[found].dtype
        kind = " (FP8)" if dtype.startswith("F8") else " (GPTQ or AWQ)" if found.endswith(".qweight") else ""
        raise UserError(
            f"The tensor {found} in {self.files.origin} is stored as {dtype}{kind}, but no quantization_config says "
            f"how to read it; {self.advice}"
        )


def _plain_name(name: str) -> str:
    """A quantised matrix goes by the name that it would have if it were plain."""
    return _CODES.sub(".weight" if name.endswith(".qweight") else "", name)
