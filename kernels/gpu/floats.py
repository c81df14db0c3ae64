"""Floats of 16 bits or fewer, on GPUs that may have no instruction for them."""

import jax
import jax.numpy as jnp
from jax import lax

from ..formats.coded.decode import SMALL_FLOATS
from ..formats.coded.encoding import Kind
from . import scalars
from .inline import Ref


def small_floats(fields: jax.Array, kind: Kind) -> jax.Array:
    """As `field_values`, in fewer instructions: every GPU widens float16, subnormals included, in one."""
    exponent_bits, mantissa_bits = SMALL_FLOATS[kind]
    width = exponent_bits + mantissa_bits
    if kind != "f16":
        fields = (fields & 2**width - 1) << 10 - mantissa_bits | (fields & 2**width) << 15 - width
    return from_half(fields) if kind == "f16" else from_half(fields) * half_gain(kind)


def from_half(fields: jax.Array) -> jax.Array:
    """The float16 in the low 16 bits, as float32."""
    return lax.bitcast_convert_type(fields.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def half_gain(kind: Kind) -> float:
    """A small float's value, over that of a float16 with the same exponent and mantissa."""
    return 2.0 ** (16 - 2 ** (SMALL_FLOATS[kind][0] - 1))


def e4m3_bits(value: jax.Array) -> jax.Array:
    """`to_fp8` of a scalar, as a uint8."""
    bits = scalars.bits_as(value.astype(jnp.float32), jnp.int32)
    size = scalars.bits_as(bits & 0x7FFFFFFF, jnp.float32)
    clipped = jnp.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
    normal = ((clipped + 0x7FFFF + (clipped >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = scalars.bits_as(size + 2.0**14, jnp.int32) & 15  # The sum's last bit is worth 2^-9.
    code = jnp.where(size == size, jnp.where(size < 2.0**-6, subnormal, normal), 0x7F)
    return (code | bits >> 24 & 0x80).astype(jnp.uint8)


def load_e4m3(row: Ref, first: jax.Array) -> list[jax.Array]:
    """As `scalars.load_wide`, of fp8 held as bytes. Each sign stays at the top, and the rest moves down."""
    at_top = [word << 24 - 8 * byte for word in scalars.load_words(row, first) for byte in range(4)]
    return [scalars.bits_as(bits >> 4 & ~0x780FFFFF, jnp.float32) * 2.0**120 for bits in at_top]
