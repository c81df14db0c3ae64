"""The experts' arithmetic for tokens on one device, as a function of weights and a table that a store supplies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ...kernels.backend import Backend
from ...kernels.expert_ffn import block_rows
from ...kernels.expert_ffn.groups import combine, dispatch, group_by_expert
from ...kernels.expert_ffn.routed import choose_plan, start_ffn
from ...kernels.plans import ExpertLayer
from ...paging.pools.packed import Compute
from ..architecture import Architecture
from ..lora.bank import ExpertAdapters


class ExpertWork(NamedTuple):
    compute: Compute[Any]
    results: Any  # What `compute` starts from.
    finish: Callable[[Any], jax.Array]  # From the results for every expert to the tokens' mixtures [T, H].


def start_experts(
    x: jax.Array,
    expert_ids: jax.Array,
    gates: jax.Array,
    adapter: ExpertAdapters | None,
    architecture: Architecture,
    backend: Backend,
    share: float = 1.0,
) -> ExpertWork:
    """`architecture` has the device's own experts. In `expert_ids` [T, K], their count marks a choice to leave out.

    `share` is the part of the choices that is expected to be left in. It only sizes blocks and picks kernels.
    """
    moe, activation = architecture.moe, architecture.activation
    assert moe is not None
    if adapter is not None:
        rows = block_rows(len(x), expert_ids.shape[1] * share, moe.experts, backend)
        groups = group_by_expert(expert_ids, moe.experts, rows)
        compute, results = adapter.start(dispatch(x, groups), groups, moe.width, activation, backend)
        return ExpertWork(compute, results, lambda out: combine(adapter.finish(out, groups, backend), gates, groups))
    plan = choose_plan(
        ExpertLayer(len(x), expert_ids.shape[1], moe.experts, moe.width, x.shape[1], share), x.dtype, backend
    )
    groups = group_by_expert(expert_ids, moe.experts, plan.block_rows)
    return ExpertWork(*start_ffn(x, groups, plan, activation, backend), lambda out: combine(out, gates, groups))
