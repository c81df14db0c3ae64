"""The miss copy driven by the host: for experts on disk, and for devices on which the other forms fail."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ..native.host_call import host_call


@jax.tree_util.register_static
class HostPool:
    """A pool in ordinary host memory. To a compiled step it is a constant that only callbacks can read."""

    reads_ahead = False  # It gains from being told which rows will be asked for.
    shares_memory = False  # With the device, so that a callback can write into the slots.

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def on_host(self, sources: jax.Array) -> jax.Array:
        """In a step: the numbers by which the methods below know these rows of the device's pool."""
        return sources

    def row(self, index: int) -> np.ndarray:
        return self.array[index]

    def copy(self, indices: Sequence[int], targets: Sequence[np.ndarray]) -> None:
        for index, target in zip(indices, targets, strict=True):
            target[:] = self.row(index)

    def expect(self, indices: Sequence[int]) -> None:
        """These rows will be asked for next, in this order."""


def reads_ahead(pool: Any) -> bool:
    return isinstance(pool, HostPool) and pool.reads_ahead


def announce(pool: Any, sources: jax.Array, size: Any, then: jax.Array) -> jax.Array:
    """Has the pool start on its first `size` of `sources`. Returns `then`, so that what uses it comes afterwards."""
    if not reads_ahead(pool):
        return then
    given = then, pool.on_host(sources), size
    if pool.shares_memory:
        return host_call(_expect, pool, *given)

    def expecting(*given: Any) -> np.ndarray:
        _expect(pool, *map(np.asarray, given))
        return np.asarray(given[0])

    # A step with no miss does not wait for the host's answer.
    like = jax.ShapeDtypeStruct(then.shape, then.dtype)
    return lax.cond(size > 0, lambda: jax.pure_callback(expecting, like, *given), lambda: then)


def empty_slots(pool: Any, count: int) -> jax.Array:
    """On a CPU, XLA would clear them, which touches every page. Left to the first copy, they can be huge pages."""
    like = jax.ShapeDtypeStruct((count, *pool.shape[1:]), pool.dtype)
    if isinstance(pool, HostPool) and pool.shares_memory and hasattr(mmap, "MADV_HUGEPAGE"):
        return host_call(_ask_for_huge_pages, pool, like)
    return lax.empty(like.shape, like.dtype)


def miss_copy(pool: HostPool, slots: jax.Array, sources: jax.Array, targets: jax.Array, size: jax.Array) -> jax.Array:
    sources = pool.on_host(sources)
    if pool.shares_memory:
        return host_call(_copy, pool, slots, sources, targets, size)
    one_expert = jax.ShapeDtypeStruct(slots.shape[1:], slots.dtype)

    def row(sources: np.ndarray, item: np.ndarray, size: np.ndarray) -> np.ndarray:
        pool.expect(indices := np.asarray(sources)[int(item) : int(size)].tolist())
        return pool.row(indices[0])

    def copy_one(item: jax.Array, slots: jax.Array) -> jax.Array:
        expert = jax.pure_callback(row, one_expert, sources, item, size)
        return lax.dynamic_update_index_in_dim(slots, expert, targets[item], 0, allow_negative_indices=False)

    return lax.fori_loop(0, size, copy_one, slots)


def _expect(pool: HostPool, _: np.ndarray, sources: np.ndarray, size: np.ndarray) -> None:
    pool.expect(sources[: int(size)].tolist())


def _ask_for_huge_pages(_: HostPool, slots: np.ndarray) -> None:
    lead = -slots.ctypes.data % mmap.PAGESIZE
    start, size = ctypes.c_void_p(slots.ctypes.data + lead), ctypes.c_size_t(max(slots.nbytes - lead, 0))
    ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)


def _copy(pool: HostPool, slots: np.ndarray, sources: np.ndarray, targets: np.ndarray, size: np.ndarray) -> None:
    if count := int(size):
        pool.copy(sources[:count].tolist(), [slots[target] for target in targets[:count]])
