"""Streaming for serving steps that need nearly every expert (FluxMoE), beside the slot cache.

The slots stay as they are, and the other experts pass through two buffers. A layer's first wave is fetched while the
layer before computes, and so before its routing is known; the later waves hold only experts that it needs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...kernels.backend import Backend
from ...kernels.miss_copy import Copies, miss_copy
from ...kernels.numerics import compact
from ..slots import SlotCache, slot_table
from ..store import Compute, Need, PagedExperts
from .double_buffer import fetch_experts, overlapped


class Buffer(NamedTuple):
    weights: jax.Array  # [wave, ...]
    experts: jax.Array  # [wave] which they are, or -1.


class LayerStream(NamedTuple):
    """What travels from layer to layer within a step."""

    cache: SlotCache
    ahead: Buffer
    copies: jax.Array  # [] unlike misses, these count experts that were fetched and not needed.


def wave_size(experts: int) -> int:
    """Larger waves overlap more of the next layer's copies, but waste more and take memory from the slots."""
    return min(max(experts // 16, 1), 8)


def start_stream(cache: SlotCache) -> LayerStream:
    wave = wave_size(cache.owners.shape[1])
    nothing = Buffer(lax.empty((wave, *cache.slots.shape[1:]), cache.slots.dtype), jnp.full(wave, -1, jnp.int32))
    return LayerStream(cache, nothing, jnp.int32(0))


def run_streamed[R](
    store: PagedExperts,
    stream: LayerStream,
    need: Need,
    compute: Compute[R],
    results: R,
    backend: Backend,
) -> tuple[R, LayerStream, jax.Array]:
    """As `PagedExperts.run`."""
    layer, usage, _ = need
    cache, needed, wave = stream.cache, usage.sizes > 0, len(stream.ahead.experts)
    layers, experts = cache.owners.shape
    resident = slot_table(cache.owners[layer])
    later, count = compact(needed & (resident < 0) & (_table(stream.ahead, experts) < 0))
    waves = -(-count // wave)
    # A GPU asks the host about a loop whose length is not fixed. Its spare turns copy and compute nothing.
    most = min(experts - store.least_quota, usage.expert_ids.size)
    turns = -(-most // wave) if backend.platform == "gpu" else waves

    def fetch(layer: jax.Array, order: jax.Array, count: jax.Array, first: Any) -> Buffer:
        places = first + jnp.arange(wave, dtype=jnp.int32)
        chosen = order.at[places].get(mode="clip")
        weights = fetch_experts(store.pool, layer * experts + chosen, backend, wanted=jnp.clip(count - first, 0, wave))
        return Buffer(weights, jnp.where(places < count, chosen, -1))

    def compute_wave(_: Any, buffer: Buffer, results: R) -> R:
        return compute(buffer.weights, _table(buffer, experts), results)

    last, results = overlapped(
        turns, lambda index: fetch(layer, later, count, index * wave), compute_wave, stream.ahead, results
    )

    def compute_rest(_: Any, buffer: Buffer, results: R) -> R:
        table = jnp.where(resident >= 0, cache.first_slot(layer) + resident, -1)
        return compute(cache.slots, table, compute_wave(None, buffer, results))

    following = jnp.minimum(layer + 1, layers - 1)
    absent = compact(slot_table(cache.owners[following]) < 0)
    ahead, results = overlapped(1, lambda _: fetch(following, *absent, 0), compute_rest, last, results)

    cache = cache.with_layer_state(layer, store.policy.observe(cache.layer_state(layer), usage))
    copies = (waves + 1) * wave if backend.miss_copy == "loop" else count + jnp.minimum(absent[1], wave)
    stream = LayerStream(cache, ahead, stream.copies + copies)
    return results, stream, (needed & (resident < 0)).sum(dtype=jnp.int32)


def fill_slots(store: PagedExperts, cache: SlotCache, backend: Backend) -> SlotCache:
    """Fills empty slots with the experts that the policy values most, which streaming alone would never do."""
    layers, experts = cache.owners.shape
    index = jnp.arange(experts, dtype=jnp.int32)

    def fill_layer(slots: jax.Array, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
        priority = store.policy.priority(cache.layer_state(layer))
        best, quota = jnp.argsort(-priority, stable=True).astype(jnp.int32), cache.quotas[layer]
        copies = Copies(layer * experts + best, cache.first_slot(layer) + index, quota)
        return miss_copy(store.pool, slots, copies, backend=backend), jnp.where(index < quota, best, -1)

    slots, owners = lax.scan(fill_layer, cache.slots, jnp.arange(layers, dtype=jnp.int32))
    return cache._replace(slots=slots, owners=owners)


def _table(buffer: Buffer, experts: int) -> jax.Array:
    places = jnp.arange(len(buffer.experts), dtype=jnp.int32)
    return jnp.where(buffer.experts == jnp.arange(experts)[:, None], places, -1).max(1)
