"""The dense product as launches of a platform's `BlockMatmul`, for which a layer of the stack is a slot."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..formats.coded import Coded
from ..products import BlockMatmul, Term
from ..work import Work
from .matrix import Dense


class Blocking(NamedTuple):
    rows: int  # In a block.
    outputs: int  # The matrix's, and the padding that the kernel needs.
    parts: int = 1  # Of the inputs in a product, each of which is a block of its own. XLA adds up their results.


def product(matmul: BlockMatmul, x: jax.Array, matrix: Dense, blocking: Blocking) -> jax.Array:
    rows, outputs, parts = blocking
    blocks = _in_blocks(x, rows, matrix.inputs).reshape(-1, rows, parts, matrix.inputs // parts).swapaxes(1, 2)
    out = jax.ShapeDtypeStruct((len(blocks) * parts, rows, outputs), jnp.float32)
    sums = _multiply(matmul, "linear", jax.lax.collapse(blocks, 0, 2), matrix, out, transposed=True)
    return sums.reshape(-1, parts, rows, outputs).sum(1).reshape(-1, outputs)[: len(x), : matrix.outputs]


def product_back(matmul: BlockMatmul, d_out: jax.Array, matrix: Dense, blocking: Blocking) -> jax.Array:
    blocks = _in_blocks(d_out, blocking.rows, blocking.outputs)
    out = jax.ShapeDtypeStruct((*blocks.shape[:2], matrix.inputs), d_out.dtype)
    d_x = _multiply(matmul, "linear_backward", blocks, matrix, out, transposed=False)
    return d_x.reshape(-1, matrix.inputs)[: len(d_out)]


def _in_blocks(x: jax.Array, rows: int, columns: int) -> jax.Array:
    return jnp.pad(x, ((0, -len(x) % rows), (0, columns - x.shape[1]))).reshape(-1, rows, columns)


def _multiply(
    matmul: BlockMatmul, name: str, blocks: jax.Array, matrix: Dense, out: jax.ShapeDtypeStruct, transposed: bool
) -> jax.Array:
    """Another layer's encoding gets a launch with no work, since a GPU would wait for the host to take a branch."""
    kinds, count, outs = dict.fromkeys(matrix.coded), len(blocks), [out]
    for kind in kinds:
        own = len(kinds) == 1 or jnp.array([each == kind for each in matrix.coded])[matrix.choice]
        slots, size = jnp.full(count, matrix.index, jnp.int32), jnp.int32(own * count)
        work, weights = Work(jnp.arange(count, dtype=jnp.int32), slots, size), Coded(matrix.stack[:, None], (kind,))
        outs = matmul(name, [Term(blocks, (0,))], weights, work, outs, transposed=transposed)
    return jnp.asarray(outs[0])
