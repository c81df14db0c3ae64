"""The delta rule for many tokens at once, as matrix products (Yang et al., arXiv 2412.06464).

One head's chunk uses only what a TPU kernel can: matrices, and masks made from counters.
"""

import jax
import jax.numpy as jnp
from jax import lax

LONGEST_CHUNK = 64


def chunk_length(tokens: int) -> int:
    return min(1 << (tokens - 1).bit_length(), LONGEST_CHUNK)


def advance(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, strength: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The state [H, K, V] after a chunk, and its outputs [N, H, V]. A token of zeros changes nothing."""
    return jax.vmap(advance_head, (0, 1, 1, 1, 2, 2), (0, 1))(state, q, k, v, log_decay[None], strength[None])


def advance_head(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, strength: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The same for one head, whose two gates are rows [1, N]."""
    row, column = _counters(len(q))
    own, earlier, later = (mask.astype(jnp.float32) for mask in (row == column, row > column, row < column))
    so_far, strength = (own + earlier) * log_decay, _across(own * strength)
    # What is left at token i of what token j wrote. Differences of one running sum would lose the small decays.
    left, kept = jnp.exp(_product(so_far, earlier)) * (own + earlier), jnp.exp(_across(so_far))
    overlap = strength * _product(k, k, 1, 1) * left * earlier
    written = _product(_inverse(overlap), strength * (v - kept * _product(k, state)))
    out = kept * _product(q, state) + _product(_product(q, k, 1, 1) * left, written)
    lasting, whole = (jnp.exp(_across(x * log_decay)) for x in (later, jnp.ones((len(state), len(q)))))
    return whole * state + _product(k, lasting * written, 0, 0), out


def _counters(size: int) -> tuple[jax.Array, jax.Array]:
    return lax.broadcasted_iota(jnp.int32, (size, size), 0), lax.broadcasted_iota(jnp.int32, (size, size), 1)


def _across(x: jax.Array) -> jax.Array:
    return x.sum(1, keepdims=True)


def _product(a: jax.Array, b: jax.Array, a_axis: int = 1, b_axis: int = 0) -> jax.Array:
    return lax.dot_general(a, b, (((a_axis,), (b_axis,)), ((), ())), lax.Precision.HIGHEST)


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """Of the identity plus a strictly lower triangle, from those of ever larger squares on its diagonal."""
    row, column = _counters(len(lower))
    inverse = (row == column).astype(jnp.float32) - jnp.where(row ^ column == 1, lower, 0)
    for level in range(1, (len(lower) - 1).bit_length()):
        inverse -= _between(inverse, jnp.where((row ^ column) >> level == 1, lower, 0))
    return inverse


@_inverse.defjvp
def _inverse_slope(lower: tuple[jax.Array], slope: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*lower)
    return inverse, -_between(inverse, *slope)


def _between(outer: jax.Array, inner: jax.Array) -> jax.Array:
    return _product(_product(outer, inner), outer)
