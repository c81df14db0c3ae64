"""The dense product in XLA. A coded matrix is decoded a few panels at a time, so that little of it is ever wide."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..formats.coded import CodedMatrix
from ..formats.coded.decode import decode_panels
from ..numerics import einsum, from_storage
from .matrix import Dense

PIECE_WEIGHTS = 2**21  # The most that are decoded at once, unless one panel has more.


def product(x: jax.Array, matrix: Dense) -> jax.Array:
    if not matrix.coded:
        return einsum("ti,oi->to", x, _plain(matrix))

    def coded(kind: CodedMatrix) -> jax.Array:
        count, columns = _pieces(kind)

        def add_piece(piece: jax.Array, out: jax.Array) -> jax.Array:
            first, weights = _decoded(matrix, kind, piece, x.dtype)
            return lax.dynamic_update_slice_in_dim(out, einsum("ti,io->to", x, weights), first, 1)

        return lax.fori_loop(0, count, add_piece, jnp.zeros((len(x), columns), jnp.float32))[:, : kind.outputs]

    return matrix.in_its_encoding(coded)


def product_back(d_out: jax.Array, matrix: Dense) -> jax.Array:
    if not matrix.coded:
        return einsum("to,oi->ti", d_out, _plain(matrix)).astype(d_out.dtype)

    def coded(kind: CodedMatrix) -> jax.Array:
        count, columns = _pieces(kind)
        padded = jnp.pad(d_out, ((0, 0), (0, columns - kind.outputs)))

        def add_piece(piece: jax.Array, total: jax.Array) -> jax.Array:
            first, weights = _decoded(matrix, kind, piece, d_out.dtype)
            size = weights.shape[1]
            new = first + jnp.arange(size) >= piece * size
            return total + einsum(
                "to,io->ti", jnp.where(new, lax.dynamic_slice_in_dim(padded, first, size, 1), 0), weights
            )

        return lax.fori_loop(0, count, add_piece, jnp.zeros((len(d_out), kind.inputs), jnp.float32))

    return matrix.in_its_encoding(coded).astype(d_out.dtype)


def by_head(x: jax.Array, matrix: Dense, outputs: range, back: bool) -> jax.Array:
    own = _plain(matrix).reshape(x.shape[1], -1, matrix.inputs)[:, outputs.start : outputs.stop]
    return einsum("tqo,qoi->tqi" if back else "tqi,qoi->tqo", x, own)


def _plain(matrix: Dense) -> jax.Array:
    whole = len(matrix.stack) == 1
    own = (
        matrix.stack[0]
        if whole
        else lax.dynamic_index_in_dim(matrix.stack, matrix.index, 0, False, allow_negative_indices=False)
    )
    return from_storage(own)


def _piece_panels(kind: CodedMatrix) -> int:
    return min(max(PIECE_WEIGHTS // (kind.inputs * kind.panels.columns), 1), kind.panel_count)


def _pieces(kind: CodedMatrix) -> tuple[int, int]:
    """Their count, and the outputs of all panels."""
    return -(-kind.panel_count // _piece_panels(kind)), kind.panel_count * kind.panels.columns


def _decoded(matrix: Dense, kind: CodedMatrix, piece: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """A piece's first output and its weights [inputs, outputs]. The last piece overlaps the one before."""
    panels, columns = _piece_panels(kind), kind.panels.columns
    first = jnp.minimum(piece * panels, kind.panel_count - panels)
    words = lax.dynamic_slice(
        matrix.stack, (matrix.index, first * kind.panel_rows, 0), (1, panels * kind.panel_rows, columns)
    )
    weights = decode_panels(words.reshape(panels, -1, columns), kind).astype(dtype)
    return first * columns, weights.swapaxes(0, 1).reshape(kind.inputs, -1)
