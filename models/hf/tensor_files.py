"""Tensors in files, which are mapped a few rows at a time; and the safetensors files of a folder."""

import contextlib
import contextvars
import json
import math
import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from ...common.errors import UserError
from ...common.files import version_of
from .config import Config
from .gguf_names import choice_needed, only_gguf

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

FLOAT_TYPES = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype(ml_dtypes.bfloat16)}
_TYPES = FLOAT_TYPES | {"I32": np.dtype("<i4"), "I64": np.dtype("<i8")}
_TYPES |= dict.fromkeys(["U8", "F8_E4M3", "F8_E8M0"], np.dtype(np.uint8))

_copying = contextvars.ContextVar("copying", default=False)


class TensorInfo(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str
    offset: int  # In bytes, from the start of the file.


def shard_names(index: Path) -> list[str]:
    names = sorted({str(name) for name in Config.read(index).require("weight_map", dict).values()})
    if outside := [name for name in names if Path(name).name != name]:
        raise UserError(f"{index} names {outside[0]}, but shards must be beside it")
    return names


def refuse_other_formats(where: object, file_names: list[str]) -> UserError:
    """The error for a model that has no safetensors weights."""
    if only_gguf(file_names):
        return choice_needed(str(where), file_names)
    for name in file_names:
        if Path(name).suffix.lower() in (".bin", ".pt", ".pth"):
            return UserError(
                f"{where} holds PyTorch pickle weights ({name}), which are not supported; use its safetensors release"
            )
    return UserError(f"{where} has neither {SINGLE_FILE} nor {INDEX_FILE}; give a Hugging Face model folder or hub id")


class TensorFiles(NamedTuple):
    origin: Path  # Their folder, or the first of them.
    tensors: Mapping[str, TensorInfo]

    @classmethod
    def of_safetensors(cls, folder: Path) -> "TensorFiles":
        """safetensors checks the files. It only copies tensors out, under Python's lock, so they are mapped here."""
        if (folder / SINGLE_FILE).exists():
            names = [SINGLE_FILE]
        elif (folder / INDEX_FILE).exists():
            names = shard_names(folder / INDEX_FILE)
        else:
            raise refuse_other_formats(folder, sorted(path.name for path in folder.iterdir()))
        tensors: dict[str, TensorInfo] = {}
        for path in (folder / name for name in names):
            for name, info in read_header(path).items():
                if name in tensors:
                    raise UserError(f"The tensor {name} is in both {tensors[name].file} and {path}")
                tensors[name] = info
        return cls(folder, tensors)

    def versions(self) -> list[tuple[str, int, int, int]]:
        files = {file.name: file.stat() for file in {info.file for info in self.tensors.values()}}
        return sorted((name, *version_of(stat)) for name, stat in files.items())

    def watch(self, strictly: bool) -> Callable[[], None]:
        """A function that raises if a file has changed since now.

        `strictly`, it also notices a change that restored the time of modification, but takes a `chmod` for one.
        """
        files = self._replace(tensors={str(info.file): info for info in self.tensors.values()})  # One of each file.

        def versions() -> set[tuple]:
            return {(name, size, written, strictly and touched) for name, size, written, touched in files.versions()}

        def check() -> None:
            try:
                changed = next((name for name, *_ in versions() - before), None)
            except FileNotFoundError as error:
                changed = error.filename
            if changed:
                raise UserError(f"{changed} of {self.origin} changed while weights were read from it; start again")

        before = versions()
        return check

    def read(self, name: str, rows: slice = slice(None), row: tuple[int, ...] | None = None) -> np.ndarray:
        """A read-only view of some rows of a tensor, in its stored type or, for FP8, as bytes.

        Any thread may call this. A row has the shape `row`. By default it is the last axis, or one number of a vector.
        Mapped pages count as the process's memory, so each view has a mapping of its own, which goes with it.
        """
        info = self.tensors[name]
        row = info.shape[1:][-1:] if row is None else row
        dtype, (first, stop, _) = _TYPES[info.dtype], rows.indices(math.prod(info.shape) // math.prod(row))
        shape = max(stop - first, 0), *row
        return np.empty(shape, dtype) if 0 in shape else _map(info, first, shape, dtype)


@contextlib.contextmanager
def copied_reads() -> Iterator[None]:
    """On this thread, tensors are copied and not mapped, and leave the page cache again.

    A mapped file that shrinks or fails to be read ends the process with no message.
    """
    token = _copying.set(True)
    try:
        yield
    finally:
        _copying.reset(token)


def parse_header(file: BinaryIO) -> dict[str, Any]:
    """Of a file that safetensors has accepted. It gives no offsets, and the metadata of local files only."""
    return json.loads(file.read(int.from_bytes(file.read(8), "little")))


def read_header(path: Path) -> dict[str, TensorInfo]:
    with _explained(path), safe_open(path, framework="np"), path.open("rb") as file:
        header = parse_header(file)
        header.pop("__metadata__", None)
        return {
            name: TensorInfo(path, tuple(entry["shape"]), entry["dtype"], file.tell() + entry["data_offsets"][0])
            for name, entry in sorted(header.items())
        }


def _map(info: TensorInfo, first: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The rows from `first` on."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    start = info.offset + first * row_bytes
    if _copying.get():
        return _copy(info.file, start, shape[0] * row_bytes).view(dtype).reshape(shape)
    lead = start % mmap.ALLOCATIONGRANULARITY
    with _explained(info.file), info.file.open("rb") as file:
        memory = mmap.mmap(file.fileno(), lead + shape[0] * row_bytes, access=mmap.ACCESS_READ, offset=start - lead)
    return np.frombuffer(memory, dtype, offset=lead).reshape(shape)


def _copy(path: Path, start: int, size: int) -> np.ndarray:
    with _explained(path), path.open("rb") as file:
        file.seek(start)
        if file.readinto((values := np.empty(size, np.uint8)).data) != size:
            raise ValueError("it ends inside a tensor")
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
    return values


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"The shard {path} is missing; download it again") from error
    except (SafetensorError, OSError, ValueError) as error:
        raise UserError(f"{path} is truncated or damaged ({error}); download it again") from error
