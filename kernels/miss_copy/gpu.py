"""The miss copy as a GPU kernel whose threads read the pinned pool across the link."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from ..gpu import compat
from ..gpu.common import SMS, Ref, as_operand, launch, update
from ..gpu.copying import THREADS, copy_pieces, piece_rows


def unsupported(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    if piece_rows(width, hidden, dtype):
        return None
    return f"a matrix [{width}, {hidden}] does not divide into runs of rows that {THREADS} threads can share"


def miss_copy(pool: jax.Array, slots: jax.Array, sources: jax.Array, targets: jax.Array, size: Any) -> jax.Array:
    operands = pool, (sources, targets, as_operand(size))
    return update(_kernel(pool), operands, [lax.collapse(slots, 0, 2)])[0].reshape(slots.shape)


def fetch(pool: jax.Array, sources: jax.Array, targets: jax.Array, size: jax.Array) -> jax.Array:
    """Into a new buffer with a slot for each source, while the kernels that do not need it go on."""
    matrices = jax.ShapeDtypeStruct((len(sources) * pool.shape[1], *pool.shape[2:]), pool.dtype)
    copied = compat.in_own_stream(_kernel(pool, matrices))(pool, (sources, targets, as_operand(size)))
    return copied.reshape(len(sources), *pool.shape[1:])


def _kernel(pool: jax.Array, out: Any = ()) -> Callable[..., Any]:
    _, matrices, width, hidden = pool.shape
    thread_blocks = min(matrices * width // piece_rows(width, hidden, pool.dtype), SMS)

    def body(pool: Ref, copies: Any, slots: Ref) -> None:
        copy_pieces(pool, copies, slots, lax.axis_index("block"), thread_blocks)

    return launch(body, "miss_copy", {"block": thread_blocks}, out)
