"""Attention to the tokens that an indexer selects (Qwen Sparse Attention). XLA computes it.

A sequence is cut into *groups* of a few tokens. A whole group has one index key, made from the mean of its tokens'. A
query scores each whole group up to its own position, and attends to the best of them and to the unfinished one.

The cache is [L, N, 1, P, W]. A token's row holds its keys, its values and its index key. The last token of a group
holds the group's index key in the place of its own, which nothing needs again.
"""

import jax
import jax.numpy as jnp
from jax import lax

from ..norms import Heads
from ..numerics import einsum, from_storage
from ..online_softmax import MASKED, OnlineSoftmax, rows_by_kv_head, rows_by_token
from ..paged_attention import write_kv
from ..paged_attention.sequences import Sequences, locate_tokens, segment_starts
from .selection import Index, in_tiles, select

__all__: list[str] = []

_SERVING_TILE, _TRAINING_TILE = 16, 128  # Queries.
_CHUNK_GROUPS = 32


def step(
    heads: Heads, index: Index, cache: jax.Array, layer: jax.Array, sequences: Sequences, scale: float
) -> tuple[jax.Array, jax.Array]:
    """The outputs [T, Q, D], and the cache with these tokens in it. Each query gathers its own keys."""
    (q, k, v), (_, pages, _, page_tokens, width), group = heads.finished(), cache.shape, index.group
    owners, positions, _ = locate_tokens(sequences, len(q))
    kv = jnp.concatenate([k, v], 1).reshape(len(q), -1)
    of_kv, of_index = slice(0, kv.shape[1]), slice(kv.shape[1], kv.shape[1] + index.keys.shape[1])

    def written(cache: jax.Array, index_keys: jax.Array) -> jax.Array:
        return write_kv(cache, layer, [jnp.concatenate([kv, index_keys], 1)], sequences)

    def read(cache: jax.Array, owners: jax.Array, places: jax.Array, columns: slice) -> jax.Array:
        """[queries, places, columns]"""
        page = layer * pages + sequences.page_table.at[owners[:, None], places // page_tokens].get(mode="clip")
        rows, size = page * page_tokens + places % page_tokens, (1, columns.stop - columns.start)
        starts = jnp.stack([rows, jnp.full_like(rows, columns.start)], -1)
        axes = lax.GatherDimensionNumbers(offset_dims=(2,), collapsed_slice_dims=(0,), start_index_map=(0, 1))
        return from_storage(lax.gather(cache.reshape(-1, width), starts, axes, size, mode="clip")).astype(jnp.float32)

    cache = written(cache, index.keys)
    of_group = index.group_keys(read(cache, owners, (positions[:, None] - jnp.arange(group)).clip(0), of_index))
    cache = written(cache, jnp.where((positions % group == group - 1)[:, None], of_group, index.keys))

    def attend(q: jax.Array, index_queries: jax.Array, owners: jax.Array, positions: jax.Array) -> jax.Array:
        chosen = select(index, index_queries, positions, lambda places: read(cache, owners, places, of_index))
        chosen = jnp.pad(chosen, ((0, 0), (0, -chosen.shape[1] % _CHUNK_GROUPS)), constant_values=index.NONE)
        scaled = q.astype(jnp.float32).reshape(len(q), k.shape[1], -1, q.shape[2]) * scale

        def add(chunk: jax.Array, state: OnlineSoftmax) -> OnlineSoftmax:
            groups = lax.dynamic_slice_in_dim(chosen, chunk * _CHUNK_GROUPS, _CHUNK_GROUPS, 1)
            places = (groups[..., None] * group + jnp.arange(group)).reshape(len(q), -1)
            found = read(cache, owners, jnp.minimum(places, positions[:, None]), of_kv)
            keys, values = found.reshape(*places.shape, 2, *k.shape[1:]).transpose(2, 0, 3, 1, 4)
            return jax.vmap(OnlineSoftmax.add)(state, scaled, keys, values, places <= positions[:, None])

        chunks = jnp.minimum((positions.max() + 1) // group, index.budget) // _CHUNK_GROUPS + 1
        state = lax.fori_loop(0, chunks, add, jax.vmap(OnlineSoftmax.start)(scaled))
        return (state.numerator / state.denominator).reshape(q.shape).astype(q.dtype)

    return in_tiles(attend, _SERVING_TILE, q, index.queries, owners, positions), cache


def over_segments(heads: Heads, index: Index, segments: jax.Array, scale: float) -> jax.Array:
    """For tokens in which each run of equal `segments` [T] is a sequence. The selection has no gradient.

    A query scores every token, under a mask, since the gradient of a gather would be a scatter.
    """
    (q, k, v), index, tokens = heads.finished(), lax.stop_gradient(index), jnp.arange(len(segments))
    of_group = index.group_keys(index.keys[(tokens[:, None] - jnp.arange(index.group)).clip(0)])

    @jax.checkpoint
    def attend(q: jax.Array, index_queries: jax.Array, starts: jax.Array, own: jax.Array) -> jax.Array:
        starts, own, rows = starts[:, None], own[:, None], jnp.arange(len(q))[:, None]
        chosen = select(index, index_queries, (own - starts)[:, 0], lambda x: of_group.at[starts + x].get(mode="clip"))
        is_chosen = jnp.zeros((len(q), len(tokens) // index.group + 1), bool).at[rows, chosen].set(True, mode="drop")
        visible = is_chosen[rows, (tokens - starts).clip(0) // index.group] & (starts <= tokens) & (tokens <= own)
        scores = einsum("gqd,ngd->gqn", rows_by_kv_head(q, k.shape[1]), k) * scale
        weights = jax.nn.softmax(jnp.where(visible.repeat(q.shape[1] // k.shape[1], 0), scores, MASKED))
        return rows_by_token(einsum("gqn,ngd->gqd", weights.astype(v.dtype), v), len(q)).astype(q.dtype)

    return in_tiles(attend, _TRAINING_TILE, q, index.queries, segment_starts(segments), tokens)
