"""Training attention on a CPU. As on the accelerators, softmax weights are rounded to bfloat16 for their products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .. import native


def unsupported(heads: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> str | None:
    return native.unsupported(dtype, head_size)


def forward(q: jax.Array, k: jax.Array, v: jax.Array, first_keys: jax.Array, *, scale: float) -> list[jax.Array]:
    results = jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((q.shape[1], len(q)), jnp.float32)
    return native.call("flash_forward", (q, k, v, first_keys), (), results, scale=np.float32(scale))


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
) -> list[jax.Array]:
    means = (out.astype(jnp.float32) * d_out).sum(-1).T
    results = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in (q, k, v)]
    operands = q, k, v, first_keys, d_out, log_sums, means
    return native.call("flash_backward", operands, (), results, scale=np.float32(scale))
