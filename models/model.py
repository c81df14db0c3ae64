"""A model's weights, laid out by a memory plan and a mesh."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..kernels import packing
from ..kernels.backend import Backend
from ..kernels.formats import quantised
from ..paging.budget import Demand, MemoryPlan
from ..paging.policies.base import Policy
from ..paging.pools.buffers import Memories
from ..paging.pools.packed import Packing, unpacked_at_once
from ..paging.pools.quantised import Quantisation
from ..paging.store import ExpertStore, PagedExperts, store_spec
from .architecture import Architecture
from .network.decoder import Decoder
from .parallel.layout import Layout
from .parallel.mesh import MeshShape
from .parallel.spreading import describe_spread, device_bytes


@dataclasses.dataclass(frozen=True)
class Model:
    """Its arrays are `jax.ShapeDtypeStruct`s if it comes from `describe_model`."""

    decoder: Decoder
    experts: ExpertStore | None
    dtype: np.dtype
    backend: Backend
    plan: MemoryPlan
    memories: Memories

    @property
    def architecture(self) -> Architecture:
        return self.decoder.architecture

    @property
    def layout(self) -> Layout:
        return self.decoder.layout

    @property
    def mesh(self) -> MeshShape:
        return self.layout.shape

    def with_plan(self, plan: MemoryPlan) -> "Model":
        """The same weights with another number of slots."""
        paged = isinstance(self.experts, PagedExperts)
        store = (
            dataclasses.replace(self.experts, least_quota=min(plan.quotas)) if paged and self.experts else self.experts
        )
        return dataclasses.replace(self, plan=plan, experts=store)


def tree_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def weight_demand(architecture: Architecture, dtype: np.dtype, layout: Layout | None = None) -> Demand:
    """What the weights need on each device. A job adds its KV, scratch and optimiser state."""
    layout = layout or Layout(architecture)
    moe, decoder = layout.local.moe, Decoder(architecture, dtype, layout=layout)
    return Demand(
        layers=len(architecture.expert_layers),
        experts=moe.experts if moe else 0,
        expert_bytes=3 * moe.width * architecture.hidden * dtype.itemsize if moe else 0,
        weights=device_bytes(decoder, layout.shape, decoder.specs),
        expert_parts=layout.parts("experts"),
    )


def packed_demand(weights: Demand, architecture: Architecture, fused: bool, raw_experts: int = 0) -> Demand:
    """`weights` with the experts packed, but for `raw_experts` that do not pack. See `Packing.adapt` for `fused`."""
    assert architecture.moe is not None
    size = math.prod(packing.packed_shape(architecture.moe.width, architecture.hidden)) * packing.PACKED_DTYPE.itemsize
    return dataclasses.replace(
        weights,
        expert_bytes=size,
        unpacked_bytes=weights.expert_bytes,
        raw_experts=raw_experts,
        scratch=0 if fused else unpacked_at_once(weights.experts) * weights.expert_bytes,
    )


def quantised_demand(demand: Demand, architecture: Architecture, expert_dtype: str) -> Demand:
    """`demand`, whose experts are plain or quantised, with them in `expert_dtype`."""
    assert architecture.moe is not None
    shape = quantised.quantised_shape(architecture.moe.width, architecture.hidden, quantised.BITS[expert_dtype])
    return dataclasses.replace(
        demand,
        expert_bytes=math.prod(shape) * quantised.DTYPE.itemsize,
        unpacked_bytes=demand.unpacked_bytes or demand.expert_bytes,
        expert_dtype=expert_dtype,
    )


def describe_model(
    layout: Layout,
    dtype: np.dtype,
    backend: Backend,
    plan: MemoryPlan,
    memories: Memories,
    policy: Policy | None = None,
) -> Model:
    """Enough to compile with, on devices that need not exist."""
    architecture, storage, moe = layout.architecture, backend.storage_dtype(dtype), layout.local.moe
    experts = None
    if moe and plan.demand.expert_dtype:
        bits = quantised.BITS[plan.demand.expert_dtype]
        shape = quantised.quantised_shape(moe.width, architecture.hidden, bits)
        experts = store_spec(shape, quantised.DTYPE, plan, memories, policy, Quantisation(moe.width, bits))
    elif moe and plan.demand.packed:
        sizes = moe.width, architecture.hidden
        experts = store_spec(
            packing.packed_shape(*sizes), packing.PACKED_DTYPE, plan, memories, policy, Packing(None, None, *sizes)
        )
    elif moe:
        experts = store_spec((3, moe.width, architecture.hidden), storage, plan, memories, policy)
    decoder = Decoder(architecture, storage, memories.device, native=backend.name == "native", layout=layout)
    return Model(decoder, describe_spread(layout, experts, "pager"), jnp.dtype(dtype), backend, plan, memories)
