"""The expert training passes at their plainest, for small shapes."""

from functools import partial

import jax

from ..expert_ffn.loops import all_at_once
from ..formats import Weights
from ..numerics import Activation
from ..work import Work
from .arrays import Backward, Forward, Inputs
from .block import backward_block, forward_block


def forward(inputs: Inputs, weights: Weights, work: Work, results: Forward, *, activation: Activation) -> Forward:
    return all_at_once(partial(forward_block, activation=activation), inputs, weights, work, results)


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
    return all_at_once(partial(backward_block, activation=activation), operands, weights, work, results)
