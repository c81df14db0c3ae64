"""The expert training passes as XLA loops over blocks."""

from functools import partial

import jax

from ..expert_ffn.loops import one_by_one
from ..formats import Weights
from ..numerics import Activation
from ..work import Work
from .arrays import Backward, Forward, Inputs
from .block import backward_block, forward_block


def forward(inputs: Inputs, weights: Weights, work: Work, results: Forward, *, activation: Activation) -> Forward:
    return one_by_one(partial(forward_block, activation=activation), inputs, weights, work, results)


def backward(
    inputs: Inputs,
    d_out: jax.Array,
    d_inner_shift: jax.Array,
    weights: Weights,
    work: Work,
    results: Backward,
    *,
    activation: Activation,
) -> Backward:
    operands = inputs, d_out, d_inner_shift
    return one_by_one(partial(backward_block, activation=activation), operands, weights, work, results)
