"""Paged attention at its plainest. It gathers a whole sequence for every token, so it suits small shapes only."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..numerics import einsum, from_storage
from .sequences import Sequences, locate_tokens

PAGE_SIZE = 16


def unsupported(heads: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> str | None:
    return None


def paged_attention(
    q: jax.Array, cache: jax.Array, layer: jax.Array, sequences: Sequences, *, scale: float, window: int | None
) -> jax.Array:
    tokens, heads, head_size = q.shape
    kv_heads = cache.shape[4] // head_size

    def attend(token: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        query, owner, position = token
        pages = from_storage(cache[layer, sequences.page_table[owner]]).astype(q.dtype)
        k, v = (pages[:, part].reshape(-1, kv_heads, head_size) for part in range(2))
        distance = position - jnp.arange(len(k))
        visible = (distance >= 0) & (distance < (window or len(k)))
        scores = einsum("gqd,ngd->gqn", query.reshape(kv_heads, -1, head_size), k) * scale
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        return einsum("gqn,ngd->gqd", weights.astype(v.dtype), v).reshape(heads, head_size)

    owner, positions, real = locate_tokens(sequences, tokens)
    return jnp.where(real[:, None, None], jax.lax.map(attend, (q, owner, positions)), 0).astype(q.dtype)
