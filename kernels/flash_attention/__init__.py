"""Causal attention for training, over packed examples, with no score matrix in memory.

Segments and the sliding window reach the kernels as one array: query i sees keys `first_keys[i]` to i. It never
decreases, so the keys of a tile of queries, and the queries of a tile of keys, are each one range.

Kernels have `unsupported`. Each implementation has `forward` and `backward`, for a multiple of `TOKEN_MULTIPLE` tokens:

    forward(q, k, v, first_keys, *, scale) -> (out, float32 log-sum-exp of the scaled scores [Q, T])
    backward(q, k, v, first_keys, out, log_sums, d_out, *, scale) -> (d_q, d_k, d_v), summed in a fixed order
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..backend import Backend
from ..paged_attention.sequences import segment_starts

__all__: list[str] = []

TOKEN_MULTIPLE = 128

type _Saved = tuple[jax.Array, ...]


def unsupported(heads: int, kv_heads: int, head_size: int, dtype: DTypeLike, backend: Backend) -> str | None:
    """Why the back end cannot train attention of this shape, or None if it can."""
    return backend.unsupported(__name__, heads, kv_heads, head_size, dtype)


def flash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array,
    *,
    scale: float,
    window: int | None,
    backend: Backend,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Attends from each query to the tokens of its segment up to itself. It is differentiable.

    Args:
      q: [T, Q, D]. Query head i reads key/value head `i // (Q // G)`.
      k: [T, G, D].
      v: [T, G, D].
      segment_ids: [T]. A segment is a run of equal ids.
      scale: Multiplies the scores.
      window: If set, a query sees only this many tokens, itself included.
      sinks: As in `paged_attention`.

    Returns:
      [T, Q, D].
    """
    tokens, padding = len(q), -len(q) % TOKEN_MULTIPLE
    index = jnp.arange(tokens + padding, dtype=jnp.int32)
    first_keys = jnp.concatenate([segment_starts(segment_ids), index[tokens:]])  # Padding sees only itself.
    if window is not None:
        first_keys = jnp.maximum(first_keys, index - window + 1)
    q, k, v = (jnp.pad(part, ((0, padding), (0, 0), (0, 0))) for part in (q, k, v))
    with jax.named_scope("flash_attention"):
        return _attend(scale, backend, sinks, q, k, v, first_keys)[:tokens]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(scale: float, backend: Backend, sinks: jax.Array | None, *inputs: jax.Array) -> jax.Array:
    return _forward(scale, backend, sinks, *inputs)[0]


def _forward(scale: float, backend: Backend, sinks: jax.Array | None, *inputs: jax.Array) -> tuple[jax.Array, Any]:
    """A sink only adds to a row's sum. The backward kernels take their weights from that, so they follow."""
    out, log_sums = backend.module(__name__).forward(*inputs, scale=scale, **backend.options(__name__))
    if sinks is not None:
        out = (out * jax.nn.sigmoid(log_sums.T - sinks)[..., None]).astype(out.dtype)
        log_sums = jnp.logaddexp(log_sums, sinks[:, None])
    return out, (sinks, (*inputs, out, log_sums))


def _backward(
    scale: float, backend: Backend, kept: tuple[jax.Array | None, _Saved], d_out: jax.Array
) -> tuple[jax.Array | None, ...]:
    (sinks, saved), d_sinks = kept, None
    if sinks is not None:
        out, log_sums = saved[-2:]
        d_sinks = -(jnp.exp(sinks - log_sums.T) * (d_out.astype(jnp.float32) * out).sum(-1)).sum(0)
    return d_sinks, *backend.module(__name__).backward(*saved, d_out, scale=scale, **backend.options(__name__)), None


_attend.defvjp(_forward, _backward)
