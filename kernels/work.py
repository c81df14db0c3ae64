"""The list of blocks that one call of an expert kernel computes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .numerics import compact


class Work(NamedTuple):
    """Item i < `size` computes block `blocks[i]` with the weights in slot `slots[i]`.

    Items are in order of block, so those of one expert are adjacent. Later items repeat valid indices.
    """

    blocks: jax.Array  # [B]
    slots: jax.Array  # [B]
    size: jax.Array  # []


def list_work(block_experts: jax.Array, table: jax.Array) -> Work:
    """The blocks whose expert has a slot in `table` [E]."""
    slots = table.at[block_experts].get(mode="fill", fill_value=-1)
    blocks, size = compact(slots >= 0)
    return Work(blocks, jnp.maximum(slots[blocks], 0), size)
