"""The expert training passes as launches of a platform's `BlockMatmul`: two forward, three backward."""

import jax

from ..formats import Weights
from ..numerics import Activation
from ..products import DOWN, GATE, UP, BlockMatmul, Term
from ..work import Work, before_down
from .arrays import Backward, Forward, Inputs


def forward(
    matmul: BlockMatmul, inputs: Inputs, weights: Weights, work: Work, results: Forward, activation: Activation
) -> Forward:
    def to_inner(gate: jax.Array, up: jax.Array, gate_shift: jax.Array, up_shift: jax.Array) -> list[jax.Array]:
        return [activation.inner(gate + gate_shift, up + up_shift)]

    def gate_and_up(own: Work, so_far: jax.Array) -> jax.Array:
        return matmul(
            "expert_forward_gate_up",
            [Term(inputs.rows, (GATE, UP))],
            weights,
            own,
            [so_far],
            transposed=True,
            extras=[inputs.gate_shift, inputs.up_shift],
            finish=to_inner,
        )[0]

    inner, work = before_down(gate_and_up, work, results.inner)
    (out,) = matmul("expert_forward_down", [Term(inner, (DOWN,))], weights, work, [results.out], transposed=False)
    return Forward(out, inner)


def backward(
    matmul: BlockMatmul,
    inputs: Inputs,
    d_out: jax.Array,
    d_inner_shift: jax.Array,
    weights: Weights,
    work: Work,
    results: Backward,
    activation: Activation,
) -> Backward:
    # A GPU's registers hold no third accumulator beside gate's and up's, so `d_inner` has a launch of its own.
    (d_inner,) = matmul(
        "expert_backward_down",
        [Term(d_out, (DOWN,))],
        weights,
        work,
        [results.d_inner],
        transposed=True,
        extras=[d_inner_shift],
        finish=lambda product, shift: [product + shift],
    )

    def pull_back(
        gate: jax.Array, up: jax.Array, gate_shift: jax.Array, up_shift: jax.Array, d_inner: jax.Array
    ) -> list[jax.Array]:
        return activation.pull_back(gate + gate_shift, up + up_shift, d_inner)

    d_gate, d_up, inner = matmul(
        "expert_backward_gate_up",
        [Term(inputs.rows, (GATE, UP))],
        weights,
        work,
        [results.d_gate, results.d_up, results.inner],
        transposed=True,
        extras=[inputs.gate_shift, inputs.up_shift, d_inner],
        finish=pull_back,
    )
    terms = [Term(d_gate, (GATE,)), Term(d_up, (UP,))]
    (d_rows,) = matmul("expert_backward_rows", terms, weights, work, [results.d_rows], transposed=False)
    return Backward(d_rows, d_gate, d_up, inner, d_inner)
