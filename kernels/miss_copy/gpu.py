"""The miss copy as a GPU kernel whose threads read the pinned pool across the link.

It uses ordinary loads, the one way into mapped host memory that CUDA documents, rather than TMA.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..gpu.common import SMS, Ref, as_operand, div, launch, listed_items, rem, span, update

_THREADS = 128
_VECTOR_BYTES = 16
_PIECE_BYTES = 32 * 1024  # A piece is in flight all at once, in 64 registers of each thread.


def _piece_rows(width: int, hidden: int, dtype: DTypeLike) -> int:
    """The most rows of a matrix that make a piece, which the threads must share evenly; 0 if no count does."""
    counts = range(1, _PIECE_BYTES // (hidden * jnp.dtype(dtype).itemsize) + 1)
    return max((rows for rows in counts if width % rows == 0 and rows * hidden % _THREADS == 0), default=0)


def unsupported(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    if _piece_rows(width, hidden, dtype):
        return None
    return f"a matrix [{width}, {hidden}] does not divide into runs of rows that {_THREADS} threads can share"


def miss_copy(pool: jax.Array, slots: jax.Array, sources: jax.Array, targets: jax.Array, size: Any) -> jax.Array:
    _, matrices, width, hidden = slots.shape
    rows = _piece_rows(width, hidden, slots.dtype)
    matrix_pieces = width // rows
    expert_pieces = matrices * matrix_pieces
    thread_blocks = min(expert_pieces, SMS)
    vector = math.gcd(_VECTOR_BYTES // slots.dtype.itemsize, rows * hidden // _THREADS, hidden)
    layout = plgpu.Layout.WG_STRIDED((rows, hidden), vec_size=vector)

    def body(pool_ref: Ref, sources_ref: Ref, targets_ref: Ref, size_ref: Ref, slots_ref: Ref) -> None:
        first, count = listed_items(size_ref)

        @pl.loop(lax.axis_index("block"), count * expert_pieces, step=thread_blocks)
        def _(index: jax.Array) -> None:
            item, piece = first + div(index, expert_pieces), rem(index, expert_pieces)
            place = div(piece, matrix_pieces), span(rem(piece, matrix_pieces), rows)
            slots_ref[targets_ref[item], *place] = plgpu.layout_cast(pool_ref[sources_ref[item], *place], layout)

    kernel = launch(body, "miss_copy", {"block": thread_blocks})
    return update(kernel, (pool, sources, targets, as_operand(size)), [slots])[0]
