"""The delta rule for many tokens at once, as matrix products (Yang et al., arXiv 2412.06464)."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .inputs import Inputs, Sizes, heads

LONGEST_CHUNK = 64
_FORGET = -1e4  # A log-decay whose exponential is zero, and stays so in a sum with others.

_product = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def chunk_length(tokens: int) -> int:
    return min(1 << (tokens - 1).bit_length(), LONGEST_CHUNK)


def advance(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, strength: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The state [H, K, V] after a chunk, and its outputs [N, H, V]. A token of zeros changes nothing."""
    later, log_decay, strength = np.tri(len(q), k=-1, dtype=bool), log_decay.T, strength.T[..., None]
    # What is left at token i of what token j wrote. Differences of one running sum would lose the small decays.
    left = jnp.exp(jnp.where(later, log_decay[..., None], 0).cumsum(1)) * ~later.T
    kept = jnp.exp(log_decay.cumsum(1))[..., None]
    overlap = strength * _product("ihk,jhk->hij", k, k) * left * later
    missing = strength * (v.swapaxes(0, 1) - kept * _product("ihk,hkv->hiv", k, state))
    written = _product("hij,hjv->hiv", _inverse(overlap), missing)
    scores = _product("ihk,jhk->hij", q, k) * left
    out = kept * _product("ihk,hkv->hiv", q, state) + _product("hij,hjv->hiv", scores, written)
    return kept[:, -1:] * state + _product("jhk,hjv->hkv", k, left[:, -1, :, None] * written), out.swapaxes(0, 1)


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """Of the identity plus a strictly lower triangle [H, N, N], from those of ever larger squares on its diagonal."""
    index = np.arange(lower.shape[-1])
    levels = np.frexp(index[:, None] ^ index)[1]  # Of the smallest such square that holds an element.
    inverse = np.eye(len(index), dtype=np.float32) - lower * (levels == 1)
    for level in range(2, levels.max() + 1):
        inverse -= _between(inverse, lower * (levels == level))
    return inverse


@_inverse.defjvp
def _inverse_slope(lower: tuple[jax.Array], slope: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*lower)
    return inverse, -_between(inverse, *slope)


def _between(outer: jax.Array, inner: jax.Array) -> jax.Array:
    return _product("hij,hjk->hik", _product("hij,hjk->hik", outer, inner), outer)


def over_segments(inputs: Inputs, segments: jax.Array, sizes: Sizes) -> jax.Array:
    tokens, length = len(segments), chunk_length(len(segments))

    def earlier(x: jax.Array, by: int, fill: int = 0) -> jax.Array:
        return jnp.pad(x, [(by, 0)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)[:tokens]

    def in_chunks(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, -tokens % length), (0, 0))).reshape(-1, length, x.shape[1])

    def continues(by: int) -> jax.Array:
        return (earlier(segments, by, -1) == segments)[:, None]

    @jax.checkpoint
    def run(state: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        return advance(state, *heads(chunk[0], sizes), *chunk[1:])

    past = (jnp.where(continues(by), earlier(inputs.channels, by), 0) for by in reversed(range(sizes.taps)))
    convolved = sum(map(jnp.multiply, past, inputs.weights))
    parts = convolved, jnp.where(continues(1), inputs.log_decay, _FORGET), inputs.strength
    _, out = lax.scan(run, jnp.zeros(sizes.state_shape), jax.tree.map(in_chunks, parts))
    return out.reshape(-1, *out.shape[2:])[:tokens].astype(inputs.channels.dtype)
