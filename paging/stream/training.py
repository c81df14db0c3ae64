"""Experts for steps that use nearly all of them, such as training steps. It keeps no state between calls.

A cache would evict each expert before its next use. Instead the first experts of every layer stay on the device, and
the others pass through two buffers in waves: one is copied while the one before is computed.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...kernels import packing
from ...kernels.backend import Backend
from ...kernels.miss_copy import Copies, miss_copy
from ...kernels.miss_copy.host import HostPool, announce, empty_slots
from ..budget import MemoryPlan
from ..pools import StorageFormat
from ..pools.buffers import overwrite
from ..pools.packed import Compute
from ..store import ExpertStore, PagedExperts, ResidentExperts
from .double_buffer import fetch_experts, overlapped

_LEAST_WAVES = 8  # For a whole layer. The last wave's arithmetic overlaps no copy, so it should be a small share.
_WAVE_COST = 0.25  # Starting a wave, counted in copies of an expert.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertStream:
    resident: jax.Array | None  # [L * kept, 3, F, H]
    pool: jax.Array | HostPool | None  # [L * E, 3, F, H]
    experts: int = dataclasses.field(metadata={"static": True})
    kept: int = dataclasses.field(metadata={"static": True})  # Of each layer.
    wave: int = dataclasses.field(metadata={"static": True})  # Experts in a buffer. It divides `experts - kept`.
    packing: StorageFormat | None = None

    def run[R](self, layer: jax.Array, compute: Compute[R], results: R, backend: Backend) -> R:
        """Calls `compute` until it has seen each expert of the layer once, in order."""
        index = jnp.arange(self.experts, dtype=jnp.int32)
        if self.packing is not None:
            fused = packing.fuses(backend, under_lora=True)
            _, compute, results = self.packing.adapt(layer, index >= 0, compute, results, backend, self.experts, fused)
        if self.resident is not None:
            results = compute(self.resident, jnp.where(index < self.kept, layer * self.kept + index, -1), results)
        if self.pool is None:
            return results
        waves = (self.experts - self.kept) // self.wave

        def fetch(wave: Any) -> jax.Array:
            first = layer * self.experts + self.kept + wave * self.wave
            both = first + jnp.arange(2 * self.wave, dtype=jnp.int32)  # A disk reads the next while this is computed.
            size = jnp.minimum(2 * self.wave, (waves - jnp.int32(wave)) * self.wave)
            return fetch_experts(self.pool, announce(self.pool, both, size, both[: self.wave]), backend, adjacent=True)

        def compute_wave(wave: Any, buffer: jax.Array, results: R) -> R:
            slots = index - self.kept - wave * self.wave
            return compute(buffer, jnp.where((slots >= 0) & (slots < self.wave), slots, -1), results)

        if backend.platform == "cpu":  # The same cores copy and compute, so a second buffer would gain nothing.
            return lax.fori_loop(0, waves, lambda wave, results: compute_wave(wave, fetch(wave), results), results)

        buffer, results = overlapped(waves - 1, lambda wave: fetch(wave + 1), compute_wave, fetch(0), results)
        return compute_wave(waves - 1, buffer, results)

    def layer(self, layer: jax.Array, backend: Backend) -> jax.Array:
        """All of its experts, on the device."""
        first = layer * self.experts
        if self.pool is not None:
            return fetch_experts(self.pool, first + jnp.arange(self.experts, dtype=jnp.int32), backend, adjacent=True)
        assert self.resident is not None
        return lax.dynamic_slice_in_dim(self.resident, first, self.experts, allow_negative_indices=False)

    def with_layer(self, layer: int, rows: "LayerRows") -> "ExpertStream":
        """Writes over a layer's experts, which uses this stream's arrays up. It is not for use under `jit`."""
        resident, pool = self.resident, self.pool
        if resident is not None and rows.kept is not None:
            resident = overwrite(resident, rows.kept, layer * self.kept)
        if isinstance(pool, HostPool):
            pool.array[layer * self.experts :][: self.experts] = np.asarray(rows.pooled)
        elif pool is not None and rows.pooled is not None:
            pool = overwrite(pool, rows.pooled, layer * self.experts)
        return dataclasses.replace(self, resident=resident, pool=pool)

    def rows_of(self, experts: jax.Array) -> "LayerRows":
        """From all the experts of a layer."""
        return LayerRows(
            None if self.resident is None else experts[: self.kept], None if self.pool is None else experts
        )

    def stored_in(self, store: ExpertStore) -> ExpertStore:
        """`store`, from which this was made, with the arrays that `with_layer` has left."""
        if isinstance(store, ResidentExperts):
            return dataclasses.replace(store, weights=self.resident)
        return dataclasses.replace(store, pool=self.pool)


class LayerRows(NamedTuple):
    """A layer's experts, for each of a stream's two arrays."""

    kept: jax.Array | None
    pooled: jax.Array | None


def divide_slots(plan: MemoryPlan) -> tuple[int, int]:
    """The `kept` and `wave` that copy least, with the kept experts and both buffers in the plan's slots."""
    layers, experts = plan.demand.layers, plan.demand.experts
    choices = [
        (waves * (wave + _WAVE_COST), experts - waves * wave, wave)
        for wave in range(1, max(experts // _LEAST_WAVES, 1) + 1)
        for waves in range(1, experts // wave + 1)
        if (experts - waves * wave) * layers + 2 * wave <= max(plan.slots, 2)
    ]
    return min(choices)[1:]


def stream_of(store: ExpertStore, plan: MemoryPlan, resident: Any = None) -> ExpertStream:
    """`resident` is from `copy_kept`, for a paged store that keeps any."""
    experts = plan.demand.experts
    if isinstance(store, ResidentExperts):
        return ExpertStream(store.weights, None, experts, kept=experts, wave=0, packing=store.packing)
    return ExpertStream(resident, store.pool, experts, *divide_slots(plan), store.packing)


def copy_kept(store: PagedExperts, plan: MemoryPlan, backend: Backend) -> jax.Array | None:
    """The experts that stay on the device. Call it under `jit`."""
    kept, _ = divide_slots(plan)
    if not kept:
        return None
    slots = jnp.arange(plan.demand.layers * kept, dtype=jnp.int32)
    copies = Copies(slots // kept * plan.demand.experts + slots % kept, slots, jnp.int32(len(slots)))
    return miss_copy(store.pool, empty_slots(store.pool, len(slots)), copies, backend=backend)
