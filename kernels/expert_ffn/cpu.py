"""The expert FFN as an XLA loop over blocks. Gathering weights, or `ragged_dot`, is many times slower on a CPU."""

import jax
from jax import lax
from jax.typing import DTypeLike

from ..numerics import Activation, activate, einsum, from_storage, to_storage
from .work import Work


def block_rows(tokens: int, top_k: int, experts: int) -> int:
    """Up to 8 rows cost no more than reading the weights. Beyond that, padding is weighed against reading again."""
    mean_rows = tokens * top_k / experts
    if tokens <= 8:
        return tokens
    return 8 if mean_rows <= 4 else 16 if mean_rows <= 16 else 32 if mean_rows <= 64 else 64


def unsupported(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    return None


def expert_ffn(rows: jax.Array, weights: jax.Array, work: Work, out: jax.Array, *, activation: Activation) -> jax.Array:
    _, _, width, hidden = weights.shape

    def compute_block(item: jax.Array, out: jax.Array) -> jax.Array:
        block, slot = work.blocks[item], work.slots[item]

        def matrix(index: int) -> jax.Array:
            piece = lax.dynamic_slice(weights, (slot, index, 0, 0), (1, 1, width, hidden), allow_negative_indices=False)
            return from_storage(piece.reshape(width, hidden))

        x = from_storage(stored_rows[block])
        inner = activate(einsum("mh,fh->mf", x, matrix(0)), activation) * einsum("mh,fh->mf", x, matrix(1))
        y = einsum("mf,fh->mh", inner.astype(x.dtype), matrix(2)).astype(x.dtype)
        return lax.dynamic_update_index_in_dim(out, to_storage(y, out.dtype), block, 0, allow_negative_indices=False)

    stored_rows = to_storage(rows, weights.dtype)
    return from_storage(lax.fori_loop(0, work.size, compute_block, to_storage(out, weights.dtype)))
