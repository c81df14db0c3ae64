"""LoRA's low-rank products on a CPU. They skip unused blocks, gather no factor, and make no wide float32 array."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .. import native


def unsupported(rank: int, wide: int, dtype: DTypeLike) -> str | None:
    return native.unsupported(dtype, wide)


def _even(array: jax.Array, axis: int) -> jax.Array:
    """The kernels contract two values at a time."""
    return jnp.pad(array, [(0, size % 2 if index == axis else 0) for index, size in enumerate(array.shape)])


def shrink(rows: jax.Array, factor: jax.Array, block_experts: jax.Array) -> jax.Array:
    low = jax.ShapeDtypeStruct((*rows.shape[:2], factor.shape[1]), jnp.float32)
    return native.call("lora_shrink", (rows, factor, block_experts), (), [low])[0].astype(rows.dtype)


def expand(low: jax.Array, factor: jax.Array, block_experts: jax.Array) -> jax.Array:
    rows = jax.ShapeDtypeStruct((*low.shape[:2], factor.shape[2]), low.dtype)
    return native.call("lora_expand", (_even(low, 2), _even(factor, 1), block_experts), (), [rows])[0]


def outer(low: jax.Array, rows: jax.Array, block_experts: jax.Array, experts: int) -> jax.Array:
    gradient = jax.ShapeDtypeStruct((experts, low.shape[2], rows.shape[2]), jnp.float32)
    return native.call("lora_outer", (_even(low, 1).swapaxes(1, 2), _even(rows, 1), block_experts), (), [gradient])[0]
