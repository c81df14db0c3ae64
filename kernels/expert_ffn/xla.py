"""The expert FFN as an XLA loop over blocks."""

from functools import partial

import jax

from ..formats import Weights
from ..numerics import Activation
from ..work import Work
from .block import ffn_block
from .loops import one_by_one


def block_rows(tokens: int, top_k: int, experts: int) -> int:
    """Up to 8 rows cost no more than reading the weights. Beyond that, padding is weighed against reading again."""
    mean_rows = tokens * top_k / experts
    if tokens <= 8:
        return tokens
    return 8 if mean_rows <= 4 else 16 if mean_rows <= 16 else 32 if mean_rows <= 64 else 64


def expert_ffn(rows: jax.Array, weights: Weights, work: Work, out: jax.Array, *, activation: Activation) -> jax.Array:
    return one_by_one(partial(ffn_block, activation=activation), rows, weights, work, out)
