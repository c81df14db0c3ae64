"""Paged attention as XLA loops: over tiles of queries, then over the chunks of keys that a tile can see."""

import jax
import jax.numpy as jnp
from jax import lax

from ..numerics import from_storage
from ..online_softmax import OnlineSoftmax, rows_by_kv_head, rows_by_token, sinks_by_row
from .sequences import Scoring, Sequences, query_tiles

PAGE_SIZE = 16

_PREFILL_TILE = 64
_CHUNK_TOKENS = 128


def paged_attention(
    q: jax.Array, cache: jax.Array, layer: jax.Array, sequences: Sequences, scoring: Scoring
) -> jax.Array:
    tokens = len(q)
    tile = min(tokens, _PREFILL_TILE)
    queries = jnp.pad(q.astype(jnp.float32) * scoring.scale, ((0, tile - 1), (0, 0), (0, 0)))
    decoding = jnp.diff(sequences.query_starts) == 1
    out = _attend_tiles(
        queries, cache, layer, sequences, jnp.zeros_like(queries[..., : scoring.latent]), 1, decoding, scoring
    )
    if tile > 1:
        out = _attend_tiles(queries, cache, layer, sequences, out, tile, ~decoding, scoring)
    return out[:tokens].astype(q.dtype)


def _attend_tiles(
    queries: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    sequences: Sequences,
    out: jax.Array,
    tile: int,
    chosen: jax.Array,
    scoring: Scoring,
) -> jax.Array:
    """Fills the rows of `out` that belong to the `chosen` sequences."""
    (_, heads, head_size), (_, window, sinks, latent) = queries.shape, scoring
    page_tokens, kv_heads = cache.shape[3], cache.shape[4] // head_size
    chunk_pages = max(1, _CHUNK_TOKENS // page_tokens)
    chunk_tokens = chunk_pages * page_tokens
    group = heads // kv_heads
    tiles = query_tiles(sequences, len(queries) - tile + 1, tile, chosen)

    def attend_tile(index: jax.Array, out: jax.Array) -> jax.Array:
        start, first, length = tiles.first_tokens[index], tiles.first_positions[index], tiles.lengths[index]
        q = rows_by_kv_head(lax.dynamic_slice_in_dim(queries, start, tile), kv_heads)
        positions = first + jnp.arange(tile * group) // group

        def attend_chunk(chunk: jax.Array, state: OnlineSoftmax) -> OnlineSoftmax:
            entries = chunk * chunk_pages + jnp.arange(chunk_pages)
            pages = sequences.page_table.at[tiles.sequences[index], entries].get(mode="clip")
            kv = from_storage(cache.at[layer, pages].get(mode="promise_in_bounds")).astype(jnp.float32)
            k, v = (kv[:, part].reshape(chunk_tokens, kv_heads, head_size).swapaxes(0, 1) for part in (0, -1))
            distance = positions[:, None] - (chunk * chunk_tokens + jnp.arange(chunk_tokens))
            return state.add(q, k, v[..., :latent], (distance >= 0) & (distance < window if window else True))

        first_chunk = 0 if window is None else jnp.maximum(first - window + 1, 0) // chunk_tokens
        end_chunk = (first + length - 1) // chunk_tokens + 1
        state = OnlineSoftmax.start(q[..., :latent])
        if sinks is not None:
            state = state._replace(
                peak=sinks_by_row(sinks, kv_heads, tile)[..., None], denominator=state.denominator + 1
            )
        state = lax.fori_loop(first_chunk, end_chunk, attend_chunk, state)
        result = rows_by_token(state.numerator / state.denominator, tile)
        result = jnp.where(
            (jnp.arange(tile) < length)[:, None, None], result, lax.dynamic_slice_in_dim(out, start, tile)
        )
        return lax.dynamic_update_slice_in_dim(out, result, start, 0)

    return lax.fori_loop(0, tiles.size, attend_tile, out)
