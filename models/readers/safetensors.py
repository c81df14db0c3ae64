"""A Hugging Face checkpoint's tensors."""

import functools
import re

from ...common.errors import UserError
from ..architecture import Architecture, MatrixKey
from ..families.common import Family, spellings
from ..hf.tensor_files import FLOAT_TYPES, TensorFiles
from .stored import Contents, Shape, Stored, expert_shapes

_PREFIX = re.compile(r"^(model\.language_model\.|language_model\.model\.|language_model\.|model\.)")
_NOT_TEXT = re.compile(r"^(vision_tower|embed_vision|audio_tower|embed_audio)\.|\.rotary_emb\.inv_freq$")
_OWN_NAMES = {"embedding": "embed_tokens.weight", "norm.weight": "norm.weight", "head": "lm_head.weight"}


class Safetensors(Contents):
    advice = "check that the download is complete and that config.json belongs to these weights"

    def __init__(self, files: TensorFiles, family: Family) -> None:
        super().__init__(files)
        self._family = family
        self._names = {_PREFIX.sub("", name): name for name in files.tensors}
        for short, name in self._names.items():
            dtype = files.tensors[name].dtype
            if dtype not in FLOAT_TYPES and not _NOT_TEXT.search(short):
                kind = "FP8" if dtype.startswith("F8") else "GPTQ or AWQ" if dtype == "I32" else dtype
                raise UserError(
                    f"The tensor {name} in {files.origin} is stored as {dtype}. {kind} weights are not supported; "
                    "use the model's bfloat16, float16 or float32 release"
                )

    def has(self, key: MatrixKey) -> bool:
        return any(name in self._names for name in self._candidates(key))

    def parameter(self, architecture: Architecture, key: MatrixKey, shape: Shape) -> Stored:
        return self._find(self._candidates(key), shape)

    def experts(self, layer: int, count: int, width: int, hidden: int) -> list[list[Stored]]:
        prefix = f"layers.{layer}."
        for names in self._family.separate_experts:
            if any(prefix + name.format(0) in self._names for name in names):
                matrices = list(zip(names, expert_shapes(width, hidden), strict=True))
                return [
                    [self._find([prefix + name.format(e)], shape) for name, shape in matrices] for e in range(count)
                ]
        fused = self._family.fused_experts
        gate_up = self._find([prefix + name for name, _ in fused], (count, 2 * width, hidden))
        down = self._find([prefix + name for _, name in fused], (count, hidden, width))
        return [first + last for first, last in zip(gate_up.unstacked(2), down.unstacked(), strict=True)]

    def surplus(self) -> list[str]:
        return [name for name in super().surplus() if not _NOT_TEXT.search(_PREFIX.sub("", name))]

    def _candidates(self, key: MatrixKey) -> list[str]:
        layer, path = key
        if layer is None:
            return [_OWN_NAMES[path]]
        return [f"layers.{layer}.{name}" for name in spellings(self._family.names, path)]

    def _find(self, candidates: list[str], shape: Shape) -> Stored:
        name = next((self._names[short] for short in candidates if short in self._names), None)
        if name is None:
            raise self.lacking(candidates)
        if (found := self.files.tensors[name].shape) != shape:
            raise self.misshapen(name, found, shape)
        self.used.add(name)
        return Stored(name, shape, None, functools.partial(self.files.read, name))
