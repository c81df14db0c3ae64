"""Where a model's experts are, and running a computation over those that a step needs."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..kernels.backend import Backend
from ..kernels.miss_copy import Copies, miss_copy
from ..kernels.miss_copy.host import HostPool
from .budget import MemoryPlan
from .policies.base import Policy, Usage
from .policies.successors import Successors
from .pools import StorageFormat
from .pools.buffers import Memories, Piece, assemble
from .pools.packed import Compute
from .slots import Wave, run_waves


class SlotCache(NamedTuple):
    """The part of a paged store that a step changes. It travels whole in the carry of the scan over layers."""

    slots: jax.Array  # [S, 3, F, H]
    owners: jax.Array  # [L, E]; see `slots.py`.
    quotas: jax.Array  # [L] A layer's slots follow those of the layer before.
    policy_state: Any  # With a leading axis L.

    def first_slot(self, layer: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(len(self.quotas)) < layer, self.quotas, 0).sum()

    def layer_state(self, layer: jax.Array) -> Any:
        """One layer's part of `policy_state`."""
        return jax.tree.map(lambda part: part[layer], self.policy_state)

    def with_layer_state(self, layer: jax.Array, state: Any) -> "SlotCache":
        return self._replace(
            policy_state=jax.tree.map(lambda whole, part: whole.at[layer].set(part), self.policy_state, state)
        )


class Traffic(NamedTuple):
    """Experts that were needed, counted once for each layer and step."""

    hits: jax.Array
    misses: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ResidentExperts:
    """Every expert is in device memory: the table is the identity and there is no cache."""

    weights: jax.Array  # [L * E, 3, F, H]
    packing: StorageFormat | None = None  # If set, the last axes of the store's arrays are those of that format.

    def run[R](
        self, cache: Any, layer: jax.Array, usage: Usage, compute: Compute[R], results: R, backend: Backend
    ) -> tuple[R, None, Traffic]:
        experts = len(usage.sizes)
        table = layer * experts + jnp.arange(experts, dtype=jnp.int32)
        traffic = Traffic((usage.sizes > 0).sum(dtype=jnp.int32), jnp.int32(0))
        return compute(self.weights, table, results), None, traffic


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedExperts:
    """Every expert is in a pool in host memory, and some are in the slots of a `SlotCache` too."""

    pool: jax.Array | HostPool  # [L * E, 3, F, H]
    least_quota: int = dataclasses.field(metadata={"static": True})  # No layer has fewer slots.
    policy: Policy = dataclasses.field(metadata={"static": True})
    packing: StorageFormat | None = None

    def new_cache(self, plan: MemoryPlan, policy_state: Any = None) -> SlotCache:
        """A cache with every slot empty. Call it under `jit`."""
        layers, experts = plan.demand.layers, plan.demand.experts
        return SlotCache(
            lax.empty((plan.slots, *self.pool.shape[1:]), self.pool.dtype),
            jnp.full((layers, experts), -1, jnp.int32),
            jnp.array(plan.quotas, jnp.int32),
            jax.tree.map(jnp.asarray, self.policy.init(layers, experts)) if policy_state is None else policy_state,
        )

    def run[R](
        self, cache: SlotCache, layer: jax.Array, usage: Usage, compute: Compute[R], results: R, backend: Backend
    ) -> tuple[R, SlotCache, Traffic]:
        """Calls `compute` in waves until it has seen each expert in `usage` once."""
        state = self.policy.observe(cache.layer_state(layer), usage)
        first_slot = cache.first_slot(layer)

        def visit(wave: Wave, carry: tuple[R, jax.Array]) -> tuple[R, jax.Array]:
            results, slots = carry
            copies = Copies(layer * len(usage.sizes) + wave.incoming, first_slot + wave.victims, wave.copies)
            slots = miss_copy(self.pool, slots, copies, backend=backend)
            return compute(slots, jnp.where(wave.table >= 0, first_slot + wave.table, -1), results), slots

        (results, slots), owners, misses = run_waves(
            cache.owners[layer],
            cache.quotas[layer],
            self.least_quota,
            usage,
            lambda: self.policy.priority(state),
            visit,
            (results, cache.slots),
            branch=backend.platform != "gpu",
        )
        cache = cache.with_layer_state(layer, state)._replace(slots=slots, owners=cache.owners.at[layer].set(owners))
        return results, cache, Traffic((usage.sizes > 0).sum(dtype=jnp.int32) - misses, misses)


type ExpertStore = ResidentExperts | PagedExperts


def store_spec(
    expert_shape: tuple[int, ...],
    storage_dtype: np.dtype,
    plan: MemoryPlan,
    memories: Memories,
    policy: Policy | None = None,
    packing: StorageFormat | None = None,
) -> ExpertStore:
    """A store whose array is only described."""
    shape = (plan.demand.count, *expert_shape)
    spec: Any = jax.ShapeDtypeStruct(shape, storage_dtype, sharding=memories.host if plan.paged else memories.device)
    return (
        PagedExperts(spec, min(plan.quotas), policy or Successors(), packing)
        if plan.paged
        else ResidentExperts(spec, packing)
    )


def fill_store(store: ExpertStore, experts: Iterable[np.ndarray], backend: Backend) -> ExpertStore:
    """Makes a `store_spec` real, from every expert of every layer in order."""
    (spec,) = jax.tree.leaves(store)
    if isinstance(store, PagedExperts) and backend.miss_copy == "host":
        array = np.empty(spec.shape, spec.dtype)
        for index, expert in enumerate(experts):
            array[index] = expert.view(spec.dtype)
        return dataclasses.replace(store, pool=HostPool(array))
    return jax.tree.map(lambda _: assemble_experts(spec, experts), store)


def assemble_experts(spec: jax.ShapeDtypeStruct, experts: Iterable[np.ndarray]) -> jax.Array:
    return assemble(spec, (Piece((index, 0, 0, 0), expert[None]) for index, expert in enumerate(experts)))
