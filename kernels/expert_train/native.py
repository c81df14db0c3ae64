"""The expert training passes on a CPU."""

import jax

from .. import native
from ..expert_ffn.native import unsupported as unsupported
from ..expert_ffn.work import Work
from ..numerics import Activation
from .arrays import Backward, Forward, Inputs


def forward(inputs: Inputs, weights: jax.Array, work: Work, results: Forward, *, activation: Activation) -> Forward:
    return Forward(*native.call("expert_forward", (weights, *work, *inputs), results, gelu=activation == "gelu_tanh"))


def backward(
    inputs: Inputs,
    d_out: jax.Array,
    d_inner_shift: jax.Array,
    weights: jax.Array,
    work: Work,
    results: Backward,
    *,
    activation: Activation,
) -> Backward:
    operands = weights, *work, *inputs, d_out, d_inner_shift
    return Backward(*native.call("expert_backward", operands, results, gelu=activation == "gelu_tanh"))
