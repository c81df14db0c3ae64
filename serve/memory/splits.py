"""The ways to split device memory between KV pages and expert slots, and copying pages to move between them."""

import dataclasses

import jax
from jax import lax

from ...models.model import Model
from .limits import EngineLimits


def model_at(model: Model, limits: EngineLimits, kv_tokens: int) -> Model:
    """`model`, whose plan is for the least KV, with slots given up for `kv_tokens`. The total never grows."""
    if kv_tokens == limits.splits[0]:
        return model
    demand, kv = model.plan.demand, limits.at_split(kv_tokens).kv_bytes(model.layout.local, model.backend, model.dtype)
    slots = model.plan.slots + (demand.kv - kv) // demand.expert_bytes
    plan = dataclasses.replace(model.plan, demand=dataclasses.replace(demand, kv=kv), slots=slots)
    return model.with_plan(plan)


def copy_pages(
    source: jax.Array, sources: jax.Array, target: jax.Array, targets: jax.Array, count: jax.Array
) -> jax.Array:
    """`target`, whose page `targets[i]` is page `sources[i]` of `source` for each i below `count`."""

    def copy_page(item: jax.Array, target: jax.Array) -> jax.Array:
        page = lax.dynamic_slice_in_dim(source, sources[item], 1, 1)
        return lax.dynamic_update_slice_in_dim(target, page, targets[item], 1)

    return lax.fori_loop(0, count, copy_page, target)
