"""Indexed attention in XLA. Each query gathers its own keys, in loops that end with the longest sequence."""

import jax
import jax.numpy as jnp
from jax import lax

from ..online_softmax import OnlineSoftmax
from .rows import Queries, Rows, Sizes
from .selection import NONE, in_tiles, select

TILE_QUERIES = 16
CHUNK_GROUPS = 32


def attend(queries: Queries, rows: Rows, sizes: Sizes, scale: float) -> jax.Array:
    def attend_tile(q: jax.Array, index_queries: jax.Array, owners: jax.Array, positions: jax.Array) -> jax.Array:
        most_groups = (positions.max() + 1) // sizes.group
        chosen = select(sizes, index_queries, positions, lambda x: rows.read(owners, x, sizes.of_index), most_groups)
        chosen = jnp.pad(chosen, ((0, 0), (0, -chosen.shape[1] % CHUNK_GROUPS)), constant_values=NONE)
        scaled = q.astype(jnp.float32).reshape(len(q), sizes.kv_heads, -1, sizes.head_size) * scale

        def add(chunk: jax.Array, state: OnlineSoftmax) -> OnlineSoftmax:
            groups = lax.dynamic_slice_in_dim(chosen, chunk * CHUNK_GROUPS, CHUNK_GROUPS, 1)
            places = (groups[..., None] * sizes.group + jnp.arange(sizes.group)).reshape(len(q), -1)
            found = rows.read(owners, jnp.minimum(places, positions[:, None]), sizes.of_kv)
            keys, values = found.reshape(*places.shape, 2, sizes.kv_heads, -1).transpose(2, 0, 3, 1, 4)
            return jax.vmap(OnlineSoftmax.add)(state, scaled, keys, values, places <= positions[:, None])

        chunks = jnp.minimum(most_groups, sizes.budget) // CHUNK_GROUPS + 1
        state = lax.fori_loop(0, chunks, add, jax.vmap(OnlineSoftmax.start)(scaled))
        return (state.numerator / state.denominator).reshape(q.shape).astype(q.dtype)

    return in_tiles(attend_tile, TILE_QUERIES, *queries)
