"""The expert FFN at its plainest. It gathers an expert's weights for every block, so it suits small shapes only."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..numerics import Activation, activate, einsum, from_storage
from .work import Work


def block_rows(tokens: int, top_k: int, experts: int) -> int:
    return 8


def unsupported(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    return None


def expert_ffn(rows: jax.Array, weights: jax.Array, work: Work, out: jax.Array, *, activation: Activation) -> jax.Array:
    x, expert = rows[work.blocks], from_storage(weights[work.slots])
    gate, up = einsum("bmh,bfh->bmf", x, expert[:, 0]), einsum("bmh,bfh->bmf", x, expert[:, 1])
    y = einsum("bmf,bfh->bmh", (activate(gate, activation) * up).astype(x.dtype), expert[:, 2])
    targets = jnp.where(jnp.arange(len(rows)) < work.size, work.blocks, len(rows))
    return out.at[targets].set(y.astype(out.dtype), mode="drop")
