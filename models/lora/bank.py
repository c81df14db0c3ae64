"""Several adapters in one step. Each has a place in the bank, and a step visits only those that its tokens use."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ...common.errors import UserError
from ...kernels import grouped_matmul
from ...kernels.backend import Backend
from ...kernels.expert_ffn.groups import Groups, dispatch
from ...kernels.numerics import einsum, from_storage
from ..architecture import Axis
from ..network.decoder import Decoder
from ..parallel.layout import Layout
from ..parallel.spreading import cut_by, put, spread
from .adapter import EXPERTS_DOWN, EXPERTS_GATE_UP, Adapter, Target, layer_targets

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
    return [
        {
            name: _stack(places, layers, name, rank, layout, dtype, backend)
            for name in targets
            if (rank := max([room.rank, *(_rank(adapter, layers, name) for adapter in adapters)]))
        }
        for layers, targets in _stacks(layout)
    ]


def stack_for(bank: Bank, adapter: Adapter, layout: Layout, dtype: np.dtype, backend: Backend) -> Bank:
    """On the host, a bank of one place that `with_place` can put into `bank`."""
    stacks = [(layers, targets, held) for (layers, targets), held in zip(_stacks(layout), bank, strict=True)]
    for layers, targets, held in stacks:
        for name in targets:
            if (rank := _rank(adapter, layers, name)) > (room := held[name].a.shape[-2] if name in held else 0):
                needed = max(factors.a.shape[-2] for factors in adapter.factors.values())
                raise UserError(
                    f"{adapter.origin} has rank {rank} on {name}, but there is room for {room}; "
                    f"start with --max_loras and --max_lora_rank={needed}"
                )
    return [
        {name: _stack([adapter], layers, name, x.a.shape[-2], layout, dtype, backend) for name, x in held.items()}
        for layers, _, held in stacks
    ]


def with_place(bank: Bank, place: jax.Array, one: Bank) -> Bank:
    return jax.tree.map(lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, place, 1), bank, one)


def count_places(bank: Bank | None) -> int:
    return max((array.shape[1] for array in jax.tree.leaves(bank)), default=0)


def _stacks(layout: Layout) -> Iterator[tuple[tuple[int, ...], dict[str, Target]]]:
    whole = layout.architecture
    return ((x, {} if x[0] == whole.drafter else layer_targets(whole, x[0])) for x in whole.stacked_layers)


def _rank(adapter: Adapter, layers: Sequence[int], name: str) -> int:
    return max((found.a.shape[-2] for layer in layers if (found := adapter.factors.get((layer, name)))), default=0)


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
            a[own], b[own], filled[index, place] = factors.a, factors.b * factors.scale, True
    a, b = (
        spread(layout, values.view(backend.storage_dtype(dtype)), (Axis(None, len(places)), *axes), layers)
        for values, axes in zip((a, b), target.axes(rank), strict=True)
    )
    return Places(a, b, filled)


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


class _Chosen(nnx.Module):
    """Its arrays have a leading axis over layers, which the decoder's scan takes off.

    The factors are not among them, since the scan would copy those of every place.
    """

    def __init__(self, held: Places, token_places: jax.Array, used: jax.Array, layout: Layout, axes: Any) -> None:
        def factors(layer: jax.Array, place: Any) -> list[jax.Array]:
            pairs = zip(held[:2], axes, strict=True)
            return [from_storage(layout.gathered(values[layer, place], its)) for values, its in pairs]

        layers, needed = len(held.filled), held.filled & used
        self.factors, self.places = factors, len(used)
        self.layer = nnx.data(jnp.arange(layers))
        self.order, self.count = nnx.data(jnp.argsort(~needed)), nnx.data(needed.sum(1))
        self.token_places = nnx.data(jnp.broadcast_to(token_places, (layers, len(token_places))))

    def each[T](self, product: Callable[[jax.Array, jax.Array], T], zeros: T, owners: jax.Array | None = None) -> T:
        """For each token, its part of `product(A, B)` with its own adapter. `owners` are the places of other rows."""
        places = self.token_places if owners is None else owners

        def visit(place: Any, so_far: T) -> T:
            def choose(new: jax.Array, old: jax.Array) -> jax.Array:
                return jnp.where(jnp.expand_dims(places == place, range(places.ndim, new.ndim)), new, old)

            return jax.tree.map(choose, product(*self.factors(self.layer, place)), so_far)

        if self.places == 1:  # On a GPU, a loop of unknown length waits for the host.
            return visit(0, zeros)
        return jax.lax.fori_loop(0, self.count, lambda turn, so_far: visit(self.order[turn], so_far), zeros)

    def __call__(self, x: jax.Array) -> jax.Array:
        def product(a: jax.Array, b: jax.Array) -> jax.Array:
            return einsum("tr,ro->to", einsum("ti,ri->tr", x, a).astype(x.dtype), b)

        return self.each(product, jnp.zeros((len(x), self.outputs), jnp.float32))

    def of_experts(self, rows: jax.Array, groups: Groups, backend: Backend, parts: int) -> list[jax.Array]:
        """What it adds to the product of `rows` [B, M, inputs], with the outputs cut into `parts`."""

        def product(a: jax.Array, b: jax.Array) -> list[jax.Array]:
            low = grouped_matmul.shrink(rows, a, groups, backend=backend)
            return [grouped_matmul.expand(low, part, groups, backend=backend) for part in jnp.split(b, parts, axis=-1)]

        zeros = [jnp.zeros((*rows.shape[:2], self.outputs // parts), rows.dtype)] * parts
        return self.each(product, zeros, dispatch(self.token_places - BASE, groups) + BASE)

    @property
    def outputs(self) -> int:
        return jax.eval_shape(self.factors, 0, 0)[1].shape[-1]


class ExpertAdapters(nnx.Module):
    def __init__(self, gate_up: _Chosen | None, down: _Chosen | None) -> None:
        self.gate_up = nnx.data(gate_up)
        self.down = nnx.data(down)

    def for_rows(self, send: Callable[[jax.Array], jax.Array]) -> "ExpertAdapters":
        """A copy for the rows that `send` makes of the tokens."""
        copy = nnx.clone(self)
        for chosen in filter(None, (copy.gate_up, copy.down)):
            chosen.token_places = send(chosen.token_places)
        return copy


def with_adapters(decoder: Decoder, bank: Bank, token_places: jax.Array) -> Decoder:
    """A copy of `decoder` that shares its arrays, for tokens [T] that each have an adapter's place or `BASE`."""
    decoder, layout = nnx.clone(decoder), decoder.layout
    # Experts get the tokens of other ranks too, and every device must take as many turns.
    used = layout.sum((token_places[:, None] == jnp.arange(count_places(bank))).sum(0), "tokens") > 0
    for (layer, layers), targets in zip(decoder.stacks(), bank, strict=True):
        matrices = layer_targets(decoder.architecture, layers[0])
        chosen = {
            name: _Chosen(held, token_places, used, layout, matrices[name].axes(1)) for name, held in targets.items()
        }
        gate_up, down = chosen.pop(EXPERTS_GATE_UP, None), chosen.pop(EXPERTS_DOWN, None)
        if layer.moe is not None and (gate_up or down):
            layer.moe.adapter = ExpertAdapters(gate_up, down)
        for name, adapter in chosen.items():
            linear: Any = functools.reduce(getattr, name.split("."), layer)
            linear.adapter = adapter
    return decoder
