"""Training attention at its plainest. It holds every score, so it suits small shapes only."""

import jax
import jax.numpy as jnp

from ..numerics import einsum


def _scores(q: jax.Array, k: jax.Array, first_keys: jax.Array, scale: float) -> jax.Array:
    index = jnp.arange(len(q))
    visible = (first_keys[:, None] <= index) & (index <= index[:, None])
    return jnp.where(visible, einsum("thd,nhd->htn", q, jnp.repeat(k, q.shape[1] // k.shape[1], 1)) * scale, -jnp.inf)


def _weighted(weights: jax.Array, v: jax.Array) -> jax.Array:
    return einsum("htn,nhd->thd", weights.astype(v.dtype), jnp.repeat(v, len(weights) // v.shape[1], 1)).astype(v.dtype)


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, first_keys: jax.Array, *, scale: float
) -> tuple[jax.Array, jax.Array]:
    scores = _scores(q, k, first_keys, scale)
    return _weighted(jax.nn.softmax(scores), v), jax.nn.logsumexp(scores, axis=-1)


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
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        weights = jnp.exp(_scores(q, k, first_keys, scale) - log_sums[..., None])
        total = weights.sum(-1, keepdims=True)  # With a sink's share, which is constant, it is one.
        return _weighted(weights / (total + jax.lax.stop_gradient(1 - total)), v)

    return jax.vjp(attend, q, k, v)[1](d_out)
