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
from ..kernels.miss_copy.host import HostPool, announce, empty_slots, reads_ahead
from ..kernels.work import Arriving, Copying, Part, Work
from .budget import MemoryPlan
from .policies.base import Policy, Usage
from .policies.successors import Successors
from .pools import StorageFormat
from .pools.buffers import Memories, Piece, assemble
from .pools.packed import Compute, Packing
from .slots import SlotCache, Wave, count_waves, run_waves, slot_table

_UNROLLED_WAVES = 4
FEW_TOKENS = 64  # Up to here a launch has few blocks as it is, so waves are not halved, which takes more launches.


class Need(NamedTuple):
    """What a step asks of a store for one layer."""

    layer: jax.Array
    usage: Usage
    work: Work | None = None  # Its blocks, if `routing.route` has listed them. `compute` then takes a `Work`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ResidentExperts:
    """Every expert is in device memory: the table is the identity and there is no cache."""

    weights: jax.Array  # [L * E, 3, F, H]
    packing: StorageFormat | None = None  # If set, the last axes of the store's arrays are those of that format.

    def run[R](
        self, cache: Any, need: Need, compute: Compute[R], results: R, backend: Backend
    ) -> tuple[R, None, jax.Array]:
        experts, lacks_some = len(need.usage.sizes), isinstance(self.packing, Packing) and self.packing.raw is not None
        table = need.layer * experts + jnp.arange(experts, dtype=jnp.int32)
        return compute(self.weights, table if lacks_some else need.work or table, results), None, jnp.int32(0)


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
            empty_slots(self.pool, plan.slots),
            jnp.full((layers, experts), -1, jnp.int32),
            jnp.array(plan.quotas, jnp.int32),
            jax.tree.map(jnp.asarray, self.policy.init(layers, experts)) if policy_state is None else policy_state,
        )

    def run[R](
        self, cache: SlotCache, need: Need, compute: Compute[R], results: R, backend: Backend
    ) -> tuple[R, SlotCache, jax.Array]:
        """Calls `compute` in waves until it has seen each needed expert once. The last result counts the misses."""
        layer, usage, work = need
        if work is not None and backend.miss_copy == "kernel":
            return self._run_planned(cache, need, compute, results, backend)
        state = self.policy.observe(cache.layer_state(layer), usage)
        first_slot = cache.first_slot(layer)

        def visit(wave: Wave, carry: tuple[R, jax.Array]) -> tuple[R, jax.Array]:
            results, slots = carry
            copies = Copies(layer * len(usage.sizes) + wave.incoming, first_slot + wave.victims, wave.copies)
            table = jnp.where(wave.table >= 0, first_slot + wave.table, -1)
            if reads_ahead(self.pool):  # The experts that are present are computed while the others are read.
                present = slot_table(cache.owners[layer]) >= 0
                table = announce(self.pool, copies.sources, copies.size, table)
                results, slots = lax.optimization_barrier(
                    (compute(slots, jnp.where(present, table, -1), results), slots)
                )
                table = jnp.where(present, -1, table)
            slots = miss_copy(self.pool, slots, copies, backend=backend)
            return compute(slots, table, results), slots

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
        return results, cache, misses

    def _run_planned[R](
        self, cache: SlotCache, need: Any, compute: Compute[R], results: R, backend: Backend
    ) -> tuple[R, SlotCache, jax.Array]:
        """The first wave's copies are made by the kernel that computes its hits, and a half's by the half before."""
        from .gpu.waves import plan_waves  # Pallas is slow to import.

        (layer, usage, work), pool, halved = need, self.pool, len(need.usage.expert_ids) > FEW_TOKENS
        planned, cache = plan_waves(cache, layer, usage, work, self.policy, self.least_quota, halved)
        copies, work, origins, first_wave, _ = planned

        def of_turn[T: (Copies, Work)](items: T, turn: Any) -> T:
            return items._replace(size=Part(items.size, jnp.int32(turn)))

        def while_copying(size: Arriving | Copying, results: R, slots: jax.Array) -> tuple[R, jax.Array]:
            ref: Any = jax.new_ref(slots)
            return lax.optimization_barrier((compute(ref, work._replace(size=size), results), jax.freeze(ref)))

        def run_half(turn: jax.Array, carry: tuple[R, jax.Array]) -> tuple[R, jax.Array]:
            return while_copying(Copying(of_turn(work, turn).size, pool, of_turn(copies, turn + 1)), *carry)

        def run_wave(turn: jax.Array, carry: tuple[R, jax.Array]) -> tuple[R, jax.Array]:
            slots = miss_copy(pool, carry[1], of_turn(copies, turn), backend=backend)
            # Without the barrier, XLA would copy all the slots so as to start the next wave before this one ends.
            return lax.optimization_barrier((compute(slots, of_turn(work, turn), carry[0]), slots))

        hits, misses = (Part(first_wave, jnp.int32(part)) for part in range(2))
        arriving = Arriving(Copying(hits, pool, of_turn(copies, 0)), misses, of_turn(work, 0).size, origins)
        carry, later = while_copying(arriving, results, cache.slots), len(work.size) - 2
        if later and halved:
            carry = carry[0], miss_copy(pool, carry[1], of_turn(copies, 1), backend=backend)
        if later:  # A loop's counter costs launches in each turn.
            unroll = count_waves(usage, self.least_quota) <= _UNROLLED_WAVES
            carry = lax.fori_loop(1, later + 1, run_half if halved else run_wave, carry, unroll=unroll)
        results, slots = carry
        return results, cache._replace(slots=slots), planned.misses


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
