"""Paged attention at its plainest. It gathers a whole sequence for every token, so it suits small shapes only."""

import jax
import jax.numpy as jnp

from ..numerics import einsum, from_storage
from .sequences import Scoring, Sequences, locate_tokens

PAGE_SIZE = 16


def paged_attention(
    q: jax.Array, cache: jax.Array, layer: jax.Array, sequences: Sequences, scoring: Scoring
) -> jax.Array:
    tokens, heads, head_size = q.shape
    kv_heads, (scale, window, sinks, latent) = cache.shape[4] // head_size, scoring

    def attend(token: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        query, owner, position = token
        pages = from_storage(cache[layer, sequences.page_table[owner]]).astype(q.dtype)
        k, v = (pages[:, part].reshape(-1, kv_heads, head_size) for part in (0, -1))
        distance = position - jnp.arange(len(k))
        visible = (distance >= 0) & (distance < (window or len(k)))
        scores = einsum("gqd,ngd->gqn", query.reshape(kv_heads, -1, head_size), k) * scale
        scores = [jnp.where(visible, scores, -jnp.inf), *([] if sinks is None else [sinks.reshape(kv_heads, -1, 1)])]
        weights = jax.nn.softmax(jnp.concatenate(scores, -1))[..., : len(k)]
        return einsum("gqn,ngd->gqd", weights.astype(v.dtype), v[..., :latent]).reshape(heads, -1)

    owner, positions, real = locate_tokens(sequences, tokens)
    return jnp.where(real[:, None, None], jax.lax.map(attend, (q, owner, positions)), 0).astype(q.dtype)
