"""What experts that stay on disk are read from: the checkpoint's own files, or a store that is written once.

A store is a folder in the cache, with every expert as the slots hold it. Its manifest is written last, and holds the
size and the times of the rows' file. So a store that was cut short, or changed since, is written again.

A `pool` here describes the rows of all devices: each distinct part of the experts in turn.
"""

import contextlib
import functools
import json
import logging
import math
import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock
import jax
import numpy as np

from ...common import cache, checksums
from ...common.cache import cache_folder
from ...common.errors import UserError
from ...common.files import version_of, write_whole
from ...common.sizes import format_size
from ...kernels import formats
from ...paging.disk.pool import ReadRow, padded
from ...paging.disk.row_file import RowFile, writing_rows
from ...paging.pools.buffers import host_array
from ..hf.tensor_files import copied_reads
from .checkpoint import Checkpoint
from .expert_reading import read_ahead
from .random import RandomWeights

type WriteRow = Callable[
    [int, np.ndarray], bool
]  # Fills a row of the pool. False if the format cannot hold the expert.

_ROWS, _MANIFEST = "rows", "manifest.json"

_log = logging.getLogger(__name__)


def from_checkpoint(pool: jax.ShapeDtypeStruct, weights: Checkpoint | RandomWeights, write: WriteRow) -> ReadRow:
    check_unchanged = weights.watch(strictly=True)

    def read(index: int, row: np.ndarray) -> None:
        with copied_reads():
            write(index, _shaped(pool, row))
        check_unchanged()

    return read


def from_store(
    pool: jax.ShapeDtypeStruct,
    weights: Checkpoint | RandomWeights,
    write: WriteRow,
    form: Sequence[object],
    written: Callable[[int], None],
) -> ReadRow:
    """`form` has the format's name, and all else beside the weights that decides the rows. `written` counts rows."""
    origin, versions = "random weights", repr(weights.architecture)
    if isinstance(weights, Checkpoint):
        origin, versions = str(weights.files.origin.resolve()), weights.files.versions()
    folder = cache_folder() / cache.STORES / checksums.of_json([origin, repr((form, pool.shape))])[:16]
    stamp = checksums.of_json([versions, checksums.of_source(*formats.__path__)])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "lock"):  # Another process may be writing the same.
            if found := _open(folder, stamp):
                for index in found[1]:
                    write(index, np.empty(pool.shape[1:], pool.dtype))
                written(pool.shape[0])
                return found[0].read
            manifest = {"stamp": stamp, "about": f"{origin}, {form[0]}", "apart": _write(folder, pool, write, written)}
            file = RowFile(folder / _ROWS)
            write_whole(folder / _MANIFEST, json.dumps(manifest | {"file": version_of(file.opened)}).encode())
            return file.read
    except OSError as error:
        if isinstance(error, FileNotFoundError) and folder.parent.exists():
            raise UserError(f"The store {folder} was removed while it was written; start again") from error
        raise UserError(f"Cannot keep the experts in {folder}: {error.strerror}; {cache.MOVE_IT}") from error


def _open(folder: Path, stamp: str) -> tuple[RowFile, list[int]] | None:
    """The rows, and the experts that they lack."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest, file = json.loads((folder / _MANIFEST).read_bytes()), RowFile(folder / _ROWS)
        if (manifest["stamp"], manifest["file"]) == (stamp, list(version_of(file.opened))):
            with contextlib.suppress(OSError):
                (folder / _MANIFEST).touch()  # For the cache, which removes what was used least recently.
            return file, list(map(int, manifest["apart"]))
    return None


def _write(folder: Path, pool: jax.ShapeDtypeStruct, write: WriteRow, written: Callable[[int], None]) -> list[int]:
    for name in (_MANIFEST, _ROWS):  # A run that has the old rows open keeps them.
        (folder / name).unlink(missing_ok=True)
    row_bytes, own = padded(_row_bytes(pool)), threading.local()
    size = pool.shape[0] * row_bytes
    cache.make_room(size, keep=folder)
    if (free := shutil.disk_usage(folder).free - cache.SPARE_DISK) < size:
        raise UserError(
            f"The experts need a store of {format_size(size)} in {folder.parent}, whose disk has "
            f"{format_size(max(free, 0))} to spare; free some (see `pagedmoe cache`), or {cache.MOVE_IT}"
        )
    _log.info("Writing the experts to a store of %s, once, in %s", format_size(size), folder)

    def store(write_row: Callable[[int, np.ndarray], None], index: int) -> bool:
        if not hasattr(own, "row"):
            own.row = host_array(jax.ShapeDtypeStruct((row_bytes,), np.uint8))
        with copied_reads():
            held = write(index, _shaped(pool, own.row))
        write_row(index, own.row)
        return held

    apart = []
    try:
        with writing_rows(folder / _ROWS) as write_row:
            rows = read_ahead(functools.partial(store, write_row), range(pool.shape[0]), row_bytes)
            with contextlib.closing(rows):
                for index, held in enumerate(rows):
                    apart += [] if held else [index]
                    written(1)
    except BaseException:
        (folder / _ROWS).unlink(missing_ok=True)
        raise
    return apart


def _row_bytes(pool: jax.ShapeDtypeStruct) -> int:
    return math.prod(pool.shape[1:]) * pool.dtype.itemsize


def _shaped(pool: jax.ShapeDtypeStruct, row: np.ndarray) -> np.ndarray:
    return row[: _row_bytes(pool)].view(pool.dtype).reshape(pool.shape[1:])
