"""Bringing experts from the pinned pool to their slots, alone or beside the products of other experts.

Threads read the pool themselves, the one way into mapped host memory that CUDA documents, rather than with TMA. Over a
coherent link a product's own pipeline may do so *in place*, and pass each tile on to the expert's slot.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..work import Arriving, Copying, Work
from .common import Ref, as_operand, div, launch, listed_items, rem, span, update

THREADS = 128

_VECTOR_BYTES = 16
_PIECE_BYTES = 32 * 1024  # A piece is in flight all at once, in 64 registers of each thread.
_COPIERS = 32  # Warpgroups beside a product. They keep 1 MiB in flight, which is more than any host link holds.
_READERS = 64  # Thread blocks that read in place. They must also decode and multiply as fast as the link delivers.


class InPlace(NamedTuple):
    pool: Ref  # With one leading axis, like the slots' matrices.
    origins: Ref  # As in `Arriving`.


class Share(NamedTuple):
    """Thread block `own`, of `among` that divide the `work` between them."""

    own: jax.Array
    among: int
    work: Work
    in_place: InPlace | None = None  # If their experts are still to reach their slots.


def piece_rows(width: int, hidden: int, dtype: DTypeLike) -> int:
    """The most rows of a matrix that make a piece, which the threads must share evenly; 0 if no count does."""
    counts = range(1, _PIECE_BYTES // (hidden * jnp.dtype(dtype).itemsize) + 1)
    return max((rows for rows in counts if width % rows == 0 and rows * hidden % THREADS == 0), default=0)


def copy_pieces(
    pool: Ref, copies: Sequence[Any], slots: Ref, own: jax.Array, thread_blocks: int, thirds: tuple[int, int] = (0, 3)
) -> None:
    """The share of thread block `own`. `slots` is [S * matrices, rows, columns], and `copies` as in `Copies`.

    `thirds` is as in `Copying`.
    """
    (_, matrices, width, hidden), (sources, targets, size) = pool.shape, copies
    rows = piece_rows(width, hidden, pool.dtype)
    matrix_pieces, (first, count) = width // rows, listed_items(size)
    expert_pieces = matrices * matrix_pieces
    vector = math.gcd(_VECTOR_BYTES // pool.dtype.itemsize, rows * hidden // THREADS, hidden)
    layout = plgpu.Layout.WG_STRIDED((rows, hidden), vec_size=vector)
    start, end = (div(count * expert_pieces * third, 3) for third in thirds)

    @pl.loop(start + own, end, step=thread_blocks)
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
    """`outs` after `body(share, matrices, operands, *outs, *scratch)`. A shape in `outs` is a new array.

    The matrices are the weights with one leading axis, as a tiled TMA copy has room for no more. If the work is
    `Copying`, a few more thread blocks make its copies. If it is `Arriving`, they take its missing experts in place.
    For either, the weights must be a reference to the slots.
    """
    (slots,), size = jax.tree.leaves(weights), work.size
    matrices = lax.collapse(slots[...], 0, 2)
    outs = [lax.empty(out.shape, out.dtype) if isinstance(out, jax.ShapeDtypeStruct) else out for out in outs]
    if not isinstance(size, Copying | Arriving):

        def alone(matrices: Ref, work: Work, *rest: Any) -> None:
            body(Share(lax.axis_index("block"), thread_blocks, work), matrices, *rest)

        kernel = launch(alone, name, {"block": thread_blocks}, (), scratch, warpgroups)
        return update(kernel, (matrices, work._replace(size=as_operand(size)), operands), outs)

    def copy(own: jax.Array, work: Work, pool: Ref, copies: Any, matrices: Ref, *_: Any) -> None:
        assert isinstance(size, Copying)
        copier = own * warpgroups + (lax.axis_index("warpgroup") if warpgroups > 1 else 0)
        copy_pieces(pool, copies, matrices, copier, helpers * warpgroups, size.thirds)

    def read(own: jax.Array, work: Work, pool: Ref, missing: Any, *rest: Any) -> None:
        body(Share(own, helpers, work._replace(size=missing[0]), InPlace(pool, missing[1])), *rest)

    if isinstance(size, Copying):
        present, pool, missing = size[:3]
        bring, helpers, name = copy, -(-_COPIERS // warpgroups), f"{name}_and_miss_copy"
    else:
        present, pool, missing = size.present.size, lax.collapse(size.present.pool, 0, 2), (size.missing, size.origins)
        bring, helpers, name = read, min(_READERS, thread_blocks), f"{name}_in_place"

    def with_helpers(work: Work, operands: Any, pool: Ref, missing: Any, matrices: Ref, *rest: Ref) -> None:
        own = lax.axis_index("block")  # The helpers come first, so that the link is busy from the start.
        pl.when(own < helpers)(lambda: bring(own, work, pool, missing, matrices, operands, *rest))
        pl.when(own >= helpers)(lambda: body(Share(own - helpers, thread_blocks, work), matrices, operands, *rest))

    kernel = launch(with_helpers, name, {"block": helpers + thread_blocks}, (), scratch, warpgroups)
    matrices, *outs = update(
        kernel, (work._replace(size=as_operand(present)), operands, pool, as_operand(missing)), [matrices, *outs]
    )
    slots[...] = matrices.reshape(slots.shape)
    return outs
