"""Copying experts from the pinned pool with a kernel's own threads, alone or beside the products of other experts.

It uses ordinary loads, the one way into mapped host memory that CUDA documents, rather than TMA.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..work import Copying, Work
from .common import Ref, as_operand, div, launch, listed_items, rem, span, update

THREADS = 128

_VECTOR_BYTES = 16
_PIECE_BYTES = 32 * 1024  # A piece is in flight all at once, in 64 registers of each thread.
_COPIERS = 32  # Warpgroups beside a product. They keep 1 MiB in flight, which is more than any host link holds.


def piece_rows(width: int, hidden: int, dtype: DTypeLike) -> int:
    """The most rows of a matrix that make a piece, which the threads must share evenly; 0 if no count does."""
    counts = range(1, _PIECE_BYTES // (hidden * jnp.dtype(dtype).itemsize) + 1)
    return max((rows for rows in counts if width % rows == 0 and rows * hidden % THREADS == 0), default=0)


def copy_pieces(pool: Ref, copies: Sequence[Any], slots: Ref, own: jax.Array, thread_blocks: int) -> None:
    """The share of thread block `own`. `slots` is [S * matrices, rows, columns], and `copies` as in `Copies`."""
    (_, matrices, width, hidden), (sources, targets, size) = pool.shape, copies
    rows = piece_rows(width, hidden, pool.dtype)
    matrix_pieces, (first, count) = width // rows, listed_items(size)
    expert_pieces = matrices * matrix_pieces
    vector = math.gcd(_VECTOR_BYTES // pool.dtype.itemsize, rows * hidden // THREADS, hidden)
    layout = plgpu.Layout.WG_STRIDED((rows, hidden), vec_size=vector)

    @pl.loop(own, count * expert_pieces, step=thread_blocks)
    def _(index: jax.Array) -> None:
        item, piece = first + div(index, expert_pieces), rem(index, expert_pieces)
        matrix, part = div(piece, matrix_pieces), span(rem(piece, matrix_pieces), rows)
        slots[targets[item] * matrices + matrix, part] = plgpu.layout_cast(pool[sources[item], matrix, part], layout)


def launch_on_slots(
    body: Callable[..., None],
    name: str,
    thread_blocks: int,
    weights: Any,
    work: Work,
    operands: Any,
    outs: Sequence[Any],
    scratch: Sequence[Any],
    warpgroups: int = 1,
) -> list[jax.Array]:
    """`outs` after `body(thread block, matrices, work, operands, *outs, *scratch)`. A shape in `outs` is a new array.

    The matrices are the weights with one leading axis, as a tiled TMA copy has room for no more. If the work is
    `Copying`, the first few thread blocks make its copies, and the weights must be a reference to the slots.
    """
    (slots,) = jax.tree.leaves(weights)
    matrices = lax.collapse(slots[...], 0, 2)
    outs = [lax.empty(out.shape, out.dtype) if isinstance(out, jax.ShapeDtypeStruct) else out for out in outs]
    if not isinstance(work.size, Copying):
        kernel = launch(
            lambda *refs: body(lax.axis_index("block"), *refs), name, {"block": thread_blocks}, (), scratch, warpgroups
        )
        return update(kernel, (matrices, work._replace(size=as_operand(work.size)), operands), outs)

    def with_copies(work: Work, operands: Any, pool: Ref, copies: Any, matrices: Ref, *rest: Ref) -> None:
        own = lax.axis_index("block")
        copier = own * warpgroups + (lax.axis_index("warpgroup") if warpgroups > 1 else 0)
        pl.when(own < copiers)(lambda: copy_pieces(pool, copies, matrices, copier, copiers * warpgroups))
        pl.when(own >= copiers)(lambda: body(own - copiers, matrices, work, operands, *rest))

    (size, pool, copies), copiers = work.size, -(-_COPIERS // warpgroups)
    kernel = launch(with_copies, f"{name}_and_miss_copy", {"block": copiers + thread_blocks}, (), scratch, warpgroups)
    matrices, *outs = update(
        kernel, (work._replace(size=as_operand(size)), operands, pool, as_operand(copies)), [matrices, *outs]
    )
    slots[...] = matrices.reshape(slots.shape)
    return outs
