"""Every decision about how a model runs, as one frozen value. `loading/plan.py` makes it."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ..kernels.backend import Backend
from ..paging.budget import Limits, MemoryPlan
from ..paging.policies.base import Policy
from .architecture import Architecture
from .formats import Format
from .parallel.layout import Layout
from .parallel.mesh import MeshShape


@dataclasses.dataclass(frozen=True)
class Outline:
    """What is decided before the memory is shared out."""

    layout: Layout  # With no devices.
    dtype: np.dtype
    kv_dtype: np.dtype  # That, or `FP8`.
    backend: Backend
    budget: Limits

    @property
    def architecture(self) -> Architecture:
        return self.layout.architecture

    @property
    def mesh(self) -> MeshShape:
        return self.layout.shape

    @property
    def calls_host(self) -> bool:
        """Whether a step does, for experts or for the embeddings of n-grams."""
        return self.backend.miss_copy == "host" or any(layer.ngrams for layer in self.architecture.layers)


@dataclasses.dataclass(frozen=True)
class Deployment[S](Outline):
    """Attributes:
    plan: The memory of one device.
    limits: The sizes that the task chose for itself, such as an engine's. They are those of one rank.
    revise: Plans again on the same mesh, with other arguments of `plan_on`.
    """

    format: Format
    policy: Policy
    plan: MemoryPlan
    limits: S
    revise: Callable[..., "Deployment[S]"] = dataclasses.field(compare=False, repr=False)

    @property
    def resident_share(self) -> float | None:
        return self.plan.slots / self.plan.demand.count if self.plan.demand.count else None
