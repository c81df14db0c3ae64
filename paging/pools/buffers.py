"""Large arrays in device or host memory, filled a piece at a time so that no second copy ever exists."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from ...common import checksums
from ...common.stored_programs import stored_program

_MOST_THREADS = 8
_LOADING_BYTES = 128 * 2**20
_STAGED_BYTES = 16 * 2**20  # A GPU copies through pinned buffers, which stay as large as they have ever been.
_RUN_BYTES = 32 * 2**20  # Threads that fault on the same huge page each clear one.


class Memories(NamedTuple):
    """Where arrays live. On a mesh, these are the shardings of an array that every device has whole."""

    device: jax.sharding.Sharding
    host: jax.sharding.Sharding

    @classmethod
    def of(cls, device: Any) -> "Memories":
        on_device = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
        return cls(on_device, on_device.with_memory_kind("pinned_host"))

    @property
    def mesh(self) -> Any:
        return self.device.mesh  # pyright: ignore[reportAttributeAccessIssue]


class Piece(NamedTuple):
    """Values for the part of an array that begins at `start`."""

    start: tuple[int, ...]
    values: np.ndarray


@functools.cache
def allocator(spec: jax.ShapeDtypeStruct, suffix: str = "") -> Any:
    def allocate() -> jax.Array:
        return lax.empty(spec.shape, spec.dtype)  # `jnp.zeros` in host memory would need as large a device temporary.

    allocate.__name__ += suffix
    return jax.jit(allocate, out_shardings=spec.sharding)


@functools.cache
def writer(sharding: jax.sharding.Sharding, suffix: str = "") -> Any:
    def write(array: jax.Array, values: jax.Array, start: jax.Array) -> jax.Array:
        if sharding.memory_kind == "pinned_host":
            values = jax.device_put(values, jax.memory.Space.Host)
        return lax.dynamic_update_slice(array, values, list(start), allow_negative_indices=False)

    write.__name__ += suffix
    return jax.jit(write, donate_argnums=0, out_shardings=sharding)


def assemble(spec: jax.ShapeDtypeStruct, pieces: Iterable[Piece]) -> jax.Array:
    """The array `spec` on one device, from pieces that cover it."""
    (device,) = spec.sharding.device_set
    if device.platform == "cpu":
        return _assemble_in_place(spec, pieces)
    if device.platform == "gpu":
        pieces = (part for piece in pieces for part in cut_piece(piece, _STAGED_BYTES))
    return assemble_on_device(spec, pieces)


def assemble_on_device(spec: jax.ShapeDtypeStruct, pieces: Iterable[Piece]) -> jax.Array:
    """One piece at a time passes through device memory. A later start finds these programs on disk."""
    devices = list(spec.sharding.device_set)
    description = checksums.of_source(Path(__file__).parent), spec.shape, spec.dtype, spec.sharding

    @functools.cache
    def writer_of(shape: tuple[int, ...]) -> Callable[..., jax.Array]:
        given = spec, jax.ShapeDtypeStruct(shape, spec.dtype), np.zeros(len(shape), np.int32)
        return stored_program(
            (*description, shape), devices, lambda suffix: writer(spec.sharding, suffix).lower(*given).compile()
        )

    array = stored_program(description, devices, lambda suffix: allocator(spec, suffix).lower().compile())()
    for start, values in pieces:
        # Waiting here, after the next piece has been read, overlaps reading with copying but lets no queue build up.
        array = writer_of(values.shape)(array.block_until_ready(), values.view(spec.dtype), np.array(start, np.int32))
    return array.block_until_ready()


def overwrite(array: jax.Array, rows: jax.Array, first: int) -> jax.Array:
    """`array`, which is used up, with each device's `rows` from row `first` of its own part on, in place."""
    new, parts = {part.device: part.data for part in rows.addressable_shards}, []
    for device, part in [(shard.device, shard.data) for shard in array.addressable_shards]:
        if device.platform == "cpu":  # XLA would copy memory that it has adopted, rather than write to it.
            values, start = np.asarray(new[device]), part.block_until_ready().unsafe_buffer_pointer()
            assert (
                values.shape[1:] == part.shape[1:] and values.dtype == part.dtype and first + len(values) <= len(part)
            )
            ctypes.memmove(start + first * values[0].nbytes, values.ctypes.data, values.nbytes)
        else:
            part = writer(part.sharding)(part, new[device], np.array([first, *[0] * (part.ndim - 1)], np.int32))
        parts.append(part)
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)


def cut_piece(piece: Piece, most_bytes: int) -> Iterator[Piece]:
    """Parts that cover it, cut along its leading axes."""
    start, values = piece
    if values.nbytes <= max(most_bytes, values.itemsize):
        yield piece
        return
    axis = next(axis for axis, size in enumerate(values.shape) if size > 1)
    step = max(most_bytes * values.shape[axis] // values.nbytes, 1)
    for first in range(0, values.shape[axis], step):
        moved = *start[:axis], start[axis] + first, *start[axis + 1 :]
        yield from cut_piece(Piece(moved, values[(*[slice(None)] * axis, slice(first, first + step))]), most_bytes)


def fill_rows(
    spec: jax.ShapeDtypeStruct, write: Callable[[int, np.ndarray], None], written: Callable[[int], None]
) -> jax.Array:
    """The array `spec` on a CPU. Several threads call `write(i, row i)`, and this one `written(rows)` as they go.

    So the threads share the page faults too, which in a virtual machine can cost more than reading the weights.
    """
    array = host_array(spec)
    run = max(_RUN_BYTES // array[0].nbytes, 1)

    def write_run(first: int) -> int:
        rows = array[first : first + run]
        for index, row in enumerate(rows, first):
            write(index, row)
        return len(rows)

    threads = ThreadPoolExecutor(loading_threads(array[0].nbytes))
    try:
        for rows in threads.map(write_run, range(0, len(array), run)):
            written(rows)
    finally:
        threads.shutdown(cancel_futures=True)
    return jax.device_put(array, spec.sharding, may_alias=True)


def loading_threads(item_bytes: int) -> int:
    """Each holds about an item in memory that no plan counts."""
    return max(min(os.cpu_count() or 1, _MOST_THREADS, _LOADING_BYTES // item_bytes), 1)


def _assemble_in_place(spec: jax.ShapeDtypeStruct, pieces: Iterable[Piece]) -> jax.Array:
    array = host_array(spec)
    for start, values in pieces:
        array[tuple(map(slice, start, np.add(start, values.shape)))] = values.view(spec.dtype)
    return jax.device_put(array, spec.sharding, may_alias=True)


def host_array(spec: jax.ShapeDtypeStruct) -> np.ndarray:
    """On a CPU, `device_put` adopts aligned memory without a copy. Huge pages fill and stream faster."""
    memory = mmap.mmap(-1, math.prod(spec.shape) * spec.dtype.itemsize, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, spec.dtype).reshape(spec.shape)
