"""Arithmetic that every back end shares."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

type Activation = Literal["silu", "gelu_tanh"]

FP8 = jnp.dtype(jnp.float8_e4m3fn)

_HELD_AS_BITS = {jnp.dtype(jnp.uint16): jnp.bfloat16, jnp.dtype(jnp.uint8): FP8}


def is_gelu(activation: Activation) -> bool:
    """Every kernel asks here, so that an activation which it lacks is never taken for another."""
    if activation not in ("silu", "gelu_tanh"):
        raise ValueError(f"no kernel has the activation {activation!r}")
    return activation == "gelu_tanh"


def activate(x: jax.Array, activation: Activation) -> jax.Array:
    return jax.nn.gelu(x, approximate=True) if is_gelu(activation) else jax.nn.silu(x)


def activate_with_slope(x: jax.Array, activation: Activation) -> tuple[jax.Array, jax.Array]:
    """Both activations as `x * sigmoid(z(x))`, which avoids a GPU's coarse tanh, and their derivative.

    The derivative is written out because Mosaic GPU cannot lower the sums that autodiff emits.
    """
    if not is_gelu(activation):
        z, z_slope = x, 1
    else:
        linear = 2 * math.sqrt(2 / math.pi)
        square = x * x * (linear * 0.044715)
        z, z_slope = x * (linear + square), linear + 3 * square
    sigmoid = jax.nn.sigmoid(z)
    return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * z_slope


def precision(dtype: DTypeLike) -> lax.Precision:
    """Accelerators round float32 operands of a matmul unless told not to."""
    return lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else lax.Precision.DEFAULT


def einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A product of two arrays of one type, accumulated and returned in float32."""
    return jnp.einsum(spec, a, b, precision=precision(a.dtype), preferred_element_type=jnp.float32)


def from_storage(stored: jax.Array) -> jax.Array:
    """The values in a piece of a buffer of `Backend.storage_dtype`. Slice first: this is free only on the piece."""
    return lax.bitcast_convert_type(stored, _HELD_AS_BITS[stored.dtype]) if stored.dtype in _HELD_AS_BITS else stored


def to_storage(values: jax.Array, storage_dtype: DTypeLike) -> jax.Array:
    return lax.bitcast_convert_type(values, storage_dtype)


def to_fp8(values: jax.Array) -> jax.Array:
    """The nearest finite values. A plain conversion makes a NaN of anything too large."""
    largest = float(jnp.finfo(FP8).max)
    return jnp.clip(values, -largest, largest).astype(FP8)


def compact(keep: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The indices where `keep` holds, in order and followed by the others, and how many there are."""
    return jnp.argsort(~keep, stable=True).astype(jnp.int32), keep.sum(dtype=jnp.int32)
