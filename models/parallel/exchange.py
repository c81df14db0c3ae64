"""Expert parallelism: a token goes once to each device that holds any of its experts, and one row comes back.

Every pair of devices has room for all of a chunk's tokens, so none is dropped, but only the rows in use travel. The
chunks do not depend on each other, which lets a compiler move one while the experts compute another.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...kernels.backend import Backend
from ...kernels.expert_ffn import block_rows
from ...kernels.numerics import compact
from ...paging.policies.base import Usage
from .layout import Layout

# Each chunk reads the experts' weights again. With this many rows for each expert, arithmetic hides that.
CHUNK_ROWS = 256
SERVING_CHUNKS, TRAINING_CHUNKS = 4, 2  # At most. Each adds its kernels to the time that compiling takes.


class _Link(NamedTuple):
    axes: tuple[str, ...]
    ragged: bool  # XLA's CPU compiler has no ragged all-to-all, so the unused rows travel there too.


class _Route(NamedTuple):
    """Between N devices, for C tokens on each. Rows from `d * C` on are those for, or from, device d."""

    outgoing: jax.Array  # [N * C] the token in each row that is sent; C for none.
    returns: jax.Array  # [C, min(K, N)] the rows that a token is in, ascending; N * C for none.
    sent: jax.Array  # [N] rows to each device...
    received: jax.Array  # [N] ...and from each.


class RowChunk(NamedTuple):
    """Some of a rank's tokens, and the rows that this device's experts compute for those of all ranks."""

    expert_ids: jax.Array  # [rows, choices] among the device's own, whose count stands for none.
    gates: jax.Array  # [rows, choices]
    tokens: slice = slice(None)
    link: _Link | None = None  # None if every device has all the experts; the rows are then the tokens.
    route: _Route | None = None

    def send(self, values: jax.Array) -> jax.Array:
        """[T, n] to [rows, n]."""
        return values if self.link is None else _send(self.link, self.route, values[self.tokens])

    def send_numbers(self, values: jax.Array) -> jax.Array:
        """[T] to [rows], for too few bytes to be worth leaving any out."""
        if self.link is None or self.route is None:
            return values
        return _swap(self.link._replace(ragged=False), _take(values[self.tokens], self.route.outgoing))

    def collect(self, rows: jax.Array) -> jax.Array:
        """[rows, n] to each of the chunk's tokens' sum [C, n]."""
        return rows if self.link is None else _collect(self.link, self.route, rows)


def chunk_count(layout: Layout, tokens: int, most: int) -> int:
    moe, parts = layout.architecture.moe, layout.parts("experts")
    assert moe is not None
    most = min(most, tokens * parts * moe.top_k // (moe.experts * CHUNK_ROWS)) if parts > 1 else 1
    return max((count for count in range(1, most + 1) if tokens % count == 0), default=1)


def own_block_rows(layout: Layout, arrivals: int, backend: Backend) -> int:
    """`block_rows` for a chunk of `arrivals` rows, of whose choices only a share are this device's."""
    moe = layout.architecture.moe
    assert moe is not None
    return block_rows(arrivals, moe.top_k, moe.experts, backend)


def chunk_arrivals(layout: Layout, tokens: int, most_chunks: int) -> int:
    return tokens // chunk_count(layout, tokens, most_chunks) * layout.parts("experts")


def expert_rows(layout: Layout, tokens: int, most_chunks: int, backend: Backend, block: int | None = None) -> int:
    """The rows in a layer's blocks, which have room for every token of every rank to choose this device's experts."""
    own, arrivals = layout.local.moe, chunk_arrivals(layout, tokens, most_chunks)
    assert own is not None
    pairs, block = arrivals * own.top_k, block or own_block_rows(layout, arrivals, backend)
    return chunk_count(layout, tokens, most_chunks) * (pairs + min(own.experts, pairs) * block)


