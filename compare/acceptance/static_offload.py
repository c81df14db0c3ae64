"""The baseline that paging is timed against: each layer's first experts never leave the device, and no other stays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...kernels.backend import Backend
from ...kernels.miss_copy import Copies, miss_copy
from ...kernels.numerics import compact
from ...models.model import Model
from ...paging.budget import MemoryPlan
from ...paging.policies.static import Static
from ...paging.pools.packed import Compute
from ...paging.slots import SlotCache
from ...paging.store import Need, PagedExperts
from ...paging.stream.serving import fill_slots


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StaticOffload(PagedExperts):
    """A step copies the other experts that it needs in one go, to a buffer beyond the slots, which favours it."""

    backend: Any = dataclasses.field(default=None, metadata={"static": True})

    def new_cache(self, plan: MemoryPlan, policy_state: Any = None) -> SlotCache:
        return fill_slots(self, super().new_cache(plan, policy_state), self.backend)

    def run[R](
        self, cache: SlotCache, need: Need, compute: Compute[R], results: R, backend: Backend
    ) -> tuple[R, SlotCache, jax.Array]:
        layer, usage, _ = need
        experts, needed = len(usage.sizes), usage.sizes > 0
        index = jnp.arange(experts, dtype=jnp.int32)
        kept = index < cache.quotas[layer]
        results = compute(cache.slots, jnp.where(kept, cache.first_slot(layer) + index, -1), results)
        missing = needed & ~kept
        (order, misses), most = compact(missing), min(experts - self.least_quota, usage.expert_ids.size)
        buffer = lax.empty((most, *self.pool.shape[1:]), self.pool.dtype)
        buffer = miss_copy(self.pool, buffer, Copies(layer * experts + order, index, misses), backend=backend)
        results = compute(buffer, jnp.where(missing, jnp.cumsum(missing) - 1, -1), results)
        return results, cache, misses


def statically_offloaded(model: Model) -> Model:
    """`model` must be paged and unpacked."""
    assert isinstance(model.experts, PagedExperts) and model.experts.packing is None
    store = StaticOffload(model.experts.pool, model.experts.least_quota, Static(), None, model.backend)
    return dataclasses.replace(model, experts=store)
