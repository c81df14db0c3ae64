"""Experts that are read in place must give the bits of resident ones, and so must the slots that they leave."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...kernels.backend import Backend
from ...kernels.expert_ffn.groups import Groups
from ...kernels.expert_ffn.routed import rank_plans
from ...kernels.plans import Plan
from ...kernels.work import Arriving, Copying, Part, list_work
from ..architecture import Architecture
from .arrays import Case
from .routed import expert_layer

PLAN = Plan("split", 16)


def applies(architecture: Architecture, dtype: DTypeLike, backend: Backend) -> bool:
    """Whether a paged step may read this model's experts in place."""
    if architecture.moe is None or backend.miss_copy != "kernel" or not PLAN.reads_in_place(1, backend.built_for):
        return False
    return PLAN in rank_plans(expert_layer(architecture, 1), dtype, backend)


def in_place_case(resident: Case) -> Case:
    """From a `routed_case` of `PLAN` with one array of weights. The later half of its blocks' experts are missing."""
    x, weights, table, groups = resident.arguments

    def on_device(pool: Any) -> Any:
        return jax.device_put(pool, jax.memory.Space.Device)

    def kernel(x: jax.Array, pool: Any, table: jax.Array, groups: Groups) -> Any:
        origins = list_work(groups.block_experts, table)
        work, hits = origins._replace(slots=len(table) - 1 - origins.slots), origins.size // 2
        present, missing = (Part(jnp.stack([0, hits, work.size]), jnp.int32(part)) for part in range(2))
        is_present = (table < origins.slots[hits])[:, None, None, None]
        slots = jax.tree.map(lambda words: jax.new_ref(jnp.where(is_present, words, 0)[::-1]), on_device(pool))
        arriving = Arriving(Copying(present, jax.tree.leaves(pool)[0], None), missing, present, origins.slots)
        first = resident.kernel(x, slots, work._replace(size=arriving), groups)
        return first, resident.kernel(x, jax.tree.map(jax.freeze, slots), work, groups)

    def reference(x: jax.Array, pool: Any, table: jax.Array, groups: Groups) -> Any:
        return (resident.kernel(x, on_device(pool), table, groups),) * 2

    arguments = x, jax.tree.map(lambda each: dataclasses.replace(each, on_host=True), weights), table, groups
    return Case("in_place", resident.shape, kernel, reference, arguments, exact=True, stored=resident.stored)
