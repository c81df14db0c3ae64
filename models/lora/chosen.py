"""The products of a step's tokens with their own adapters in the bank."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ...kernels import grouped_matmul
from ...kernels.backend import Backend
from ...kernels.expert_ffn.groups import Groups, dispatch
from ...kernels.numerics import einsum, from_storage
from ..network.decoder import Decoder
from ..network.linear import LowRank
from ..parallel.layout import Layout
from ..parallel.spreading import device_bytes
from .adapter import EXPERTS_DOWN, EXPERTS_GATE_UP, layer_targets
from .bank import BASE, Bank, Places, bank_specs, count_places

_MOST_BY_ROW = 64  # Tokens. More would read the same factors too often.
_MOST_JOINED = 256  # The ranks of all places together. More would copy too many unused factors.
_MOST_UNBRANCHED = 64  # Tokens.


_PLAIN = LowRank(lambda x, a, _: einsum("ti,ri->tr", x, a), lambda low, _, b: einsum("tr,ro->to", low, b))


class _Chosen(nnx.Module):
    """One target's adapters. Its arrays have a leading axis over layers, which the decoder's scan takes off.

    The factors are not among them, since the scan would copy those of every place.
    """

    def __init__(self, held: Places, token_places: jax.Array, used: jax.Array, layout: Layout, axes: Any) -> None:
        def factors(*index: Any) -> list[jax.Array]:
            pairs = zip(held[:2], axes, strict=True)
            return [from_storage(layout.gathered(values[index], its)) for values, its in pairs]

        layers, needed = len(held.filled), held.filled & used
        self.factors, self.stored, self.places = factors, lambda: held[:2], len(used)
        self.layer = nnx.data(jnp.arange(layers))
        self.order, self.count = nnx.data(jnp.argsort(~needed)), nnx.data(needed.sum(1))
        self.token_places = nnx.data(jnp.broadcast_to(token_places, (layers, len(token_places))))

    def each(self, product: LowRank, x: jax.Array) -> jax.Array:
        """For each token of `x`, its part of `product(x, A, B)` with its own adapter, or zeros if it has none."""
        raise NotImplementedError

    def __call__(self, x: jax.Array) -> jax.Array:
        """What it adds to the product of `x` [T, inputs], in float32."""
        return self.each(_PLAIN, x)

    def of_experts(self, rows: jax.Array, groups: Groups, backend: Backend, parts: int) -> list[jax.Array]:
        """The same for `rows` [B, M, inputs], in their type, with the outputs cut into `parts`."""
        raise NotImplementedError

    def _row_places(self, groups: Groups) -> jax.Array:
        return dispatch(self.token_places - BASE, groups) + BASE


class _InTurn(_Chosen):
    """Each adapter that the step uses multiplies all rows, and a row keeps the product of its own."""

    def each(self, product: LowRank, x: jax.Array) -> jax.Array:
        def of_place(place: Any) -> jax.Array:
            return product(x, *self.factors(self.layer, place))

        like = jax.eval_shape(of_place, 0)
        return self._in_turn(of_place, jnp.zeros(like.shape, like.dtype), self.token_places)

    def of_experts(self, rows: jax.Array, groups: Groups, backend: Backend, parts: int) -> list[jax.Array]:
        wanted, own = _copied_experts(groups)

        def product(place: Any) -> list[jax.Array]:
            a, b = self.factors(self.layer, place, wanted)
            return _expanded(grouped_matmul.shrink(rows, a, own, backend=backend), b, own, backend, parts)

        return self._over_blocks(product, rows, groups, parts)

    def _over_blocks(
        self, product: Callable[[Any], list[jax.Array]], rows: jax.Array, groups: Groups, parts: int
    ) -> list[jax.Array]:
        outputs = jax.eval_shape(self.factors, 0, 0)[1].shape[-1]
        zeros = [jnp.zeros((*rows.shape[:2], outputs // parts), rows.dtype)] * parts
        return self._in_turn(product, zeros, self._row_places(groups))

    def _in_turn[T](self, product: Callable[[Any], T], zeros: T, places: jax.Array) -> T:
        def visit(place: Any, so_far: T) -> T:
            return jax.tree.map(functools.partial(_where, places == place), product(place), so_far)

        if self.places == 1:
            return visit(0, zeros)
        return jax.lax.fori_loop(0, self.count, lambda turn, so_far: visit(self.order[turn], so_far), zeros)


class _InPlace(_InTurn):
    """The CPU's kernels read the experts' factors where they lie, as if the bank were one layer's many experts."""

    def of_experts(self, rows: jax.Array, groups: Groups, backend: Backend, parts: int) -> list[jax.Array]:
        (a, b), experts = (jax.lax.collapse(x, 0, 3) for x in self.stored()), len(groups.sizes)

        def product(place: Any) -> list[jax.Array]:
            owners = (self.layer * self.places + place) * experts + groups.block_experts
            own = groups._replace(block_experts=jnp.where(groups.block_experts < experts, owners, len(a)))
            low = grouped_matmul.shrink(rows, a, own, backend=backend)
            return jnp.split(grouped_matmul.expand(low, b, own, backend=backend), parts, axis=-1)

        return self._over_blocks(product, rows, groups, parts)

    def _in_turn[T](self, product: Callable[[Any], T], zeros: T, places: jax.Array) -> T:
        """XLA would make all the zeros of a layer's loops at its start. So a large step has each loop in a branch."""
        in_turn, anew = super()._in_turn, functools.partial(jax.tree.map, jnp.zeros_like, zeros)
        if self.places == 1 or self.token_places.size <= _MOST_UNBRANCHED:
            return in_turn(product, zeros, places)
        return jax.lax.cond(self.count > 0, lambda: in_turn(product, anew(), places), anew)


