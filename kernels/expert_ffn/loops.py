"""Two ways for XLA to apply a function of one block and one expert to a `Work` list.

The function gets the block's part of every operand, and `matrix`, where `matrix(i)` is the expert's gate, up or
transposed down. What it returns replaces the block's part of `results`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ..formats.quantised import Quantised, Weights
from ..formats.quantised.decode import dequantise
from ..numerics import from_storage, to_storage
from ..work import Work

type Matrix = Callable[[int], jax.Array]


def all_at_once[I, O](compute: Callable[[I, Matrix], O], operands: I, weights: Weights, work: Work, results: O) -> O:
    """The plainest way. It gathers an expert's weights for every block, so it suits small shapes only."""
    blocks = jax.tree.map(lambda operand: operand[work.blocks], operands)
    computed = jax.vmap(lambda block, expert: compute(block, lambda i: expert[i]))(
        blocks, _values(_words(weights)[work.slots], weights, operands)
    )
    items = len(work.blocks)
    targets = jnp.where(jnp.arange(items) < work.size, work.blocks, items)
    return jax.tree.map(lambda old, new: old.at[targets].set(new, mode="drop"), results, computed)


def one_by_one[I, O](compute: Callable[[I, Matrix], O], operands: I, weights: Weights, work: Work, results: O) -> O:
    """A loop that slices one matrix at a time. Gathering weights, or `ragged_dot`, is many times slower on a CPU."""
    words = _words(weights)
    stored_operands, stored_results = jax.tree.map(
        lambda array: to_storage(array, words.dtype) if array.itemsize == words.itemsize else array, (operands, results)
    )

    def compute_item(item: jax.Array, results: O) -> O:
        block, slot = work.blocks[item], work.slots[item]

        def matrix(index: int) -> jax.Array:
            size = 1, 1, *words.shape[2:]
            piece = lax.dynamic_slice(words, (slot, index, 0, 0), size, allow_negative_indices=False)
            return _values(piece.reshape(size[2:]), weights, operands)

        def store(old: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_index_in_dim(old, to_storage(new, old.dtype), block, 0)

        computed = compute(jax.tree.map(lambda operand: from_storage(operand[block]), stored_operands), matrix)
        return jax.tree.map(store, results, computed)

    return jax.tree.map(from_storage, lax.fori_loop(0, work.size, compute_item, stored_results))


def _words(weights: Weights) -> jax.Array:
    return weights.array if isinstance(weights, Quantised) else weights


def _values(piece: jax.Array, weights: Weights, operands: object) -> jax.Array:
    """Of some matrices of `weights`, in the type of the operands."""
    if isinstance(weights, Quantised):
        return dequantise(piece, weights.width, weights.bits).astype(jax.tree.leaves(operands)[0].dtype)
    return from_storage(piece)
