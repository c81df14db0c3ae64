"""Batched dots are already the fast form on a CPU."""

import jax
import jax.numpy as jnp
from jax import lax

from ..numerics import einsum
from . import reference
from .reference import expand as expand
from .reference import shrink as shrink


def outer(low: jax.Array, rows: jax.Array, block_experts: jax.Array, experts: int) -> jax.Array:
    """Blocks take turns where all their products together would be larger than the rows."""
    if low.shape[2] <= rows.shape[1]:
        return reference.outer(low, rows, block_experts, experts)

    def add(sums: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        expert, product = jnp.minimum(block[2], experts - 1), einsum("mr,mx->rx", *block[:2])
        total = sums[expert] + jnp.where(block[2] < experts, product, 0)
        return lax.dynamic_update_index_in_dim(sums, total, expert, 0), None

    return lax.scan(add, jnp.zeros((experts, low.shape[2], rows.shape[2])), (low, rows, block_experts))[0]
