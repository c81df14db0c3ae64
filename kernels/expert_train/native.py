"""The expert training passes on a CPU."""

import jax

from .. import native
from ..expert_ffn.native import kernel_for
from ..expert_ffn.native import unsupported as unsupported
from ..formats import Weights
from ..numerics import Activation, is_gelu
from ..work import Work
from .arrays import Backward, Forward, Inputs


def forward(inputs: Inputs, weights: Weights, work: Work, results: Forward, *, activation: Activation) -> Forward:
    name, array = kernel_for("expert_forward", weights)
    return Forward(*native.call(name, (array, *work, *inputs), results, gelu=is_gelu(activation)))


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
    name, array = kernel_for("expert_backward", weights)
    operands = array, *work, *inputs, d_out, d_inner_shift
    return Backward(*native.call(name, operands, results, gelu=is_gelu(activation)))
