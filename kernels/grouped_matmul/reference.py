"""The low-rank products as batched XLA dots. Factors are small enough to gather for every block."""

import jax
import jax.numpy as jnp

from ..numerics import einsum


def shrink(rows: jax.Array, factor: jax.Array, block_experts: jax.Array) -> jax.Array:
    return einsum("bmx,brx->bmr", rows, factor.at[block_experts].get(mode="clip")).astype(rows.dtype)


def expand(low: jax.Array, factor: jax.Array, block_experts: jax.Array) -> jax.Array:
    return einsum("bmr,brx->bmx", low, factor.at[block_experts].get(mode="clip")).astype(low.dtype)


def outer(low: jax.Array, rows: jax.Array, block_experts: jax.Array, experts: int) -> jax.Array:
    products = jnp.where((block_experts < experts)[:, None, None], einsum("bmr,bmx->brx", low, rows), 0)
    # A dot sums in a fixed order, which a scatter on a GPU does not.
    return einsum("be,brx->erx", jax.nn.one_hot(block_experts, experts, dtype=jnp.float32), products)
