"""Stochastic rounding. To the nearest bfloat16, an update of less than half its spacing would always be lost."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def rounded_bits(values: jax.Array, seed: jax.Array) -> jax.Array:
    """The uint16 bits of one of the two bfloat16 around each float32, whose mean over seeds is that value.

    The choice depends only on the uint32 `seed` and the value's index, so it is the same on every mesh.
    """
    index = sum(
        lax.broadcasted_iota(jnp.uint32, values.shape, axis) * np.uint32(math.prod(values.shape[axis + 1 :]))
        for axis in range(values.ndim)
    )
    noise = _scrambled(index * np.uint32(0x9E3779B9) + _scrambled(seed)) >> 16
    return ((lax.bitcast_convert_type(values, jnp.uint32) + noise) >> 16).astype(jnp.uint16)


def _scrambled(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser. JAX's own generator would cost a CPU more than the optimiser's whole update."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
