"""A call of a kernel. Stand-ins for its arguments become shapes to compile with, or random values to run on."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels import packing
from ...kernels.backend import Backend
from ...kernels.formats import coded, quantised
from ...kernels.formats.coded.layout import Slot, slot_shape
from ...kernels.formats.coded.packing import pack
from ...kernels.formats.coded.random import random_matrix
from ...kernels.formats.quantised.encode import quantise
from ...kernels.numerics import FP8
from ...paging.pools.buffers import Memories

STREAMS = 16  # In a case's decode step.


class Rig(Protocol):
    """The device, type and kernels that a case runs with."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def backend(self) -> Backend: ...

    @property
    def memories(self) -> Memories: ...


class AnyDevice(NamedTuple):
    """A `Rig` on a device that need not be here."""

    dtype: np.dtype
    backend: Backend
    memories: Memories


@dataclasses.dataclass(frozen=True)
class Random:
    """Stands for an array of normal values."""

    shape: tuple[int, ...]
    scale: float = 1.0
    stored: bool = False  # In `Backend.storage_dtype`.
    on_host: bool = False
    packed: bool = False  # Experts [S, 3, F, H], given as `packing.pack` makes them.
    bits: int | None = None  # Experts too, given as the words of this format.
    coded: Slot = ()  # Slots [S, ...], given as the words of these matrices.
    fp8: bool = False  # Instead of the rig's type. It is `stored` too.


class Case(NamedTuple):
    """`kernel(*arguments)` should equal `reference(*arguments)`. Arguments are `Random`s and index arrays."""

    name: str
    shape: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: tuple[Any, ...]
    donated: tuple[int, ...] = ()
    exact: bool = False  # Every bit must agree.
    link_bytes: int = 0  # That it copies from the host.
    stored: str | None = None  # The format of its weights or cache: `packed`, `coded`, `fp8`, or an `--expert_dtype`.


def beside_reference(function: Callable[..., Any], backend: Backend) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A `Case`'s two functions."""
    return partial(function, backend=backend), partial(function, backend=Backend("reference", backend.platform))


def describe(arguments: Any, rig: Rig) -> Any:
    """The shapes of a tree of `Random`s and index arrays."""
    return jax.tree.map(lambda argument: _describe(argument, rig), arguments)


def draw(arguments: Any, rig: Rig, drawn: dict[Random, jax.Array] | None = None) -> Any:
    """The same tree on the rig's device.

    `drawn` keeps this call's arrays for the next, which frees those that it does not need. Equal `Random`s are then one
    array.
    """
    rng = np.random.default_rng(0)
    wanted = {argument for argument in jax.tree.leaves(arguments) if isinstance(argument, Random)}
    for stale in set(drawn or ()) - wanted:
        del drawn[stale]  # pyright: ignore[reportOptionalSubscript]

    def put(argument: Any) -> jax.Array:
        sharding = _describe(argument, rig).sharding
        if not isinstance(argument, Random):
            return jax.device_put(argument, sharding)
        kept = {} if drawn is None else drawn
        if argument not in kept:
            kept[argument] = jax.device_put(values_of(argument, rig, rng), sharding)
        return kept[argument]

    return jax.tree.map(put, arguments)


def _describe(argument: Any, rig: Rig) -> jax.ShapeDtypeStruct:
    if not isinstance(argument, Random):
        return jax.ShapeDtypeStruct(argument.shape, argument.dtype, sharding=rig.memories.device)
    dtype = rig.backend.storage_dtype(rig.dtype) if argument.stored else rig.dtype
    dtype = rig.backend.storage_dtype(FP8) if argument.fp8 else dtype
    memory = rig.memories.host if argument.on_host else rig.memories.device
    if argument.coded:
        return jax.ShapeDtypeStruct((argument.shape[0], *slot_shape([argument.coded])), coded.DTYPE, sharding=memory)
    if argument.packed:
        count, _, width, hidden = argument.shape
        return jax.ShapeDtypeStruct(
            (count, *packing.packed_shape(width, hidden)), packing.PACKED_DTYPE, sharding=memory
        )
    if argument.bits:
        count, _, width, hidden = argument.shape
        shape = count, *quantised.quantised_shape(width, hidden, argument.bits)
        return jax.ShapeDtypeStruct(shape, quantised.DTYPE, sharding=memory)
    return jax.ShapeDtypeStruct(argument.shape, dtype, sharding=memory)


def values_of(argument: Random, rig: Rig, rng: np.random.Generator) -> np.ndarray:
    """Drawing billions of normals is slow, so a stock of prime length repeats."""
    if argument.coded:
        words = np.zeros(slot_shape([argument.coded]), coded.DTYPE)
        for matrix in argument.coded:
            encoded = random_matrix(rng, matrix.encoding, matrix.outputs, matrix.inputs, argument.scale)
            pack(encoded, matrix, words[0, matrix.first_row : matrix.end_row])
        return _turns(words, argument.shape[0])
    stock = (rng.standard_normal(1_000_003, np.float32) * argument.scale).astype(FP8 if argument.fp8 else rig.dtype)
    if argument.bits:
        words = quantise(np.resize(stock.astype(jnp.bfloat16), argument.shape[1:]), argument.bits)
        assert words is not None
        return _turns(words, argument.shape[0])
    values = np.resize(stock, argument.shape)
    if argument.packed:
        return np.array([packing.pack(expert) for expert in values])
    return values.view(_describe(argument, rig).dtype)


def _turns(words: np.ndarray, count: int) -> np.ndarray:
    """Encoding is slow too, so slots differ only by a turn of their columns."""
    return np.array([np.roll(words, turn, -1) for turn in range(count)])