def plan_chunks(
    layout: Layout, layer: jax.Array, expert_ids: jax.Array, gates: jax.Array, most: int, backend: Backend
) -> list[RowChunk]:
    """For a rank's `expert_ids` and `gates` [T, K], in which the id E marks padding."""
    axes, parts, own = layout.mesh_axes("experts"), layout.parts("experts"), layout.local.moe
    assert own is not None
    if not axes:
        return [RowChunk(expert_ids, gates)]
    link, (tokens, top_k) = _Link(axes, backend.platform != "cpu"), expert_ids.shape
    places = jnp.asarray(layout.expert_places)[layer].at[expert_ids].get(mode="fill", fill_value=parts * own.experts)
    # The routing is small, so every device gets all of it, and knows what will arrive without asking.
    all_places, all_gates = lax.all_gather((places, gates), axes)
    all_ids = all_places - layout.index("experts") * own.experts
    all_ids = jnp.where((all_ids >= 0) & (all_ids < own.experts), all_ids, own.experts)
    size = tokens // chunk_count(layout, tokens, most)

    def plan(span: slice) -> RowChunk:
        goes = (places[span] // own.experts == jnp.arange(parts)[:, None, None]).any(2)
        outgoing, sent = _front(goes)
        rows = jnp.where(goes, jnp.cumsum(goes, 1) - 1 + size * jnp.arange(parts)[:, None], parts * size)
        incoming, received = _front((all_ids[:, span] < own.experts).any(2))
        ids, weights = (
            jnp.take_along_axis(values[:, span], incoming[..., None], 1, mode="fill", fill_value=none).reshape(
                -1, top_k
            )
            for values, none in ((all_ids, own.experts), (all_gates, 0))
        )
        choices = jnp.argsort(ids == own.experts, axis=1, stable=True)[:, : own.top_k]
        route = _Route(outgoing.ravel(), jnp.sort(rows.T, 1)[:, :top_k], sent, received)
        return RowChunk(
            jnp.take_along_axis(ids, choices, 1), jnp.take_along_axis(weights, choices, 1), span, link, route
        )

    return [plan(slice(start, start + size)) for start in range(0, tokens, size)]


def own_usage(layout: Layout, layer: jax.Array, chunks: list[RowChunk], logits: jax.Array) -> Usage:
    """What the chunks ask of this device's pager, given the rank's router `logits` [T, E]."""
    assert layout.local.moe is not None
    experts, ids = layout.local.moe.experts, jnp.concatenate([chunk.expert_ids for chunk in chunks])
    sizes = (ids.reshape(-1, 1) == jnp.arange(experts)).sum(0, dtype=jnp.int32)
    if chunks[0].link is None:
        return Usage(ids, sizes, logits)
    by_part = _take(logits.T, jnp.asarray(layout.placed_experts)[layer]).reshape(-1, experts, len(logits))

    def send(chunk: RowChunk) -> jax.Array:
        assert chunk.link is not None and chunk.route is not None
        rows = jax.vmap(_take)(by_part.mT[:, chunk.tokens], chunk.route.outgoing.reshape(len(by_part), -1))
        return _swap(chunk.link._replace(ragged=False), rows.reshape(-1, experts))

    order, count = compact(ids[:, 0] < experts)
    ids = jnp.where(jnp.arange(len(ids))[:, None] < count, ids[order], experts)
    return Usage(ids, sizes, jnp.concatenate([send(chunk) for chunk in chunks])[order])


def _front(marked: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each row of `marked` [N, C], the indices of its marks followed by C, and their count."""
    size = marked.shape[1]
    return jnp.sort(jnp.where(marked, jnp.arange(size), size), 1), marked.sum(1, dtype=jnp.int32)


def _take(values: jax.Array, rows: jax.Array) -> jax.Array:
    return values.at[rows].get(mode="fill", fill_value=0)


def _swap(link: _Link, rows: jax.Array, sizes: tuple[jax.Array, jax.Array] | None = None) -> jax.Array:
    """Device d's share of `rows` goes to device d. `sizes` are those of the shares that leave and that arrive."""
    if not link.ragged or sizes is None:
        return lax.all_to_all(rows, link.axes, 0, 0, tiled=True)
    parts = len(sizes[0])
    starts = jnp.arange(parts, dtype=jnp.int32) * (len(rows) // parts)
    there = jnp.full(parts, starts[lax.axis_index(link.axes)])
    return lax.ragged_all_to_all(rows, jnp.zeros_like(rows), starts, sizes[0], there, sizes[1], axis_name=link.axes)


# Each of these two is the other's transpose. Autodiff would scatter instead, in no fixed order.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _send(link: _Link, route: _Route, values: jax.Array) -> jax.Array:
    with jax.named_scope("dispatch"):
        return _swap(link, _take(values, route.outgoing), (route.sent, route.received))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _collect(link: _Link, route: _Route, rows: jax.Array) -> jax.Array:
    with jax.named_scope("combine"):
        back = _swap(link, rows, (route.received, route.sent))
        first, *others = (_take(back, column).astype(jnp.float32) for column in route.returns.T)
        return sum(others, first).astype(rows.dtype)


_send.defvjp(
    lambda link, route, values: (_send(link, route, values), route),
    lambda link, route, d_rows: (None, _collect(link, route, d_rows)),
)
_collect.defvjp(
    lambda link, route, rows: (_collect(link, route, rows), route),
    lambda link, route, d_values: (None, _send(link, route, d_values)),
)
