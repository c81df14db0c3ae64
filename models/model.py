"""A model's weights, laid out as a deployment says."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from ..kernels.backend import Backend
from ..paging.budget import Demand, MemoryPlan
from ..paging.disk.mesh_pool import MeshPool
from ..paging.disk.pool import DiskPool
from ..paging.pools.buffers import Memories
from ..paging.store import ExpertStore, PagedExperts, store_spec
from .architecture import Architecture
from .deployment import Deployment
from .network.decoder import ANY_CPU, Decoder
from .network.ngrams import ngrams_in
from .parallel.layout import Layout
from .parallel.mesh import MeshShape
from .parallel.spreading import describe_spread, device_bytes, memories_on


@dataclasses.dataclass(frozen=True)
class Model:
    """Its arrays are `jax.ShapeDtypeStruct`s if it comes from `describe`."""

    deployment: Deployment
    decoder: Decoder
    experts: ExpertStore | None
    memories: Memories

    @property
    def architecture(self) -> Architecture:
        return self.deployment.architecture

    @property
    def layout(self) -> Layout:
        """On the devices of `memories`."""
        return self.decoder.layout

    @property
    def mesh(self) -> MeshShape:
        return self.deployment.mesh

    @property
    def dtype(self) -> np.dtype:
        return self.deployment.dtype

    @property
    def backend(self) -> Backend:
        return self.deployment.backend

    @property
    def plan(self) -> MemoryPlan:
        return self.deployment.plan

    @property
    def disk_pool(self) -> MeshPool | None:
        return pool if isinstance(pool := getattr(self.experts, "pool", None), MeshPool) else None

    @property
    def on_host(self) -> list[Any]:
        """The objects that its steps call to read from disk."""
        return [*filter(None, [self.disk_pool]), *(ngrams.look_up for ngrams in ngrams_in(self.decoder))]

    @property
    def bytes_read(self) -> int:
        """Of experts from disk, by this process's devices since it was loaded."""
        return self.disk_pool.bytes_read if self.disk_pool else 0

    def check_reads(self) -> None:
        """On a mesh, a step outlives a failed read from disk. Call this once it has ended, before using its results."""
        if self.disk_pool:
            self.disk_pool.check()

    def under(self, deployment: Deployment) -> "Model":
        """The same weights under a deployment that differs only in its slots and sizes."""
        store = self.experts
        if isinstance(store, PagedExperts):
            store = dataclasses.replace(store, least_quota=min(deployment.plan.quotas))
        return dataclasses.replace(self, deployment=deployment, experts=store)


def describe(deployment: Deployment, memories: Memories | None = None) -> Model:
    """Enough to compile with, on devices that need not exist. Without `memories` it is on none."""
    memories, dtype, backend = memories or memories_on(deployment.mesh, None), deployment.dtype, deployment.backend
    layout, experts = dataclasses.replace(deployment.layout, mesh=memories.mesh), None
    if layout.local.moe:
        row, decoding = deployment.format.row(layout, dtype, backend), deployment.format.decoding(layout)
        experts = store_spec(row.shape, row.dtype, deployment.plan, memories, deployment.policy, decoding)
        if isinstance(experts, PagedExperts) and (cached := deployment.plan.cached):
            pools = [DiskPool(experts.pool.shape, row.dtype, cached) for _ in range(layout.shape.devices)]
            pool = MeshPool(pools, layout.mesh_axes("pager"), shares_memory=backend.platform == "cpu")
            experts = dataclasses.replace(experts, pool=pool)
    decoder = Decoder(layout.architecture, dtype, memories.device, backend, layout)
    return Model(deployment, decoder, describe_spread(layout, experts, "pager"), memories)


def tree_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@functools.lru_cache(256)
def weight_demand(
    architecture: Architecture, dtype: np.dtype, layout: Layout | None = None, backend: Backend = ANY_CPU
) -> Demand:
    """What the weights need on each device, with plain experts. A task adds its KV, scratch and optimiser state."""
    layout = layout or Layout(architecture)
    moe, decoder = layout.local.moe, Decoder(architecture, dtype, None, backend, layout)
    return Demand(
        layers=len(architecture.expert_layers),
        experts=moe.experts if moe else 0,
        expert_bytes=3 * moe.width * architecture.hidden * dtype.itemsize if moe else 0,
        weights=device_bytes(decoder, layout.shape, decoder.specs),
        expert_parts=layout.parts("experts"),
        width_parts=layout.parts("width"),
    )
