"""Several adapters in one step. Each has a place in the bank, from which `chosen.py` takes those that it uses."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...common.errors import UserError
from ...kernels.backend import Backend
from ..architecture import Axis
from ..parallel.layout import Layout
from ..parallel.spreading import cut_by, put, spread
from .adapter import Adapter, Factors, Target, layer_targets

BASE = -1  # The place of a token that has no adapter.


class Places(NamedTuple):
    """Every adapter's factors for one target, as in `Factors` but with the scale folded into B.

    The leading axes are over the layers of a stack and over the places. Zeros fill in for a lower rank.
    """

    a: Any
    b: Any
    filled: Any  # Whether the adapter has this target in this layer.


type Bank = list[dict[str, Places]]  # For each of `Decoder.stacks`, by target.


class Room(NamedTuple):
    """The least that a bank holds: so many adapters, of this rank on every target."""

    places: int = 0
    rank: int = 0


NO_ROOM = Room()


def stack_adapters(
    adapters: Sequence[Adapter], layout: Layout, dtype: np.dtype, backend: Backend, room: Room = NO_ROOM
) -> Bank:
    """On the host, with the adapters in the first places."""
    places = [*adapters, *[None] * (room.places - len(adapters))]
    return _filled(describe_bank(adapters, layout, dtype, backend, room), places, layout, dtype, backend)


def describe_bank(
    adapters: Sequence[Adapter], layout: Layout, dtype: np.dtype, backend: Backend, room: Room = NO_ROOM
) -> Bank:
    """The shapes of `stack_adapters`. The arrays may be larger than any memory here."""

    def describe(layers: Sequence[int], target: Target, rank: int) -> Places:
        leading, stored = (len(layers), max(len(adapters), room.places)), backend.storage_dtype(dtype)
        a, b = (jax.ShapeDtypeStruct((*leading, *layout.whole_shape(axes)), stored) for axes in target.axes(rank))
        return Places(a, b, jax.ShapeDtypeStruct(leading, bool))

    return [
        {
            name: describe(layers, target, rank)
            for name, target in targets.items()
            if (rank := max([room.rank, *(_rank(adapter, layers, name) for adapter in adapters)]))
        }
        for layers, targets in _stacks(layout)
    ]


def stack_for(bank: Bank, adapter: Adapter, layout: Layout, dtype: np.dtype, backend: Backend) -> Bank:
    """On the host, a bank of one place that `with_place` can put into `bank`."""
    for (layers, targets), held in zip(_stacks(layout), bank, strict=True):
        for name in targets:
            if (rank := _rank(adapter, layers, name)) > (room := held[name].a.shape[-2] if name in held else 0):
                needed = max(factors.a.shape[-2] for factors in adapter.factors.values())
                raise UserError(
                    f"{adapter.origin} has rank {rank} on {name}, but there is room for {room}; "
                    f"start with --max_loras and --max_lora_rank={needed}"
                )
    return _filled(bank, [adapter], layout, dtype, backend)


def with_place(bank: Bank, place: jax.Array, one: Bank) -> Bank:
    return jax.tree.map(lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, place, 1), bank, one)


def count_places(bank: Bank | None) -> int:
    return max((array.shape[1] for array in jax.tree.leaves(bank)), default=0)


def _stacks(layout: Layout) -> Iterator[tuple[tuple[int, ...], dict[str, Target]]]:
    whole = layout.architecture
    return ((x, {} if x[0] == whole.drafter else layer_targets(whole, x[0])) for x in whole.stacked_layers)


def _rank(adapter: Adapter, layers: Sequence[int], name: str) -> int:
    return max((found.a.shape[-2] for layer in layers if (found := adapter.factors.get((layer, name)))), default=0)


def _filled(like: Bank, places: Sequence[Adapter | None], layout: Layout, dtype: np.dtype, backend: Backend) -> Bank:
    """With the targets and ranks of `like`."""
    return [
        {name: _stack(places, layers, name, x.a.shape[-2], layout, dtype, backend) for name, x in held.items()}
        for (layers, _), held in zip(_stacks(layout), like, strict=True)
    ]


def _stack(
    places: Sequence[Adapter | None],
    layers: Sequence[int],
    name: str,
    rank: int,
    layout: Layout,
    dtype: np.dtype,
    backend: Backend,
) -> Places:
    target = layer_targets(layout.architecture, layers[0])[name]
    a, b = (np.zeros((len(layers), len(places), *shape), dtype) for shape in target.shapes(rank))
    filled = np.zeros(a.shape[:2], bool)
    for index, place in np.ndindex(filled.shape):
        if (adapter := places[place]) and (factors := adapter.factors.get((layers[index], name))):
            own = np.s_[index, place, ..., : factors.a.shape[-2], :]
            a[own], b[own], filled[index, place] = factors.a, _scaled_b(factors, dtype), True
    a, b = (
        spread(layout, values.view(backend.storage_dtype(dtype)), (Axis(None, len(places)), *axes), layers)
        for values, axes in zip((a, b), target.axes(rank), strict=True)
    )
    return Places(a, b, filled)


def _scaled_b(factors: Factors, dtype: np.dtype) -> np.ndarray:
    """A GPU multiplies other adapters' tokens by B too, as zeros, so its scale must not make it infinite."""
    scaled, largest = factors.b * factors.scale, float(jnp.finfo(dtype).max)
    fits = -largest <= scaled.min() and scaled.max() <= largest
    return scaled if fits else np.nan_to_num(scaled).clip(-largest, largest)


def bank_specs(bank: Bank | None, layout: Layout) -> Any:
    def specs(target: Target) -> Places:
        a, b = (jax.P(None, None, *layout.spec(axes)) for axes in target.axes(1))
        return Places(a, b, jax.P())

    stacks = zip(_stacks(layout), bank or (), strict=False)
    return bank and [{name: specs(targets[name]) for name in held} for (_, targets), held in stacks]


def place_bank(bank: Bank | None, layout: Layout, sharding: Any) -> Bank | None:
    return jax.tree.map(lambda values, spec: put(values, cut_by(sharding, spec)), bank, bank_specs(bank, layout))


def ranks_on_experts(adapters: Sequence[Adapter]) -> int:
    """The highest."""
    return max((f.a.shape[1] for one in adapters for f in one.factors.values() if f.a.ndim == 3), default=0)
