"""The list of blocks that one call of an expert kernel computes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .numerics import compact


class Part(NamedTuple):
    """Items `bounds[number]` up to `bounds[number + 1]` of a list. A GPU's kernels take it in place of a size."""

    bounds: jax.Array
    number: jax.Array


class Copying(NamedTuple):
    """In place of a size, for a GPU's expert kernel that also makes `copies` from the `pool`, to other slots."""

    size: Part
    pool: Any
    copies: Any
    thirds: tuple[int, int] = (0, 3)  # It makes only this range of them.


class Arriving(NamedTuple):
    """In place of a size, for a GPU's forward pass, whose weights are then a reference to the slots."""

    present: Copying  # The experts that have their slots, and the copies that bring...
    missing: Part  # ...the others.
    both: Part
    origins: jax.Array  # [B] where the pool has each item's expert.


class Work(NamedTuple):
    """Item i < `size` computes block `blocks[i]` with the weights in slot `slots[i]`.

    Items are in order of block, so those of one expert are adjacent. Later items repeat valid indices.

    XLA takes a launch to make each list, so a GPU's `block_matmul` can do without: `blocks` may be None if item i is
    block i, and `slots` may be [1] if all items have the same.
    """

    blocks: Any  # [B]
    slots: jax.Array  # [B]
    size: Any  # [], or one of the three above.


type Selection = jax.Array | Work  # The experts to compute: a table [E] of their slots, or their blocks ready listed.


def list_work(block_experts: jax.Array, table: Selection) -> Work:
    """The blocks whose expert has a slot in `table`."""
    if isinstance(table, Work):
        return table
    slots = table.at[block_experts].get(mode="fill", fill_value=-1)
    blocks, size = compact(slots >= 0)
    return Work(blocks, jnp.maximum(slots[blocks], 0), size)


def present_first(launch: Callable[[Work, Any], jax.Array], work: Work, result: Any = None) -> tuple[jax.Array, Work]:
    """`launch(work, result)`, twice if some experts are still `Arriving`. Also gives the work, once they have."""
    if not isinstance(work.size, Arriving):
        return launch(work, result), work
    present, missing, both = (work._replace(size=size) for size in work.size[:3])
    return launch(missing, launch(present, result)), both


def before_down(launch: Callable[[Work, Any], jax.Array], work: Work, result: Any = None) -> tuple[jax.Array, Work]:
    """As `present_first`, for gate and up. If the work is `Copying`, they leave a third of its copies to down."""
    if not isinstance(work.size, Copying):
        return present_first(launch, work, result)
    first, last = (work._replace(size=work.size._replace(thirds=thirds)) for thirds in ((0, 2), (2, 3)))
    return launch(first, result), last


def only_if(wanted: jax.Array, table: Selection) -> Selection:
    """`table`, or else no expert."""
    if isinstance(table, Work):
        return table._replace(size=_size_if(wanted, table.size))
    return jnp.where(wanted, table, -1)


def _size_if(wanted: jax.Array, size: Any) -> Any:
    if isinstance(size, Copying):
        copies = size.copies._replace(size=_size_if(wanted, size.copies.size))
        return size._replace(size=_size_if(wanted, size.size), copies=copies)
    if isinstance(size, Arriving):
        return Arriving._make(_size_if(wanted, each) for each in size)
    return jax.tree.map(lambda numbers: jnp.where(wanted, numbers, 0), size)
