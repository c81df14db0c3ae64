"""From a layer's routing to its experts' arithmetic on one device, with or without adapters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...kernels.backend import Backend
from ...kernels.expert_ffn.groups import Groups, Mixing, group_by_expert
from ...kernels.expert_ffn.routed import choose_plan, plain_plan, start_grouped, start_mixing
from ...kernels.plans import ExpertLayer, Plan
from ...kernels.routing import Choices, Routed, Softmax, has_kernel, route
from ...paging.policies.base import Usage
from ...paging.store import Need
from ..network.layers import Routing
from ..parallel.exchange import SERVING_CHUNKS, RowChunk, chunk_count, own_usage, plan_chunks
from ..parallel.layout import Layout
from .shifted import Shifting, start_shifted


def own_layer(layout: Layout, rows: int) -> ExpertLayer:
    """Only a share of the choices that arrive is expected to be of this device's experts."""
    moe, own = layout.architecture.moe, layout.local.moe
    assert moe is not None and own is not None
    share = moe.top_k / (layout.parts("experts") * own.top_k)
    return ExpertLayer(rows, own.top_k, own.experts, own.width, layout.local.hidden, share)


def routes_in_kernel(layout: Layout, tokens: int, backend: Backend, shifted: bool) -> bool:
    """In a serving step. Several chunks would each have a list of blocks, and the pager's kernel plans only one."""
    *_, top_k = layout.local.routing_sizes
    pairs = tokens * layout.parts("experts") * top_k
    return chunk_count(layout, tokens, SERVING_CHUNKS) == 1 and has_kernel(pairs, backend, shifted)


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
    in_kernel = routes_in_kernel(layout, len(x), backend, shifting is not None)
    rows = _Rows(x, shifting, layout, backend)
    if in_kernel and layout.parts("experts") == 1:
        mixing, routed = rows.routed(routing.rule or Choices(*routing[:2]), real_tokens, layer, sizes)
        usage = Usage(routed.choices.expert_ids, routed.groups.sizes, routing.logits)
        return StartedLayer(Need(layer, usage, routed.work), mixing, routed.choices, routed.sizes)

    ids = jnp.where(jnp.arange(len(x))[:, None] < real_tokens, routing.expert_ids, routing.logits.shape[1])
    chunks = plan_chunks(layout, layer, ids, routing.gates, SERVING_CHUNKS, backend)
    need = Need(layer, own_usage(layout, layer, chunks, routing.logits))
    if in_kernel:
        arrived = Choices(*chunks[0][:2])
        mixing, routed = rows.sent(chunks[0]).routed(arrived, jnp.int32(len(arrived.gates)), layer, sizes)
        jobs, sizes = [mixing], routed.sizes
        need = Need(layer, need.usage._replace(sizes=routed.groups.sizes), routed.work)
    else:
        jobs = [rows.sent(chunk).grouped(Choices(*chunk[:2])) for chunk in chunks]
        sizes = sizes.at[layer].set(need.usage.sizes)
    return StartedLayer(need, _joined(chunks, jobs), Choices(ids, routing.gates), sizes)


class _Rows(NamedTuple):
    """What this device's experts compute: a rank's tokens, or those that the ranks have sent."""

    x: jax.Array
    shifting: Shifting | None
    layout: Layout
    backend: Backend

    def sent(self, chunk: RowChunk) -> "_Rows":
        shifting = self.shifting
        if shifting and shifting.adapter:
            shifting = shifting._replace(adapter=shifting.adapter.for_rows(chunk.send_numbers))
        return self._replace(x=chunk.send(self.x), shifting=shifting)

    def routed(
        self, choosing: Softmax | Choices, real: jax.Array, layer: jax.Array, sizes: jax.Array
    ) -> tuple[Mixing, Routed]:
        """By the routing kernel. Only the first `real` rows count."""
        (x, shifting, layout, backend), plan = self, self._plan
        routed = route(choosing, real, layer, sizes, plan.block_rows, backend)
        groups, gates = routed.groups, routed.choices.gates
        if shifting:
            return self._shifted(shifting, groups, gates), routed
        return start_grouped(x, groups, gates, plan, layout.local.activation, backend, routed.real_rows), routed

    def grouped(self, choices: Choices) -> Mixing:
        """Without it."""
        (x, shifting, layout, backend), plan, experts = self, self._plan, self._own.experts
        if shifting:
            return self._shifted(shifting, group_by_expert(choices.expert_ids, experts, plan.block_rows), choices.gates)
        return start_mixing(x, *choices, experts, plan, layout.local.activation, backend)

    def _shifted(self, shifting: Shifting, groups: Groups, gates: jax.Array) -> Mixing:
        activation = self.layout.local.activation
        return start_shifted(self.x, groups, gates, shifting, self._own.width, activation, self.backend)

    @property
    def _own(self) -> ExpertLayer:
        return own_layer(self.layout, len(self.x))

    @property
    def _plan(self) -> Plan:
        own, backend = self._own, self.backend
        return plain_plan(own, backend) if self.shifting else choose_plan(own, self.x.dtype, backend)


def _joined(chunks: list[RowChunk], jobs: list[Mixing]) -> Mixing:
    """All chunks share the pager's waves, so that an expert is copied once."""

    def compute(weights: jax.Array, table: Any, results: list[Any]) -> list[Any]:
        return [job.compute(weights, table, so_far) for job, so_far in zip(jobs, results, strict=True)]

    def finish(results: list[Any]) -> jax.Array:
        parts = zip(chunks, jobs, results, strict=True)
        return jnp.concatenate([chunk.collect(job.finish(each)) for chunk, job, each in parts])

    return Mixing(compute, [job.results for job in jobs], finish)
