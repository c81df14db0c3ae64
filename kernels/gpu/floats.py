"""Floats of 16 bits or fewer, on GPUs that may have no instruction for them."""

import jax
import jax.numpy as jnp
from jax import lax

from ..formats.coded.decode import SMALL_FLOATS
from ..formats.coded.encoding import Kind


def small_floats(fields: jax.Array, kind: Kind) -> jax.Array:
    """As `field_values`, in fewer instructions: every GPU widens float16, subnormals included, in one."""
    exponent_bits, mantissa_bits = SMALL_FLOATS[kind]
    width = exponent_bits + mantissa_bits
    if kind != "f16":
        fields = (fields & 2**width - 1) << 10 - mantissa_bits | (fields & 2**width) << 15 - width
    values = lax.bitcast_convert_type(fields.astype(jnp.uint16), jnp.float16).astype(jnp.float32)
    return values if kind == "f16" else values * 2.0 ** (16 - 2 ** (exponent_bits - 1))
