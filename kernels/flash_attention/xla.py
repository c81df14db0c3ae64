"""Training attention as XLA loops, in float32: over tiles of queries, then over the tiles of keys that they see."""

import jax
import jax.numpy as jnp
from jax import lax

from ..numerics import einsum
from ..online_softmax import MASKED, OnlineSoftmax, rows_by_kv_head, rows_by_token
from . import TOKEN_MULTIPLE as _TILE

type _Gradients = tuple[jax.Array, jax.Array, jax.Array]


def _to_tiles(x: jax.Array, kv_heads: int) -> jax.Array:
    """[T, heads, D] to float32 [tiles, G, rows, D]."""
    tiles = x.astype(jnp.float32).reshape(-1, _TILE, *x.shape[1:])
    return jax.vmap(lambda tile: rows_by_kv_head(tile, kv_heads))(tiles)


def _from_tiles(tiles: jax.Array) -> jax.Array:
    return lax.collapse(jax.vmap(lambda tile: rows_by_token(tile, _TILE))(tiles), 0, 2)


def _visible(first_keys: jax.Array, query_tile: jax.Array, key_tile: jax.Array, rows: int) -> jax.Array:
    queries = query_tile * _TILE + jnp.arange(rows) // (rows // _TILE)
    keys = key_tile * _TILE + jnp.arange(_TILE)
    return (first_keys[queries, None] <= keys) & (keys <= queries[:, None])


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, first_keys: jax.Array, *, scale: float
) -> tuple[jax.Array, jax.Array]:
    queries, keys, values = (_to_tiles(part, k.shape[1]) for part in (q, k, v))

    def attend(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        scaled = queries[tile] * scale

        def add(other: jax.Array, state: OnlineSoftmax) -> OnlineSoftmax:
            return state.add(scaled, keys[other], values[other], _visible(first_keys, tile, other, scaled.shape[1]))

        state = lax.fori_loop(first_keys[tile * _TILE] // _TILE, tile + 1, add, OnlineSoftmax.start(scaled))
        return state.numerator / state.denominator, state.peak + jnp.log(state.denominator)

    out, log_sums = lax.map(attend, jnp.arange(len(queries)))
    return _from_tiles(out).astype(q.dtype), _from_tiles(log_sums)[..., 0].T


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    first_keys: jax.Array,
    out: jax.Array,
    log_sums: jax.Array,
    d_out: jax.Array,
    *,
    scale: float,
) -> _Gradients:
    means = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)  # Of each row's score cotangents, under softmax.
    keys, values = _to_tiles(k, k.shape[1]), _to_tiles(v, k.shape[1])
    by_query = [_to_tiles(part, k.shape[1]) for part in (q, d_out, log_sums.T[..., None], means)]

    def pull_back(d_kv: list[jax.Array], tile: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        query, d_result, log_sum, mean = (part[tile] for part in by_query)

        def add(other: jax.Array, gradients: _Gradients) -> _Gradients:
            d_query, d_keys, d_values = gradients
            scores = einsum("gqd,gnd->gqn", query * scale, keys[other])
            weights = jnp.exp(jnp.where(_visible(first_keys, tile, other, query.shape[1]), scores, MASKED) - log_sum)
            d_scores = weights * (einsum("gqd,gnd->gqn", d_result, values[other]) - mean) * scale
            return (
                d_query + einsum("gqn,gnd->gqd", d_scores, keys[other]),
                d_keys.at[other].add(einsum("gqn,gqd->gnd", d_scores, query)),
                d_values.at[other].add(einsum("gqn,gqd->gnd", weights, d_result)),
            )

        first_tile = first_keys[tile * _TILE] // _TILE
        d_query, *d_kv = lax.fori_loop(first_tile, tile + 1, add, (jnp.zeros_like(query), *d_kv))
        return d_kv, d_query

    (d_k, d_v), d_q = lax.scan(pull_back, [jnp.zeros_like(keys)] * 2, jnp.arange(len(keys)))
    return _from_tiles(d_q).astype(q.dtype), _from_tiles(d_k).astype(k.dtype), _from_tiles(d_v).astype(v.dtype)
