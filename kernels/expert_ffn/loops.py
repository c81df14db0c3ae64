"""Two ways for XLA to apply a function of one block and one expert to a `Work` list.

The function gets the block's part of every operand, and `matrix`, where `matrix(i)` is the expert's gate, up or
transposed down. What it returns replaces the block's part of `results`.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..formats import Weights
from ..formats.coded import Coded
from ..formats.coded.decode import decode
from ..formats.quantised import Quantised
from ..formats.quantised.decode import dequantise
from ..numerics import from_storage, to_storage
from ..work import Work

type Matrix = Callable[[int], jax.Array]


def all_at_once[I, O](compute: Callable[[I, Matrix], O], operands: I, weights: Weights, work: Work, results: O) -> O:
    """The plainest way. It gathers an expert's weights for every block, so it suits small shapes only."""
    blocks = jax.tree.map(lambda operand: operand[work.blocks], operands)
    computed = jax.vmap(lambda block, slot: compute(block, partial(_matrix, weights, slot, operands)))(
        blocks, work.slots
    )
    items = len(work.blocks)
    targets = jnp.where(jnp.arange(items) < work.size, work.blocks, items)
    return jax.tree.map(lambda old, new: old.at[targets].set(new, mode="drop"), results, computed)


def one_by_one[I, O](compute: Callable[[I, Matrix], O], operands: I, weights: Weights, work: Work, results: O) -> O:
    """A loop that slices one matrix at a time. Gathering weights, or `ragged_dot`, is many times slower on a CPU."""
    (words,) = jax.tree.leaves(weights)
    storage = np.dtype(np.uint16) if isinstance(weights, Coded) else words.dtype
    stored_operands, stored_results = jax.tree.map(
        lambda array: to_storage(array, storage) if array.itemsize == storage.itemsize else array, (operands, results)
    )

    def compute_item(item: jax.Array, results: O) -> O:
        block, matrix = work.blocks[item], partial(_matrix, weights, work.slots[item], operands)

        def store(old: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_index_in_dim(old, to_storage(new, old.dtype), block, 0)

        computed = compute(jax.tree.map(lambda operand: from_storage(operand[block]), stored_operands), matrix)
        return jax.tree.map(store, results, computed)

    return jax.tree.map(from_storage, lax.fori_loop(0, work.size, compute_item, stored_results))


def _matrix(weights: Weights, slot: jax.Array, operands: object, index: int) -> jax.Array:
    """[F, H], in the type of the operands."""
    (words,), dtype = jax.tree.leaves(weights), jax.tree.leaves(operands)[0].dtype
    size, coded = (1, 1, *words.shape[2:]), isinstance(weights, Coded)
    piece = lax.dynamic_slice(words, (slot, 0 if coded else index, 0, 0), size, allow_negative_indices=False)
    piece = piece.reshape(size[2:])
    if isinstance(weights, Coded):
        by_input = decode(piece, weights.matrices[index]).astype(dtype)
        return by_input if index == 2 else by_input.T
    if isinstance(weights, Quantised):
        return dequantise(piece, weights.width, weights.bits).astype(dtype)
    return from_storage(piece)
