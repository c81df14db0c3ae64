"""The expert FFN at its plainest, for small shapes."""

from functools import partial

import jax

from ..formats import Weights
from ..numerics import Activation
from ..work import Work
from .block import ffn_block
from .loops import all_at_once


def block_rows(tokens: int, top_k: float, experts: int) -> int:
    return 8


def expert_ffn(rows: jax.Array, weights: Weights, work: Work, out: jax.Array, *, activation: Activation) -> jax.Array:
    return all_at_once(partial(ffn_block, activation=activation), rows, weights, work, out)
