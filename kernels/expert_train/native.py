"""The expert training passes on a CPU."""

import jax

from ..expert_ffn.native import call_on_experts
from ..expert_ffn.native import unsupported as unsupported
from ..formats import Weights
from ..numerics import Activation
from ..work import Work
from .arrays import Backward, Forward, Inputs


def forward(inputs: Inputs, weights: Weights, work: Work, results: Forward, *, activation: Activation) -> Forward:
    return Forward(*call_on_experts("expert_forward", weights, work, activation, inputs, results))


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
    operands = *inputs, d_out, d_inner_shift
    return Backward(*call_on_experts("expert_backward", weights, work, activation, operands, results))