class _Joined(_Chosen):
    """All the places are one adapter, whose rank is the sum of theirs. A row keeps its own between the two products.

    So a GPU needs no loop. The other places meet zeros, which is harmless as the bank's B is finite.
    """

    def each(self, product: LowRank, x: jax.Array) -> jax.Array:
        a, b = self._joined()
        return product.expand(self._own(product.shrink(x, a, b).astype(x.dtype), self.token_places), a, b)

    def of_experts(self, rows: jax.Array, groups: Groups, backend: Backend, parts: int) -> list[jax.Array]:
        wanted, own = _copied_experts(groups)
        a, b = self._joined(jnp.arange(self.places), jnp.arange(len(groups.sizes))[wanted, None])
        low = self._own(grouped_matmul.shrink(rows, a, own, backend=backend), self._row_places(groups))
        return _expanded(low, b, own, backend, parts)

    def _joined(self, *index: jax.Array) -> list[jax.Array]:
        return [jax.lax.collapse(x, -3, -1) for x in self.factors(self.layer, *index)]

    def _own(self, low: jax.Array, places: jax.Array) -> jax.Array:
        owners = jnp.arange(self.places).repeat(low.shape[-1] // self.places)
        return jnp.where(jnp.expand_dims(places, range(places.ndim, low.ndim)) == owners, low, 0)


class _ByRow(_Chosen):
    """Each row reads its own factors in the bank, as in Punica (arXiv 2310.18547), so a GPU needs no loop."""

    def each(self, product: LowRank, x: jax.Array) -> jax.Array:
        factors = self.factors(self.layer, jnp.maximum(self.token_places, 0))
        return _where(self.token_places != BASE, jax.vmap(product)(x[:, None], *factors)[:, 0], 0)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._product(x, self.token_places)

    def of_experts(self, rows: jax.Array, groups: Groups, backend: Backend, parts: int) -> list[jax.Array]:
        """Only the real rows are computed. There is one for each (token, choice) pair."""
        (blocks, height, inputs), pairs = rows.shape, groups.pair_rows
        experts = jnp.minimum(groups.block_experts.at[pairs // height].get(mode="clip"), len(groups.sizes) - 1)
        x = rows.reshape(-1, inputs).at[pairs].get(mode="clip")
        products = self._product(x, self.token_places[:, None], experts).astype(rows.dtype)
        own_rows = jnp.arange(blocks * height).reshape(blocks, height, 1)
        choices = (dispatch(pairs, groups) == own_rows).argmax(-1)
        return jnp.split(products.at[groups.row_tokens, choices].get(mode="fill", fill_value=0), parts, axis=-1)

    def _product(self, x: jax.Array, places: jax.Array, *experts: jax.Array) -> jax.Array:
        """As sums rather than dots, which XLA would not join with the reading of the factors."""
        a, b = (each.astype(jnp.float32) for each in self.factors(self.layer, jnp.maximum(places, 0), *experts))
        low = (x[..., None, :] * a).sum(-1).astype(x.dtype)
        return _where(places != BASE, (low[..., None] * b).sum(-2), 0)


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
            name: _kind(held, len(token_places), decoder)(held, token_places, used, layout, matrices[name].axes(1))
            for name, held in targets.items()
        }
        gate_up, down = chosen.pop(EXPERTS_GATE_UP, None), chosen.pop(EXPERTS_DOWN, None)
        if layer.moe is not None and (gate_up or down):
            layer.moe.adapter = ExpertAdapters(gate_up, down)
        for name, adapter in chosen.items():
            linear: Any = functools.reduce(getattr, name.split("."), layer)
            linear.adapter = adapter
    return decoder


def _kind(held: Places, tokens: int, decoder: Decoder) -> type[_Chosen]:
    layout, backend = decoder.layout, decoder.backend
    is_gathered = layout.parts("hidden") > 1  # The devices must first gather a factor, and all the same one.
    if backend.platform == "gpu" and not is_gathered and tokens * layout.parts("experts") <= _MOST_BY_ROW:
        return _ByRow
    if _is_joined(held, backend):
        return _Joined
    is_even = held.a.shape[-2] % 2 == 0  # The kernels would pad an odd rank, in all of the bank.
    return _InPlace if backend.family("grouped_matmul") == "native" and is_even and not is_gathered else _InTurn


def joined_bytes(bank: Bank | None, layout: Layout, backend: Backend) -> int:
    """The most that a device copies out of the bank at once, to join the places."""
    pairs = zip(bank or (), bank_specs(bank, layout) or (), strict=True)
    targets = [(held, specs[name]) for stack, specs in pairs for name, held in stack.items()]
    sizes = (device_bytes(x, layout.shape, specs) // len(x.a) for x, specs in targets if _is_joined(x, backend))
    return max(sizes, default=0) * layout.parts("hidden")


def _is_joined(held: Places, backend: Backend) -> bool:
    return backend.platform == "gpu" and held.a.shape[1] * held.a.shape[-2] <= _MOST_JOINED


def _copied_experts(groups: Groups) -> tuple[Any, Groups]:
    """Whose factors leave the bank, and the groups that index those. A small step takes only its blocks'."""
    blocks, experts = len(groups.block_experts), len(groups.sizes)
    if blocks >= experts:
        return slice(None), groups
    own = jnp.where(groups.block_experts < experts, jnp.arange(blocks), blocks)
    return jnp.minimum(groups.block_experts, experts - 1), groups._replace(block_experts=own)


def _expanded(low: jax.Array, b: jax.Array, groups: Groups, backend: Backend, parts: int) -> list[jax.Array]:
    return [grouped_matmul.expand(low, part, groups, backend=backend) for part in jnp.split(b, parts, axis=-1)]


def _where(own: jax.Array, new: jax.Array, old: Any) -> jax.Array:
    """`own` is of the leading axes."""
    return jnp.where(jnp.expand_dims(own, range(own.ndim, new.ndim)), new, old)
