"""A workload on a platform, as the task and the machine that the product's own `plan` takes."""

import dataclasses

from ...common.errors import UserError
from ...models.architecture import Architecture
from ...models.deployment import Deployment
from ...models.loading.plan import check_formats, plan_on
from ...models.loading.task import Task
from ...models.parallel.mesh import MeshShape
from ...paging.policies.names import load_policy
from ...serve.memory.task import ServingTask
from ...train.task import TrainingTask
from ..platforms import Platform
from ..workloads import Finetuning, Serving, Workload
from .settings import Settings


def task_of(workload: Workload, settings: Settings) -> Task:
    """What `serve` or `finetune` would plan for."""
    if isinstance(workload, Finetuning):
        return TrainingTask(settings.model, workload.recipe(), workload.max_length)
    length = settings.engine.max_model_len or workload.input_len + workload.output_len
    return ServingTask(settings.model, dataclasses.replace(settings.engine, max_model_len=length))


def deploy(
    architecture: Architecture, platform: Platform, workload: Workload, settings: Settings, mesh: MeshShape
) -> Deployment:
    """Raises the error that the real command would, if the model does not fit."""
    return plan_on(architecture, platform.machine, task_of(workload, settings), mesh)


def check_request(architecture: Architecture, workload: Workload, settings: Settings) -> None:
    """Refuses what no machine could run, which is the user's mistake and no verdict on a platform."""
    limits = {"the model": architecture.max_positions}
    if isinstance(workload, Serving):
        engine, what, length = settings.engine, "A request", workload.input_len + workload.output_len
        limits |= {"--max_model_len": engine.max_model_len, "--kv_cache_tokens": engine.kv_cache_tokens}
        engine.length_for(architecture)
    else:
        what, length = "A sequence", workload.max_length
        workload.recipe().check(architecture, settings.model)
    for name, limit in limits.items():
        if limit and limit < length:
            raise UserError(f"{what} has {length:,} tokens, but {name} allows {limit:,}; shorten the workload")
    check_formats(architecture, settings.model)
    if (share := settings.model.resident_experts) is not None and not 0 <= share <= 1:
        raise UserError(f"--resident_experts={share:g} is not a fraction: use a value above 0 and at most 1")
    if share is not None and share < 1 and not settings.program.is_ours:
        raise UserError(f"{settings.program.title} is predicted with no paging; leave out --resident_experts")
    load_policy(settings.model.paging_policy, *architecture.without_drafter().routing_sizes)
