"""A Hugging Face checkpoint, matched against an architecture before any weight is read."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...common.errors import UserError
from ...kernels.formats.coded import Encoded
from ..architecture import EXPERT_MATRICES, Architecture, MatrixKey
from ..families.common import Family
from ..hf.tensor_files import TensorFiles
from ..network.decoder import Decoder, named_parameters

_PREFIX = re.compile(r"^(model\.language_model\.|language_model\.model\.|language_model\.|model\.)")
_NOT_TEXT = re.compile(r"^(vision_tower|embed_vision|audio_tower|embed_audio)\.|\.rotary_emb\.inv_freq$")
_FLOAT_TYPES = ("BF16", "F16", "F32")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class TensorPart(NamedTuple):
    name: str
    region: tuple[slice, ...]


class Checkpoint:
    """Finds the tensor behind every parameter and expert, and refuses one that is missing, misshapen or surplus.

    Attributes:
      architecture: The given one, with the head untied if the files hold a different head.
      parameters: Tensor names by (layer, path in the layer), with None for the layer of the decoder's own parameters.
      experts: For each layer with experts, the gate [F, H], up [F, H] and down [H, F] of each expert.
    """

    def __init__(self, folder: Path, family: Family, architecture: Architecture) -> None:
        self.files = TensorFiles(folder)
        self._family = family
        self._names = {_PREFIX.sub("", name): name for name in self.files.tensors}
        self._used: set[str] = set()
        self._refuse_quantised()

        table = (architecture.vocabulary, architecture.hidden)
        embedding = self._find([_EMBEDDING, _HEAD] if architecture.tied_head else [_EMBEDDING], table)
        self.parameters: dict[tuple[int | None, str], str] = {
            (None, "embedding"): embedding,
            (None, "norm.weight"): self._find(["norm.weight"], (architecture.hidden,)),
        }
        if _HEAD in self._names or not architecture.tied_head:
            self.parameters[None, "head"] = head = self._find([_HEAD], table)
            # As in transformers, a stored head that differs wins over the config.
            architecture = dataclasses.replace(
                architecture, tied_head=architecture.tied_head and self._equal(embedding, head)
            )
        self.architecture = architecture
        for module, layers in Decoder(architecture, np.dtype(np.float32)).stacks():
            for path, parameter in named_parameters(module):
                for layer in layers:
                    names = [f"layers.{layer}.{name}" for name in self._spellings(path)]
                    self.parameters[layer, path] = self._find(names, parameter.get_value().shape[1:])
        self.experts = {layer: self._find_experts(f"layers.{layer}.") for layer in architecture.expert_layers}

        surplus = [name for name in self.files.tensors if name not in self._used]
        if surplus := [name for name in surplus if not _NOT_TEXT.search(_PREFIX.sub("", name))]:
            raise UserError(
                f"{folder} has {len(surplus)} tensor(s) that its config has no use for, such as {surplus[0]}; "
                "check that config.json belongs to these weights"
            )

    def read_parameter(
        self, layer: int | None, path: str, region: tuple[slice, ...], shape: tuple[int, ...]
    ) -> np.ndarray:
        return self.files.read(self.parameters[layer, path], region)

    def read_matrix(self, key: MatrixKey, rows: slice, expert: int | None = None) -> Encoded | np.ndarray:
        """Some outputs of a matrix [outputs, inputs], in `architecture.encoding_of[key]` if it has one."""
        layer, path = key
        if layer is None or expert is None:
            return self.files.read(self.parameters[key], (rows,))
        return self.read_expert(layer, expert)[EXPERT_MATRICES.index(path)][rows]

    def read_expert(self, layer: int, expert: int, width: slice | None = None) -> list[np.ndarray]:
        """Gate [F, H], up [F, H] and down [H, F], or only the part `width` of F."""
        matrices = []
        for (name, region), is_down in zip(self.experts[layer][expert], (False, False, True), strict=True):
            if width is not None:
                first = region[-1].start or 0
                narrowed = slice(first + width.start, first + width.stop)
                region = (*region, width) if is_down else (*region[:-1], narrowed)
            values = self.files.read(name, region)
            matrices.append(values.reshape(values.shape[-2:]))
        return matrices

    def _refuse_quantised(self) -> None:
        for short, name in self._names.items():
            dtype = self.files.tensors[name].dtype
            if dtype not in _FLOAT_TYPES and not _NOT_TEXT.search(short):
                kind = "FP8" if dtype.startswith("F8") else "GPTQ or AWQ" if dtype == "I32" else dtype
                raise UserError(
                    f"The tensor {name} in {self.files.folder} is stored as {dtype}. {kind} weights are not supported; "
                    "use the model's bfloat16, float16 or float32 release"
                )

    def _spellings(self, path: str) -> list[str]:
        ours = max((key for key in self._family.names if f"{path}.".startswith(f"{key}.")), key=len)
        return [theirs + path.removeprefix(ours) for theirs in self._family.names[ours]]

    def _find(self, candidates: list[str], shape: tuple[int, ...]) -> str:
        name = next((self._names[short] for short in candidates if short in self._names), None)
        if name is None:
            raise UserError(
                f"{self.files.folder} lacks the tensor {candidates[0]}; "
                "check that the download is complete and that config.json belongs to these weights"
            )
        info = self.files.tensors[name]
        if info.shape != shape:
            raise UserError(
                f"The tensor {name} in {info.file} has shape {list(info.shape)}, but the config implies {list(shape)}; "
                "check that config.json belongs to these weights"
            )
        self._used.add(name)
        return name

    def _find_experts(self, layer: str) -> list[list[TensorPart]]:
        moe, hidden, whole = self.architecture.moe, self.architecture.hidden, slice(None)
        assert moe is not None
        width = moe.width
        for names in self._family.separate_experts:
            if any(layer + name.format(0) in self._names for name in names):
                shapes = (width, hidden), (width, hidden), (hidden, width)
                return [
                    [
                        TensorPart(self._find([layer + name.format(expert)], shape), (whole,))
                        for name, shape in zip(names, shapes, strict=True)
                    ]
                    for expert in range(moe.experts)
                ]
        fused = self._family.fused_experts
        gate_up = self._find([layer + name for name, _ in fused], (moe.experts, 2 * width, hidden))
        down = self._find([layer + name for _, name in fused], (moe.experts, hidden, width))
        parts = (gate_up, slice(0, width)), (gate_up, slice(width, 2 * width)), (down, whole)
        return [[TensorPart(name, (slice(e, e + 1), rows)) for name, rows in parts] for e in range(moe.experts)]

    def _equal(self, first: str, second: str) -> bool:
        rows = self.files.tensors[first].shape[0]
        chunks = ((slice(start, min(start + 4096, rows)),) for start in range(0, rows, 4096))
        return first == second or all(
            np.array_equal(self.files.read(first, chunk), self.files.read(second, chunk)) for chunk in chunks
        )
