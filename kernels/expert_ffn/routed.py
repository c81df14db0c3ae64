"""From tokens to their experts' results, in the form that costs least on the chip at this size of step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..backend import Backend
from ..numerics import Activation
from ..plans import ExpertLayer, Plan
from ..work import Selection, list_work
from . import block_rows, check_weights, expert_ffn
from .groups import Groups, Mixing, combine, dispatch, group_by_expert

_OP = str(__package__)


def plain_plan(layer: ExpertLayer, backend: Backend) -> Plan:
    """The one that every back end can run, and that the kernels of `expert_train` take."""
    return Plan("dispatched", block_rows(layer.tokens, layer.top_k * layer.share, layer.experts, backend))


@functools.cache
def rank_plans(layer: ExpertLayer, dtype: DTypeLike, backend: Backend) -> tuple[Plan, ...]:
    """The plans that the back end can run, in order of predicted cost. Nothing here depends on what is resident."""
    plain = plain_plan(layer, backend)
    usual = plain.block_rows
    if not backend.is_pallas(_OP) or jnp.dtype(dtype) != jnp.bfloat16:
        return (plain,)
    # Blocks over twice the usual size would outgrow the memory that is planned for a step.
    costs = backend.module(_OP).predict_plans(layer, (usual // 2, usual, 2 * usual), backend.built_for)
    return tuple(plan for plan in sorted(costs, key=costs.get) if plan.form in backend.expert_forms) or (plain,)


def choose_plan(layer: ExpertLayer, dtype: DTypeLike, backend: Backend) -> Plan:
    """The one that `pagedmoe check` measured to be fastest, or else the one predicted to be."""
    ranked, measured = rank_plans(layer, dtype, backend), dict(backend.plans).get(layer)
    return measured if measured and measured in ranked else ranked[0]


def start_mixing(
    x: jax.Array,
    expert_ids: jax.Array,
    gates: jax.Array,
    experts: int,
    plan: Plan,
    activation: Activation,
    backend: Backend,
) -> Mixing:
    """For the tokens `x` [T, H] and their choices [T, K], in which the id `experts` marks one to leave out."""
    if backend.family(_OP) == "native":
        return backend.module(_OP).start_mixing(x, expert_ids, gates, experts, plan.block_rows, activation)
    return start_grouped(x, group_by_expert(expert_ids, experts, plan.block_rows), gates, plan, activation, backend)


def start_grouped(
    x: jax.Array,
    groups: Groups,
    gates: jax.Array,
    plan: Plan,
    activation: Activation,
    backend: Backend,
    real_rows: Any = None,
) -> Mixing:
    """The same for choices that are grouped already. `real_rows` is as in `start_ffn`."""
    return Mixing(*start_ffn(x, groups, plan, activation, backend, real_rows), lambda out: combine(out, gates, groups))


def combined(rows: jax.Array, gates: jax.Array, groups: Groups, backend: Backend) -> jax.Array:
    """`combine`, in a kernel if the back end has one."""
    return (backend.module(_OP).combine if backend.family(_OP) == "native" else combine)(rows, gates, groups)


def start_ffn(
    x: jax.Array, groups: Groups, plan: Plan, activation: Activation, backend: Backend, real_rows: Any = None
) -> tuple[Callable[[Any, Any, jax.Array], jax.Array], jax.Array]:
    """A function of (weights, table, out) like `expert_ffn`, for the tokens `x` [T, H], and the first `out`.

    The padding rows of `out` may hold anything. `real_rows`, from `routing.route`, saves a launch.
    """
    shape = (*groups.row_tokens.shape, x.shape[1])
    # Clearing it would cost an accelerator bytes for every padding row.
    out = (lax.empty if backend.is_pallas(_OP) else jnp.zeros)(shape, x.dtype)
    if plan.form == "dispatched":
        rows = dispatch(x, groups)

        def on_blocks(weights: Any, table: jax.Array, out: jax.Array) -> jax.Array:
            return expert_ffn(rows, weights, table, groups, out, activation=activation, backend=backend)

        return on_blocks, out

    options = backend.options(_OP) | ({"real_rows": real_rows} if plan.form != "fused" else {})

    def on_tokens(weights: Any, table: Selection, out: jax.Array) -> jax.Array:
        check_weights(weights, x.shape[1], backend)
        with jax.named_scope("expert_ffn"):
            compute, work = getattr(backend.module(_OP), f"{plan.form}_ffn"), list_work(groups.block_experts, table)
            return compute(x, groups.row_tokens, weights, work, out, activation=activation, **options)

    return on_tokens, out
