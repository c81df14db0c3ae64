"""The indexer's arguments, and the groups that it selects for each query."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..norms import RmsNorm, rotate
from ..numerics import einsum
from .rows import Sizes

NONE = 2**24  # A group past every sequence's end.


class Index(NamedTuple):
    queries: jax.Array  # [T, heads, d], normed and rotated.
    keys: jax.Array  # [T, d] as their projection leaves them.
    norm: RmsNorm  # Of a group's key...
    rotation: tuple[jax.Array, jax.Array]  # ...and its rotation, for the group that would end at each token.

    def group_keys(self, keys: jax.Array) -> jax.Array:
        """[T, d] from those [T, group, d] of the groups' tokens."""
        mean = keys.astype(jnp.float32).mean(1, keepdims=True).astype(self.keys.dtype)
        return rotate(self.norm(mean), *self.rotation)[:, 0]


def select(
    sizes: Sizes,
    queries: jax.Array,
    positions: jax.Array,
    read: Callable[[jax.Array], jax.Array],
    most: jax.Array | int,
) -> jax.Array:
    """[queries, budget + 1] the unfinished group, then the best. Any left over lie wholly after the query.

    `read` gives the keys [queries, n, d] of the groups that end at the positions [queries, n]. No query has more than
    `most` whole groups.
    """
    unfinished, shape = (positions[:, None] + 1) // sizes.group, (len(queries), sizes.budget)

    def add(chunk: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        groups = jnp.broadcast_to(chunk * sizes.budget + jnp.arange(sizes.budget), shape)
        keys = read((groups + 1) * sizes.group - 1).astype(jnp.float32)
        scores = jax.nn.relu(einsum("thd,tnd->thn", queries.astype(jnp.float32), keys)).sum(1)
        scores, places = lax.top_k(jnp.hstack([best[0], jnp.where(groups < unfinished, scores, -1)]), sizes.budget)
        return scores, jnp.take_along_axis(jnp.hstack([best[1], groups]), places, 1)

    # A score is never negative, and of equal ones the first stays. So `NONE` gives way only to whole groups.
    nothing = jnp.full(shape, -1, jnp.float32), jnp.full(shape, NONE, jnp.int32)
    return jnp.hstack([unfinished, lax.fori_loop(0, -(-most // sizes.budget), add, nothing)[1]])


def in_tiles(compute: Callable[..., jax.Array], tile: int, *by_token: jax.Array) -> jax.Array:
    """`compute` of so many tokens at a time. Zeros fill the last tile."""
    count = len(by_token[0])
    if count <= tile:
        return compute(*by_token)
    padded = (jnp.pad(x, [(0, -count % tile)] + [(0, 0)] * (x.ndim - 1)) for x in by_token)
    tiles = lax.map(lambda xs: compute(*xs), [x.reshape(-1, tile, *x.shape[1:]) for x in padded])
    return lax.collapse(tiles, 0, 2)[:count]
