"""How fast experts come from the disk that holds the cache."""

import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from ...common.errors import UserError
from ...paging.disk.pool import DiskPool
from ...paging.disk.row_file import RowFile, writing_rows
from ...paging.pools.buffers import host_array

_ROWS, _ROW_BYTES, _AT_ONCE = 32, 2**23, 8


def disk_rate(folder: Path) -> float:
    """Bytes a second, read as a run reads a store. A virtual machine's host may serve so new a file from memory."""
    row = host_array(jax.ShapeDtypeStruct((_ROW_BYTES,), np.uint8))
    row[:] = np.random.default_rng(0).integers(256, size=_ROW_BYTES, dtype=np.uint8)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            with writing_rows(path := Path(scratch, "rows")) as write:
                for index in range(_ROWS):
                    write(index, row)
            return read_rate(RowFile(path), _ROWS, _ROW_BYTES)
    except OSError as error:
        raise UserError(f"Cannot time the disk of {folder}: {error.strerror}") from error


def read_rate(file: RowFile, rows: int, row_bytes: int, most: int | None = None) -> float:
    """Of its rows in a random order, or of the first `most` of those."""
    pool = DiskPool((rows, row_bytes), np.dtype(np.uint8), _AT_ONCE)
    pool.open(file.read)
    order, target = np.random.default_rng(0).permutation(rows)[:most].tolist(), np.zeros(row_bytes, np.uint8)
    start = time.perf_counter()
    pool.copy(order, [target] * len(order))
    return pool.bytes_read / (time.perf_counter() - start)
