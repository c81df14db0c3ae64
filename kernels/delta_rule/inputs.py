"""The delta rule's arguments, the heads that it makes of them, and what one token does with those."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

EPSILON = 1e-6  # Added to the squared length of a query or a key.


class Sizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # The tokens that the convolution reads.

    @property
    def sections(self) -> tuple[int, int, int]:
        """The channels of the queries, the keys and the values, which lie in that order."""
        keys = self.key_heads * self.key_size
        return keys, keys, self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return sum(self.sections)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_size, self.value_size

    @property
    def block_shape(self) -> tuple[int, int, int]:
        """The states, then the last tokens' channels. A TPU would permute a cache whose rows are no multiple of 8."""
        values = math.prod(self.state_shape) + (self.taps - 1) * self.channels
        return 1, -(-values // (8 * self.value_size)) * 8, self.value_size


class Inputs(NamedTuple):
    channels: jax.Array  # [T, C] in the model's type. The others are float32.
    weights: jax.Array  # [taps, C] of the convolution, for the oldest token first.
    log_decay: jax.Array  # [T, value heads]
    strength: jax.Array  # [T, value heads]


def heads(convolved: jax.Array, sizes: Sizes) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The queries, keys and values [..., value heads, size] from [..., C]."""
    q, k, v = shared_heads(convolved, sizes)
    group = sizes.value_heads // sizes.key_heads
    return q.repeat(group, -2), k.repeat(group, -2), v


def shared_heads(convolved: jax.Array, sizes: Sizes) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The same with each key head once."""
    keys, _, _ = sizes.sections
    q, k, v = jnp.split(jax.nn.silu(convolved), [keys, 2 * keys], -1)

    def of_unit_length(x: jax.Array) -> jax.Array:
        x = x.reshape(*x.shape[:-1], sizes.key_heads, sizes.key_size)
        return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + EPSILON)

    values = v.reshape(*v.shape[:-1], sizes.value_heads, sizes.value_size)
    return of_unit_length(q) * sizes.key_size**-0.5, of_unit_length(k), values


def take_token(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, strength: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The states of all heads after one token, and its output."""
    state *= jnp.exp(log_decay)[:, None, None]
    state += k[..., None] * (strength[:, None] * (v - (k[..., None] * state).sum(1)))[:, None]
    return state, (q[..., None] * state).sum(1)
