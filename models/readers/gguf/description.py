"""All that a GGUF model's headers say. It is kept in the cache folder, with the files of the model's tokenizer."""

import atexit
import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....common import checksums
from ....common.cache import cache_folder
from ....common.errors import UserError
from ....common.files import write_whole
from ...families.gguf import ROPE_FACTORS
from ...hf.config import Config
from ...hf.tensor_files import FLOAT_TYPES
from .blocks import BLOCK_TYPES
from .places import Shards
from .tokenizer import generation_config, tokenizer_files

_INDEX = "index"
_FIRST_RANGE, _LARGEST_HEADER = 2**20, 2**28


class Tensor(NamedTuple):
    shard: str
    kind: str
    shape: tuple[int, ...]
    offset: int

    @property
    def row_bytes(self) -> int:
        if block := BLOCK_TYPES.get(self.kind):
            return self.shape[-1] // block.weights * block.size
        return self.shape[-1] * FLOAT_TYPES[self.kind].itemsize

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes


class Description(NamedTuple):
    folder: Path  # With the tokenizer's files and a generation config.
    metadata: Mapping[str, Any]  # Without the tokenizer's. `ROPE_FACTORS` has the values of that tensor.
    tensors: Mapping[str, Tensor]
    tokenizer_refusal: str | None


def describe(shards: Shards) -> Description:
    """Refuses a tensor of an unknown type, or one that the files are too short for."""
    folder = cache_folder() / "gguf" / checksums.of_json([shards.identity, checksums.of_source(Path(__file__).parent)])
    with contextlib.suppress(OSError, ValueError):
        return _read(folder)
    files = _derive(shards)
    try:
        _write(folder, files)
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="pagedmoe-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        _write(folder, files)
    return _read(folder)


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        write_whole(folder / name, content)


def _read(folder: Path) -> Description:
    metadata, listed, refusal, sizes = json.loads(checksums.unsealed((folder / _INDEX).read_bytes()))
    if any((folder / name).stat().st_size != size for name, size in sizes.items()):
        raise ValueError("a file was cut short")
    tensors = {name: Tensor(shard, kind, tuple(shape), offset) for name, (shard, kind, shape, offset) in listed.items()}
    return Description(folder, metadata, tensors, refusal)


def _derive(shards: Shards) -> dict[str, bytes]:
    metadata: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for number, shard in enumerate(shards.sizes):
        own, listed = _header(shards, shard)
        place = Config(own, shards.origin(shard)).get("split.no", int, 0), own.get("split.count") or 1
        if place != (number, len(shards.sizes)):
            raise UserError(
                f"{shards.origin(shard)} is shard {place[0] + 1} of {place[1]}, but is not named so; "
                "give the shards their own names, which end as -00001-of-00002.gguf does"
            )
        metadata = metadata or own
        for name, kind, shape, offset in listed:
            if name in tensors:
                raise UserError(f"The tensor {name} is twice in {shards.location}; download it again")
            tensors[name] = _checked(shards, name, Tensor(shard, kind, tuple(shape), offset))
    if (factors := tensors.get(ROPE_FACTORS)) and factors.kind in FLOAT_TYPES:
        values = np.frombuffer(shards.read(factors.shard, factors.offset, factors.end), FLOAT_TYPES[factors.kind])
        metadata[ROPE_FACTORS] = values.astype(float).tolist()
    config = Config(metadata, shards.origin(next(iter(shards.sizes))))
    documents, refusal = {"generation_config.json": generation_config(config)}, None
    try:
        documents |= tokenizer_files(config)
    except UserError as error:
        refusal = f"{error}; add --tokenizer with the hub id or folder of the model that it was made from"
    files = {name: json.dumps(document, ensure_ascii=False).encode() for name, document in documents.items()}
    metadata = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    index = metadata, tensors, refusal, {name: len(content) for name, content in files.items()}
    return files | {_INDEX: checksums.sealed(json.dumps(index).encode())}


def _header(shards: Shards, name: str) -> tuple[dict[str, Any], list[Any]]:
    """A header does not give its length, so ever more of a file on the hub is fetched until it ends."""
    from .header import read_header

    origin, size = shards.origin(name), shards.sizes[name]
    try:
        with contextlib.suppress(EOFError):
            if shards.is_here(name):
                return read_header(shards.folder / name, origin)
        with tempfile.NamedTemporaryFile() as start:
            while not shards.is_here(name) and (held := start.tell()) < min(size, _LARGEST_HEADER):
                start.write(shards.read(name, held, min(max(2 * held, _FIRST_RANGE), size)))
                start.flush()
                with contextlib.suppress(EOFError):
                    return read_header(Path(start.name), origin)
    except OSError as error:
        raise UserError(f"Cannot read {origin} ({error.strerror}); check your access to it") from error
    raise UserError(f"{origin} is truncated or damaged (it ends within its GGUF header); download it again")


def _checked(shards: Shards, name: str, tensor: Tensor) -> Tensor:
    origin, block = shards.origin(tensor.shard), BLOCK_TYPES.get(tensor.kind)
    if not block and tensor.kind not in FLOAT_TYPES:
        raise UserError(
            f"The tensor {name} in {origin} is stored as {tensor.kind}, which is not supported; use a file of "
            f"{', '.join([*FLOAT_TYPES, *BLOCK_TYPES])} tensors, such as the model's Q4_K_M"
        )
    if not tensor.shape or (block and (len(tensor.shape) < 2 or tensor.shape[-1] % block.weights)):
        raise UserError(
            f"The tensor {name} in {origin} has shape {list(tensor.shape)}, which is not rows of {tensor.kind}; "
            "convert the model again"
        )
    if tensor.end > (size := shards.sizes[tensor.shard]):
        raise UserError(f"{origin} is truncated (it has {size:,} bytes, and {name} lies beyond); download it again")
    return tensor
