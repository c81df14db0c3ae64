"""The ways to split device memory between KV pages and expert slots, and copying pages to move between them."""

import dataclasses

import jax
from jax import lax

from ...models.deployment import Deployment
from .limits import EngineLimits


def at_split(deployment: Deployment[EngineLimits], kv_tokens: int) -> Deployment[EngineLimits]:
    """`deployment`, whose plan is for the least KV, with slots given up for `kv_tokens`. The total never grows."""
    limits, plan = deployment.limits.at_split(kv_tokens), deployment.plan
    if kv_tokens != deployment.limits.splits[0]:
        kv = limits.kv_bytes(deployment)
        slots = plan.slots + (plan.demand.kv - kv) // plan.demand.expert_bytes
        plan = dataclasses.replace(plan, demand=dataclasses.replace(plan.demand, kv=kv), slots=slots)
    return dataclasses.replace(deployment, plan=plan, limits=limits)


def all_splits(deployment: Deployment[EngineLimits]) -> list[Deployment[EngineLimits]]:
    """From the least KV to the most."""
    return [at_split(deployment, kv_tokens) for kv_tokens in deployment.limits.splits]


def copy_pages(
    source: jax.Array, sources: jax.Array, target: jax.Array, targets: jax.Array, count: jax.Array
) -> jax.Array:
    """`target`, whose page `targets[i]` is page `sources[i]` of `source` for each i below `count`."""

    def copy_page(item: jax.Array, target: jax.Array) -> jax.Array:
        page = lax.dynamic_slice_in_dim(source, sources[item], 1, 1)
        return lax.dynamic_update_slice_in_dim(target, page, targets[item], 1)

    return lax.fori_loop(0, count, copy_page, target)
