"""The expert training passes on a GPU."""

from functools import partial

import jax

from ..chips import H100, Chip
from ..expert_ffn.gpu import unsupported as unsupported
from ..expert_ffn.gpu import unsupported_coded as unsupported_coded
from ..expert_ffn.gpu import unsupported_quantised as unsupported_quantised
from ..formats import Weights
from ..gpu.matmul import block_matmul
from ..numerics import Activation
from ..work import Work
from . import launches
from .arrays import Backward, Forward, Inputs


def forward(
    inputs: Inputs, weights: Weights, work: Work, results: Forward, *, activation: Activation, chip: Chip = H100
) -> Forward:
    return launches.forward(partial(block_matmul, chip=chip), inputs, weights, work, results, activation)


def backward(
    inputs: Inputs,
    d_out: jax.Array,
    d_inner_shift: jax.Array,
    weights: Weights,
    work: Work,
    results: Backward,
    *,
    activation: Activation,
    chip: Chip = H100,
) -> Backward:
    matmul = partial(block_matmul, chip=chip)
    return launches.backward(matmul, inputs, d_out, d_inner_shift, weights, work, results, activation)
