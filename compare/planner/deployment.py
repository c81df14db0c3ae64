"""A model laid out on a platform by the product's own memory planning, with no device and no weights."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...common.errors import UserError
from ...kernels.backend import Backend
from ...models.architecture import Architecture
from ...models.loading.load import Target
from ...models.machine.backends import choose_backend
from ...models.model import Model
from ...models.parallel.layout import Layout
from ...models.parallel.mesh import MeshShape
from ...models.parallel.spreading import memories_on
from ...paging.budget import Limits, MemoryPlan
from ...paging.policies.base import Policy
from ...paging.policies.names import load_policy
from ...serve.memory.limits import EngineLimits, plan_engine
from ...serve.memory.splits import model_at
from ...train.memory import training_demand, training_target
from ..platforms import Platform
from ..workloads import Finetuning, Serving, Workload
from .settings import Settings


@dataclasses.dataclass(frozen=True)
class Deployment:
    """`plan` is that of one device, and `limits` are those of one rank."""

    layout: Layout
    dtype: np.dtype
    backend: Backend
    policy: Policy
    plan: MemoryPlan
    limits: EngineLimits | None = None  # None for fine-tuning.
    splits: tuple["Deployment", ...] = ()  # If the engine moves memory between slots and KV, each way to split it.

    @property
    def resident_share(self) -> float | None:
        return self.plan.slots / self.plan.demand.count if self.plan.demand.count else None


def budgets(platform: Platform, settings: Settings) -> Limits:
    options = settings.model
    pairs = (options.device_memory, platform.device_memory), (options.host_memory, platform.host_memory)
    device, host = (has if asked is None else min(asked, has) for asked, has in pairs)
    return Limits(device, host, options.resident_experts, platform.host_memory if platform.kind == "cpu" else None)


def describe(architecture: Architecture, target: Target, workload: Workload, settings: Settings) -> tuple[Model, Any]:
    """The model as `serve` or `finetune` would lay it out, and the engine's limits if it serves."""
    target = dataclasses.replace(
        target, policy=policy_of(architecture, settings), pack_experts=settings.model.pack_experts
    ).quantised(architecture, settings.model.expert_dtype)
    if isinstance(workload, Finetuning):
        recipe = workload.recipe()
        target = training_target(target, architecture, recipe.lora)
        return target.describe(architecture, training_demand(recipe, workload.max_length, target)), None
    length = settings.engine.max_model_len or workload.input_len + workload.output_len
    options = dataclasses.replace(settings.engine, max_model_len=length)
    return plan_engine(target, options, lambda target, job: target.describe(architecture, job))


def policy_of(architecture: Architecture, settings: Settings) -> Policy:
    return _load_policy(settings.model.paging_policy, *architecture.routing_sizes)


_load_policy = functools.cache(load_policy)


def deploy(
    architecture: Architecture, platform: Platform, workload: Workload, settings: Settings, mesh: MeshShape
) -> Deployment:
    """Raises the error that the real command would, if the model does not fit."""
    layout, dtype = Layout(architecture, mesh), jnp.dtype(settings.model.dtype)
    backend = choose_backend(platform.kind, platform.generation, layout.local, dtype)
    target = Target(dtype, backend, memories_on(mesh, None), budgets(platform, settings), mesh=mesh)
    model, engine = describe(architecture, target, workload, settings)
    whole = Deployment(layout, dtype, model.backend, policy_of(architecture, settings), model.plan, engine)
    if engine is None or len(engine.splits) == 1:
        return whole
    splits = (
        dataclasses.replace(whole, plan=model_at(model, engine, tokens).plan, limits=engine.at_split(tokens))
        for tokens in engine.splits
    )
    return dataclasses.replace(whole, splits=tuple(splits))


def check_request(architecture: Architecture, workload: Workload, settings: Settings) -> None:
    """Refuses what no machine could run, which is the user's mistake and no verdict on a platform."""
    limits = {"the model": architecture.max_positions}
    if isinstance(workload, Serving):
        engine, what, length = settings.engine, "A request", workload.input_len + workload.output_len
        limits |= {"--max_model_len": engine.max_model_len, "--kv_cache_tokens": engine.kv_cache_tokens}
        if (engine.max_model_len or 0) > architecture.max_positions:
            raise UserError(
                f"--max_model_len is {engine.max_model_len}, but the model has {architecture.max_positions} positions"
            )
    else:
        what, length = "A sequence", workload.max_length
        workload.recipe().lora.all_adapted(architecture)
    for name, limit in limits.items():
        if limit and limit < length:
            raise UserError(f"{what} has {length:,} tokens, but {name} allows {limit:,}; shorten the workload")
    if settings.model.expert_dtype and architecture.moe is None:
        raise UserError("This model has no experts to quantise; leave out --expert_dtype")
    if (share := settings.model.resident_experts) is not None and not 0 <= share <= 1:
        raise UserError(f"--resident_experts={share:g} is not a fraction: use a value above 0 and at most 1")
    policy_of(architecture, settings)
