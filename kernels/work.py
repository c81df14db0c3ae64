"""The list of blocks that one call of an expert kernel computes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .numerics import compact


class Part(NamedTuple):
    """Items `bounds[index]` up to `bounds[index + 1]` of a list. A GPU's kernels take one in the place of its size."""

    bounds: jax.Array
    index: jax.Array


class Work(NamedTuple):
    """Item i < `size` computes block `blocks[i]` with the weights in slot `slots[i]`.

    Items are in order of block, so those of one expert are adjacent. Later items repeat valid indices.
    """

    blocks: jax.Array  # [B]
    slots: jax.Array  # [B]
    size: Any  # [], or a `Part`.


type Selection = jax.Array | Work  # The experts to compute: a table [E] of their slots, or their blocks ready listed.


def list_work(block_experts: jax.Array, table: Selection) -> Work:
    """The blocks whose expert has a slot in `table`."""
    if isinstance(table, Work):
        return table
    slots = table.at[block_experts].get(mode="fill", fill_value=-1)
    blocks, size = compact(slots >= 0)
    return Work(blocks, jnp.maximum(slots[blocks], 0), size)


def only_if(wanted: jax.Array, table: Selection) -> Selection:
    """`table`, or else no expert."""
    if isinstance(table, Work):
        return table._replace(size=jax.tree.map(lambda numbers: jnp.where(wanted, numbers, 0), table.size))
    return jnp.where(wanted, table, -1)
