"""Paged attention as XLA loops: over tiles of queries, then over the chunks of keys that a tile can see."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..numerics import einsum, from_storage
from .sequences import Sequences, query_tiles

PAGE_SIZE = 16

_PREFILL_TILE = 64
_CHUNK_TOKENS = 128
_MASKED = -1e30  # Finite, so that a row which sees nothing in a chunk gives no NaN.

type _Softmax = tuple[jax.Array, jax.Array, jax.Array]  # Running maximum, denominator and numerator.


def unsupported(heads: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> str | None:
    return None


def paged_attention(
    q: jax.Array, cache: jax.Array, layer: jax.Array, sequences: Sequences, *, scale: float, window: int | None
) -> jax.Array:
    tokens = len(q)
    tile = min(tokens, _PREFILL_TILE)
    queries = jnp.pad(q.astype(jnp.float32) * scale, ((0, tile - 1), (0, 0), (0, 0)))
    decoding = jnp.diff(sequences.query_starts) == 1
    out = _attend_tiles(queries, cache, layer, sequences, jnp.zeros_like(queries), 1, decoding, window)
    if tile > 1:
        out = _attend_tiles(queries, cache, layer, sequences, out, tile, ~decoding, window)
    return out[:tokens].astype(q.dtype)


def _attend_tiles(
    queries: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    sequences: Sequences,
    out: jax.Array,
    tile: int,
    chosen: jax.Array,
    window: int | None,
) -> jax.Array:
    """Fills the rows of `out` that belong to the `chosen` sequences."""
    _, heads, head_size = queries.shape
    page_tokens, kv_heads = cache.shape[3], cache.shape[4] // head_size
    chunk_pages = max(1, _CHUNK_TOKENS // page_tokens)
    chunk_tokens = chunk_pages * page_tokens
    group = heads // kv_heads
    tiles = query_tiles(sequences, len(queries) - tile + 1, tile, chosen)

    def attend_tile(index: jax.Array, out: jax.Array) -> jax.Array:
        start, first, length = tiles.first_tokens[index], tiles.first_positions[index], tiles.lengths[index]
        q = lax.dynamic_slice_in_dim(queries, start, tile).reshape(tile, kv_heads, group, head_size)
        q = q.transpose(1, 0, 2, 3).reshape(kv_heads, tile * group, head_size)
        positions = first + jnp.arange(tile * group) // group

        def attend_chunk(chunk: jax.Array, state: _Softmax) -> _Softmax:
            peak, denominator, numerator = state
            entries = chunk * chunk_pages + jnp.arange(chunk_pages)
            pages = sequences.page_table.at[tiles.sequences[index], entries].get(mode="clip")
            kv = from_storage(cache.at[layer, pages].get(mode="promise_in_bounds")).astype(jnp.float32)
            k, v = (kv[:, part].reshape(chunk_tokens, kv_heads, head_size).swapaxes(0, 1) for part in range(2))
            distance = positions[:, None] - (chunk * chunk_tokens + jnp.arange(chunk_tokens))
            visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
            scores = jnp.where(visible, einsum("gqd,gnd->gqn", q, k), _MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            denominator = denominator * decay + weights.sum(-1, keepdims=True)
            return new_peak, denominator, numerator * decay + einsum("gqn,gnd->gqd", weights, v)

        first_chunk = 0 if window is None else jnp.maximum(first - window + 1, 0) // chunk_tokens
        column, zeros = jnp.zeros((kv_heads, tile * group, 1)), jnp.zeros_like(q)
        _, denominator, numerator = lax.fori_loop(
            first_chunk, (first + length - 1) // chunk_tokens + 1, attend_chunk, (column + _MASKED, column, zeros)
        )
        result = (numerator / denominator).reshape(kv_heads, tile, group, head_size).swapaxes(0, 1)
        mine = (jnp.arange(tile) < length)[:, None, None]
        result = jnp.where(mine, result.reshape(tile, heads, head_size), lax.dynamic_slice_in_dim(out, start, tile))
        return lax.dynamic_update_slice_in_dim(out, result, start, 0)

    return lax.fori_loop(0, tiles.size, attend_tile, out)
