"""Two ways for XLA to apply a function of one block and one expert to a `Work` list.

The function gets the block's part of every operand, and `matrix`, where `matrix(i)` is the expert's gate, up or
transposed down. What it returns replaces the block's part of `results`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ..numerics import from_storage, to_storage
from .work import Work

type Matrix = Callable[[int], jax.Array]


def all_at_once[I, O](compute: Callable[[I, Matrix], O], operands: I, weights: jax.Array, work: Work, results: O) -> O:
    """The plainest way. It gathers an expert's weights for every block, so it suits small shapes only."""
    blocks = jax.tree.map(lambda operand: operand[work.blocks], operands)
    computed = jax.vmap(lambda block, expert: compute(block, lambda i: expert[i]))(
        blocks, from_storage(weights[work.slots])
    )
    items = len(work.blocks)
    targets = jnp.where(jnp.arange(items) < work.size, work.blocks, items)
    return jax.tree.map(lambda old, new: old.at[targets].set(new, mode="drop"), results, computed)


def one_by_one[I, O](compute: Callable[[I, Matrix], O], operands: I, weights: jax.Array, work: Work, results: O) -> O:
    """A loop that slices one matrix at a time. Gathering weights, or `ragged_dot`, is many times slower on a CPU."""
    _, _, width, hidden = weights.shape
    stored_operands, stored_results = jax.tree.map(lambda array: to_storage(array, weights.dtype), (operands, results))

    def compute_item(item: jax.Array, results: O) -> O:
        block, slot = work.blocks[item], work.slots[item]

        def matrix(index: int) -> jax.Array:
            piece = lax.dynamic_slice(weights, (slot, index, 0, 0), (1, 1, width, hidden), allow_negative_indices=False)
            return from_storage(piece.reshape(width, hidden))

        def store(old: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_index_in_dim(old, to_storage(new, old.dtype), block, 0)

        computed = compute(jax.tree.map(lambda operand: from_storage(operand[block]), stored_operands), matrix)
        return jax.tree.map(store, results, computed)

    return jax.tree.map(from_storage, lax.fori_loop(0, work.size, compute_item, stored_results))
