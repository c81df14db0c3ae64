"""The safetensors files of a folder."""

from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, which safetensors asks for by name.
import numpy as np
from safetensors import SafetensorError, safe_open

from ..paging.errors import UserError
from .config import Config

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

# Mapped pages count as the process's memory until their file is closed.
_REOPEN_BYTES = 128 * 2**20


class TensorInfo(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


def shard_names(index: Path) -> list[str]:
    names = sorted({str(name) for name in Config.read(index).require("weight_map", dict).values()})
    if outside := [name for name in names if Path(name).name != name]:
        raise UserError(f"{index} names {outside[0]}, but shards must be beside it")
    return names


def refuse_other_formats(where: object, file_names: list[str]) -> UserError:
    """The error for a model that has no safetensors weights."""
    formats = {".gguf": "GGUF", ".bin": "PyTorch pickle", ".pt": "PyTorch pickle", ".pth": "PyTorch pickle"}
    for name in file_names:
        if found := formats.get(Path(name).suffix.lower()):
            return UserError(
                f"{where} holds {found} weights ({name}), which are not supported; use its safetensors release"
            )
    return UserError(f"{where} has neither {SINGLE_FILE} nor {INDEX_FILE}; give a Hugging Face model folder or hub id")


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        if (folder / SINGLE_FILE).exists():
            names = [SINGLE_FILE]
        elif (folder / INDEX_FILE).exists():
            names = shard_names(folder / INDEX_FILE)
        else:
            raise refuse_other_formats(folder, sorted(path.name for path in folder.iterdir()))
        self.folder = folder
        self.tensors: dict[str, TensorInfo] = {}
        self._open: dict[Path, Any] = {}
        self._mapped_bytes = 0
        for path in (folder / name for name in names):
            file = self._file(path)
            for name in file.keys():  # noqa: SIM118  It is no mapping.
                if name in self.tensors:
                    raise UserError(f"The tensor {name} is in both {self.tensors[name].file} and {path}")
                header = file.get_slice(name)
                self.tensors[name] = TensorInfo(path, tuple(header.get_shape()), header.get_dtype())

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        """A copy of part of a tensor, in its stored type."""
        values = self._file(self.tensors[name].file).get_slice(name)[index]
        self._mapped_bytes += values.nbytes
        if self._mapped_bytes > _REOPEN_BYTES:
            self._open.clear()
            self._mapped_bytes = 0
        return values

    def _file(self, path: Path) -> Any:
        if path not in self._open:
            try:
                self._open[path] = safe_open(path, framework="np")
            except FileNotFoundError as error:
                raise UserError(f"The shard {path} is missing; download it again") from error
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is truncated or damaged ({error}); download it again") from error
        return self._open[path]
