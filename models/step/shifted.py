"""A serving step's experts when biases or adapters add to their products, which takes the kernels of `expert_train`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...kernels import expert_train
from ...kernels.backend import Backend
from ...kernels.expert_ffn.groups import Groups, Mixing, dispatch
from ...kernels.expert_ffn.routed import combined
from ...kernels.expert_train.arrays import Forward, Inputs
from ...kernels.numerics import Activation
from ...kernels.work import Selection
from ..lora.chosen import ExpertAdapters
from ..network.biases import ExpertBiases


class Shifting(NamedTuple):
    """What is added to the products of a device's experts."""

    adapter: ExpertAdapters | None
    biases: ExpertBiases | None


def start_shifted(
    x: jax.Array,
    groups: Groups,
    gates: jax.Array,
    shifting: Shifting,
    width: int,
    activation: Activation,
    backend: Backend,
) -> Mixing:
    rows, (adapter, biases) = dispatch(x, groups), shifting
    narrow = *rows.shape[:2], width
    shifts = biases.shifts(groups, len(x)) if biases else [jnp.zeros(narrow, x.dtype)] * 2
    if adapter and adapter.gate_up:
        shifts = list(map(jnp.add, shifts, adapter.gate_up.of_experts(rows, groups, backend, parts=2)))

    def compute(weights: jax.Array, table: Selection, results: Forward) -> Forward:
        inputs = Inputs(rows, *shifts)
        return expert_train.forward(inputs, weights, table, groups, results, activation=activation, backend=backend)

    def finish(results: Forward) -> jax.Array:
        added = adapter.down.of_experts(results.inner, groups, backend, 1) if adapter and adapter.down else []
        return combined(sum(added, results.out), gates, groups, backend)

    new = jax.lax.empty if backend.is_pallas("expert_train") else jnp.zeros  # No unused block is read.
    return Mixing(compute, Forward(new(rows.shape, x.dtype), new(narrow, x.dtype)), finish)
