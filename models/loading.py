"""From a user's options to a loaded model on this machine."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..kernels.backend import Backend
from ..paging.budget import Demand, Limits, plan_memory
from ..paging.buffers import Memories
from ..paging.errors import UserError
from ..paging.policy import Policy
from ..paging.policy_names import DEFAULT_POLICY, load_policy
from ..paging.probe import working_miss_copy
from .architecture import Architecture
from .device import check_pinned_limit, choose_backend, generation_of, memory_limits, open_device
from .model import Model, Progress, describe_model, load_weights, no_progress, weight_demand
from .random_weights import RandomWeights
from .source import DEFAULT_MODEL, ModelSource

DTYPES = ("bfloat16", "float32")

# Adds what a job needs to the weights' `Demand`.
type JobDemand = Callable[[Architecture, Demand], Demand]


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """The settings of every command that runs a model. Sizes are in bytes."""

    model: str = DEFAULT_MODEL
    dtype: str = "bfloat16"
    device_memory: int | None = None
    host_memory: int | None = None
    resident_experts: float | None = None
    random_weights: bool = False
    paging_policy: str = DEFAULT_POLICY

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise UserError(f"The dtype {self.dtype!r} is not supported; use {' or '.join(DTYPES)}")


@dataclasses.dataclass(frozen=True)
class Target:
    """Where and how a model runs, on this machine or on one that is only compiled for."""

    dtype: np.dtype
    backend: Backend
    memories: Memories
    limits: Limits
    policy: Policy | None = None  # None for the default.

    def describe(self, architecture: Architecture, job: JobDemand) -> Model:
        """Plans the memory, or raises an error with flag values that fit."""
        plan = plan_memory(job(architecture, weight_demand(architecture, self.dtype)), self.limits)
        return describe_model(architecture, self.dtype, self.backend, plan, self.memories, self.policy)


def local_target(architecture: Architecture, options: ModelOptions) -> Target:
    moe = architecture.moe
    sizes = (len(architecture.expert_layers), moe.experts, moe.top_k) if moe else (0, 0, 0)
    device: Any = open_device(budgeted=options.device_memory is not None)
    dtype, memories = jnp.dtype(options.dtype), Memories.of(device)
    backend = choose_backend(device.platform, generation_of(device), architecture, dtype)
    if device.platform == "gpu" and architecture.moe:
        backend = working_miss_copy(backend, memories)
    limits = memory_limits(device, options.device_memory, options.host_memory, options.resident_experts)
    return Target(dtype, backend, memories, limits, load_policy(options.paging_policy, *sizes))


def load_model(
    source: ModelSource, target: Target, job: JobDemand, options: ModelOptions, progress: Progress = no_progress
) -> Model:
    """Refuses a model that does not fit before it is downloaded, and a damaged one before it is read."""
    described = target.describe(source.architecture, job)
    check_pinned_limit(target.backend.platform, described.plan.host_bytes)
    weights = RandomWeights(source.architecture, target.dtype) if options.random_weights else source.open_checkpoint()
    if weights.architecture != source.architecture:
        described = target.describe(weights.architecture, job)
    return load_weights(described, weights, progress)
