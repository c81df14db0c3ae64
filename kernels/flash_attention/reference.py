"""Training attention at its plainest. It holds every score, so it suits small shapes only."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..numerics import einsum


def unsupported(heads: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> str | None:
    return None


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, first_keys: jax.Array, *, scale: float
) -> tuple[jax.Array, jax.Array]:
    k, v = (jnp.repeat(part, q.shape[1] // part.shape[1], axis=1) for part in (k, v))
    index = jnp.arange(len(q))
    visible = (first_keys[:, None] <= index) & (index <= index[:, None])
    scores = jnp.where(visible, einsum("thd,nhd->htn", q, k) * scale, -jnp.inf)
    out = einsum("htn,nhd->thd", jax.nn.softmax(scores).astype(v.dtype), v)
    return out.astype(q.dtype), jax.nn.logsumexp(scores, axis=-1)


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
    return jax.vjp(lambda q, k, v: forward(q, k, v, first_keys, scale=scale)[0], q, k, v)[1](d_out)
