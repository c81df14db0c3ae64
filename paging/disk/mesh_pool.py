"""The disk pools of all of a mesh's devices. They run one program, so a callback must learn which of them calls it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax import lax

from ...kernels.miss_copy.host import HostPool
from .pool import DiskPool, ReadRow


@jax.tree_util.register_static
class MeshPool(HostPool):
    """A `DiskPool` for each device along the mesh's `axes`. On the host, their rows are numbered in turn.

    A device whose callback raises would leave the others waiting in a collective. So among several, a failed read
    gives zeros and the step goes on: `check` must be called before any result of a step is used.
    """

    reads_ahead = True

    def __init__(self, pools: Sequence[DiskPool], axes: tuple[str, ...], shares_memory: bool) -> None:
        self.shape, self.dtype, self.shares_memory = pools[0].shape, pools[0].dtype, shares_memory
        self.pools, self._axes = pools, axes
        self._failure: Exception | None = None
        self._on_failure: Callable[[Exception], object] = id

    @property
    def bytes_read(self) -> int:
        return sum(pool.bytes_read for pool in self.pools)

    def open(self, read: ReadRow, firsts: Mapping[int, int], on_failure: Callable[[Exception], object] = id) -> None:
        """For this process's devices, by their places. Each has the rows of `read` from its own of `firsts` on."""
        self._on_failure = on_failure
        for place, first in firsts.items():
            self.pools[place].open(lambda index, row, first=first: read(first + index, row))

    def close(self) -> None:
        for pool in self.pools:
            pool.close()

    def check(self) -> None:
        """Raises the first failure, every time, since the slots keep its zeros."""
        if self._failure:
            raise self._failure

    def on_host(self, sources: jax.Array) -> jax.Array:
        return sources + lax.axis_index(self._axes) * self.shape[0] if self._axes else sources

    def expect(self, indices: Sequence[int]) -> None:
        if indices and not self._failure:
            pool, own = self._find(indices)
            with self._keeping_failure():
                pool.expect(own)

    def row(self, index: int) -> np.ndarray:
        pool, (own,) = self._find([index])
        if not self._failure:
            with self._keeping_failure():
                return pool.row(own)
        return np.zeros(self.shape[1:], self.dtype)

    def copy(self, indices: Sequence[int], targets: Sequence[np.ndarray]) -> None:
        pool, own = self._find(indices)
        if not self._failure:
            with self._keeping_failure():
                return pool.copy(own, targets)
        for target in targets:  # A slot may never have been written.
            target[:] = 0

    def _find(self, indices: Sequence[int]) -> tuple[DiskPool, list[int]]:
        """The one pool that has these rows, and its numbers for them."""
        return self.pools[indices[0] // self.shape[0]], [index % self.shape[0] for index in indices]

    @contextlib.contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._axes:
                raise
            self._on_failure(error)
            self._failure = self._failure or error
