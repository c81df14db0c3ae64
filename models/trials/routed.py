"""Calls of the kernels that take a serving step's tokens to their mixtures of experts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels.backend import Backend
from ...kernels.expert_ffn.groups import Groups, combine, group_by_expert
from ...kernels.expert_ffn.routed import start_ffn
from ...kernels.formats.coded.layout import Slot
from ...kernels.plans import ExpertLayer, Plan, skewed_routing
from ..architecture import Architecture
from .arrays import Case, Random
from .stored import CODED, PACKED, with_coded, with_packed, with_quantised


def expert_layer(architecture: Architecture, tokens: int) -> ExpertLayer:
    moe = architecture.moe
    assert moe is not None
    return ExpertLayer(tokens, moe.top_k, moe.experts, moe.width, architecture.hidden)


def skewed_groups(tokens: int, top_k: int, experts: int, block_rows: int) -> Groups:
    ids = skewed_routing(tokens, top_k, experts)
    return jax.device_get(jax.jit(group_by_expert, static_argnums=(1, 2))(ids, experts, block_rows))


def routed_arguments(layer: ExpertLayer, plan: Plan) -> tuple[Random, Random, np.ndarray, Groups]:
    """The tokens, weights, table and groups of a step whose routing is skewed."""
    tokens, top_k, experts, width, hidden, _ = layer
    weights = Random((experts, 3, width, hidden), hidden**-0.5, True)
    groups = skewed_groups(tokens, top_k, experts, plan.block_rows)
    return Random((tokens, hidden)), weights, np.arange(experts, dtype=np.int32), groups


def routed_case(
    architecture: Architecture,
    tokens: int,
    plan: Plan,
    backend: Backend,
    stored: str | None = None,
    slots: Sequence[Slot] = (),
) -> Case:
    """From tokens to their mixtures of experts, as a serving step has it. `stored` is as in `Case`.

    Coded experts are tried in each of `slots`.
    """

    def mix(x: jax.Array, weights: Any, table: jax.Array, groups: Groups, plan: Plan, backend: Backend) -> jax.Array:
        compute, out = start_ffn(x, groups, plan, architecture.activation, backend)
        return combine(compute(weights, table, out), jnp.ones(groups.pair_rows.shape), groups)

    layer = expert_layer(architecture, tokens)
    case = Case(
        routed_name(plan, stored),
        f"{tokens} tokens, {layer.top_k} of {layer.experts} experts, {plan}",
        partial(mix, plan=plan, backend=backend),
        partial(mix, plan=plan._replace(form="dispatched"), backend=Backend("xla", backend.platform)),
        routed_arguments(layer, plan),
    )
    if stored is None:
        return case
    if stored == CODED:
        return with_coded(case.name, case, slots)
    return with_packed(case, backend) if stored == PACKED else with_quantised(case.name, case, stored)


def routed_name(plan: Plan, stored: str | None) -> str:
    if stored is None:
        return "expert_ffn" if plan.form == "dispatched" else "routed_ffn"
    return f"{stored}_ffn" if stored in (PACKED, CODED) else "quantised_ffn"
