"""A pool whose rows are read on other threads when a step asks for them. The least recently used makes room."""

import collections
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import jax
import numpy as np

from ..pools.buffers import host_array

ALIGNMENT = 4096  # Of a read that passes the system's page cache by: its place in the file, its size and its memory.

_IN_FLIGHT = 8
_LEAST_COPY = 2**20  # Bytes, for a thread of its own.
_MOST_COPIERS = 8

# Fills the bytes of a row, on any thread. They are aligned, and padded to `ALIGNMENT`.
type ReadRow = Callable[[int, np.ndarray], None]


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class DiskPool:
    """One device's, with the methods of a `HostPool`. Once it is opened, it holds `cached` rows in host memory."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, cached: int) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.row_bytes, self.bytes_read = math.prod(shape[1:]) * self.dtype.itemsize, 0
        self._cached, self._lock = cached, threading.Lock()
        self._held: collections.OrderedDict[int, tuple[np.ndarray, Future[None]]] = collections.OrderedDict()
        self._wanted: dict[int, None] = {}  # In the order in which they will be asked for.

    def open(self, read: ReadRow) -> None:
        self._read, self._readers = read, ThreadPoolExecutor(_IN_FLIGHT, "pagedmoe-disk")
        self._free = list(host_array(jax.ShapeDtypeStruct((self._cached, padded(self.row_bytes)), np.uint8)))
        self._parts = max(min(os.cpu_count() or 1, _MOST_COPIERS, self.row_bytes // _LEAST_COPY), 1)
        self._copiers = ThreadPoolExecutor(self._parts, "pagedmoe-copy")

    def close(self) -> None:
        """Frees the rows. JAX's caches keep a pool for long after its model has gone."""
        with self._lock:
            self._free, self._wanted = [], {}
            self._held.clear()

    def expect(self, indices: Sequence[int]) -> None:
        with self._lock:
            self._wanted = dict.fromkeys(indices)
            self._start_reads()

    def row(self, index: int) -> np.ndarray:
        (row,) = (row.copy() for row in self._rows([index]))
        return row.view(self.dtype).reshape(self.shape[1:])

    def copy(self, indices: Sequence[int], targets: Sequence[np.ndarray]) -> None:
        for row, target in zip(self._rows(indices), targets, strict=True):
            own, *others = zip(
                *(np.array_split(x, self._parts) for x in (target.ravel().view(np.uint8), row)), strict=True
            )
            copies = [self._copiers.submit(np.copyto, *pair) for pair in others]
            np.copyto(*own)
            wait(copies)

    def _rows(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Each stays as it is until the next is asked for."""
        with self._lock:
            for place, index in enumerate(indices):
                self._wanted = dict.fromkeys(indices[place:]) | self._wanted
                self._start_reads()
                row, reading = self._held[index]
                if reading.exception():
                    self._free.append(self._held.pop(index)[0])
                reading.result()
                yield row[: self.row_bytes]
                del self._wanted[index]
            self._start_reads()

    def _start_reads(self) -> None:
        """Of as many wanted rows as there is room for."""
        first = list(itertools.islice(self._wanted, self._cached))
        for index in (index for index in first if index in self._held):
            self._held.move_to_end(index)
        for index in (index for index in first if index not in self._held):
            if not self._free:
                row, reading = self._held.popitem(last=False)[1]
                wait([reading])
                self._free.append(row)
            row = self._free.pop()
            self._held[index] = row, self._readers.submit(self._read, index, row)
            self.bytes_read += self.row_bytes
