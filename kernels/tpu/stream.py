"""Tiles on their way between a TPU's HBM and its VMEM."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from .common import SUBLANES, Ref


def divisors(size: int, multiple: int) -> list[int]:
    """The lengths of equal aligned tiles of an axis, largest first. A whole axis needs no alignment."""
    return [size] + [tile for tile in range((size - 1) // multiple * multiple, 0, -multiple) if size % tile == 0]


class Stream(NamedTuple):
    """Numbered tiles of some arrays in HBM, which pass through two buffers each. Tiles `first` to `end` are ours."""

    arrays: Sequence[Ref]
    buffers: Sequence[Ref]
    semaphores: Ref
    view: Callable[[Ref, jax.Array], Ref]
    first: jax.Array
    end: jax.Array
    real_rows: Callable[[jax.Array], jax.Array] | None = None  # If given, a write moves little more than those.

    def reads(self, index: jax.Array, buffer: Any) -> list[Any]:
        return [
            pltpu.make_async_copy(self.view(array, index), buffers.at[buffer], self.semaphores.at[buffer])
            for array, buffers in zip(self.arrays, self.buffers, strict=True)
        ]

    def writes(self, index: jax.Array) -> list[Any]:
        rows = slice(None)
        if self.real_rows is not None:
            rows = pl.ds(0, pl.multiple_of((self.real_rows(index) + SUBLANES - 1) & -SUBLANES, SUBLANES))
        return [
            pltpu.make_async_copy(
                buffers.at[index & 1, rows], self.view(array, index).at[rows], self.semaphores.at[index & 1]
            )
            for array, buffers in zip(self.arrays, self.buffers, strict=True)
        ]

    def prefetch(self, index: jax.Array, buffer: Any) -> None:
        @pl.when(index < self.end)
        def _start() -> None:
            for copy in self.reads(index, buffer):
                copy.start()

    def await_read(self, index: jax.Array, buffer: Any) -> None:
        for copy in self.reads(index, buffer):
            copy.wait()

    def await_write(self, index: jax.Array) -> None:
        @pl.when(index >= self.first)
        def _wait() -> None:
            for copy in self.writes(index):
                copy.wait()

    def store(self, index: jax.Array, values: Sequence[jax.Array]) -> None:
        """The caller has awaited the write before last, which used the same buffer."""
        for buffers, value in zip(self.buffers, values, strict=True):
            buffers[index & 1, : len(value)] = value.astype(buffers.dtype)

    def write(self, index: jax.Array) -> None:
        for copy in self.writes(index):
            copy.start()
