"""The expert training passes on a GPU: two launches forward, three backward."""

import jax

from ..chips import H100, Chip
from ..expert_ffn.gpu import DOWN, GATE, UP, activate_with_slope
from ..expert_ffn.gpu import unsupported as unsupported
from ..expert_ffn.gpu import unsupported_quantised as unsupported_quantised
from ..formats import Weights
from ..gpu.matmul import Term, block_matmul
from ..numerics import Activation
from ..work import Work
from .arrays import Backward, Forward, Inputs


def forward(
    inputs: Inputs, weights: Weights, work: Work, results: Forward, *, activation: Activation, chip: Chip = H100
) -> Forward:
    def to_inner(gate: jax.Array, up: jax.Array, gate_shift: jax.Array, up_shift: jax.Array) -> list[jax.Array]:
        return [activate_with_slope(gate + gate_shift, activation)[0] * (up + up_shift)]

    (inner,) = block_matmul(
        "expert_forward_gate_up",
        [Term(inputs.rows, (GATE, UP))],
        weights,
        work,
        [results.inner],
        chip=chip,
        transposed=True,
        extras=[inputs.gate_shift, inputs.up_shift],
        finish=to_inner,
    )
    (out,) = block_matmul(
        "expert_forward_down", [Term(inner, (DOWN,))], weights, work, [results.out], chip=chip, transposed=False
    )
    return Forward(out, inner)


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
    # A third accumulator beside gate's and up's would not fit in registers, so `d_inner` has a launch of its own.
    (d_inner,) = block_matmul(
        "expert_backward_down",
        [Term(d_out, (DOWN,))],
        weights,
        work,
        [results.d_inner],
        chip=chip,
        transposed=True,
        extras=[d_inner_shift],
        finish=lambda product, shift: [product + shift],
    )

    def pull_back(
        gate: jax.Array, up: jax.Array, gate_shift: jax.Array, up_shift: jax.Array, d_inner: jax.Array
    ) -> list[jax.Array]:
        gate, up = gate + gate_shift, up + up_shift
        activated, slope = activate_with_slope(gate, activation)
        return [d_inner * up * slope, d_inner * activated, activated * up]

    d_gate, d_up, inner = block_matmul(
        "expert_backward_gate_up",
        [Term(inputs.rows, (GATE, UP))],
        weights,
        work,
        [results.d_gate, results.d_up, results.inner],
        chip=chip,
        transposed=True,
        extras=[inputs.gate_shift, inputs.up_shift, d_inner],
        finish=pull_back,
    )
    terms = [Term(d_gate, (GATE,)), Term(d_up, (UP,))]
    (d_rows,) = block_matmul(
        "expert_backward_rows", terms, weights, work, [results.d_rows], chip=chip, transposed=False
    )
    return Backward(d_rows, d_gate, d_up, inner, d_inner)
