"""From a layer's routing to its experts' arithmetic on one device, with or without adapters."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...kernels.backend import Backend
from ...kernels.expert_ffn.groups import Mixing, combine, group_by_expert
from ...kernels.expert_ffn.routed import choose_plan, start_ffn, start_mixing
from ...kernels.plans import ExpertLayer
from ...kernels.routing import Choices, has_kernel, route
from ...paging.policies.base import Usage
from ...paging.store import Need
from ..network.layers import Routing
from ..parallel.exchange import SERVING_CHUNKS, RowChunk, own_usage, plan_chunks
from ..parallel.layout import Layout
from .shifted import Shifting, shifted_plan, start_shifted


def own_layer(layout: Layout, rows: int) -> ExpertLayer:
    """Only a share of the choices that arrive is expected to be of this device's experts."""
    moe, own = layout.architecture.moe, layout.local.moe
    assert moe is not None and own is not None
    share = moe.top_k / (layout.parts("experts") * own.top_k)
    return ExpertLayer(rows, own.top_k, own.experts, own.width, layout.local.hidden, share)


def routes_in_kernel(layout: Layout, tokens: int, backend: Backend, shifted: bool) -> bool:
    """In a serving step."""
    _, experts, top_k = layout.architecture.routing_sizes
    return layout.parts("experts") == 1 and has_kernel(tokens * top_k, experts, backend, shifted)


class StartedLayer(NamedTuple):
    """A layer's experts, ready for a store to supply their weights."""

    need: Need
    mixing: Mixing
    choices: Choices  # A padding token has the id E.
    sizes: jax.Array  # [L, E] the tokens that chose each of the device's experts, now in this layer too.


def start_layer(
    x: jax.Array,
    routing: Routing,
    real_tokens: jax.Array,
    layer: jax.Array,
    sizes: jax.Array,
    shifting: Shifting | None,
    layout: Layout,
    backend: Backend,
) -> StartedLayer:
    if routes_in_kernel(layout, len(x), backend, shifting is not None):
        own, activation = own_layer(layout, len(x)), layout.local.activation
        plan = shifted_plan(own, backend) if shifting else choose_plan(own, x.dtype, backend)
        choosing = routing.rule or Choices(*routing[:2])
        choices, groups, real_rows, work, sizes = route(choosing, real_tokens, layer, sizes, plan.block_rows, backend)
        if shifting:
            mixing = start_shifted(x, groups, choices.gates, shifting, own.width, activation, backend)
        else:
            finish = partial(combine, gates=choices.gates, groups=groups)
            mixing = Mixing(*start_ffn(x, groups, plan, activation, backend, real_rows), finish)
        usage = Usage(choices.expert_ids, groups.sizes, routing.logits)
        return StartedLayer(Need(layer, usage, work), mixing, choices, sizes)

    ids = jnp.where(jnp.arange(len(x))[:, None] < real_tokens, routing.expert_ids, routing.logits.shape[1])
    chunks = plan_chunks(layout, layer, ids, routing.gates, SERVING_CHUNKS, backend)
    jobs = [_start_chunk(x, chunk, shifting, layout, backend) for chunk in chunks]

    # All chunks share the pager's waves, so that an expert is copied once.
    def compute_all(weights: jax.Array, table: jax.Array, results: list[Any]) -> list[Any]:
        return [job.compute(weights, table, so_far) for job, so_far in zip(jobs, results, strict=True)]

    def finish_all(results: list[Any]) -> jax.Array:
        parts = zip(chunks, jobs, results, strict=True)
        return jnp.concatenate([chunk.collect(job.finish(each)) for chunk, job, each in parts])

    usage, mixing = (
        own_usage(layout, layer, chunks, routing.logits),
        Mixing(compute_all, [x.results for x in jobs], finish_all),
    )
    return StartedLayer(Need(layer, usage), mixing, Choices(ids, routing.gates), sizes.at[layer].set(usage.sizes))


def _start_chunk(x: jax.Array, chunk: RowChunk, shifting: Shifting | None, layout: Layout, backend: Backend) -> Mixing:
    x = chunk.send(x)
    moe, activation, (expert_ids, gates, *_) = own_layer(layout, len(x)), layout.local.activation, chunk
    if shifting is None:
        return start_mixing(x, expert_ids, gates, moe.experts, choose_plan(moe, x.dtype, backend), activation, backend)
    shifting = shifting._replace(adapter=shifting.adapter and shifting.adapter.for_rows(chunk.send_numbers))
    groups = group_by_expert(expert_ids, moe.experts, shifted_plan(moe, backend).block_rows)
    return start_shifted(x, groups, gates, shifting, moe.width, activation, backend)
