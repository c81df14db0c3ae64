"""What to change when a workload does not fit. Each change is tried before it is offered."""

import dataclasses
import math
from collections.abc import Iterator

import jax.numpy as jnp

from ...common.errors import UserError
from ...configs import config_names
from ...models.architecture import Architecture
from ...models.loading.plan import lossy_changes
from ...models.loading.task import Task
from ...models.model import weight_demand
from ...serve.memory.task import ServingTask
from ..platforms import Platform, read_platform
from ..workloads import Finetuning, Workload
from .deployment import check_request, deploy, task_of
from .meshes import candidates
from .settings import Settings

_MOST_PLATFORMS = 2  # Of each kind.
_LEAST_LENGTH = 128


def fixes(architecture: Architecture, platform: Platform, workload: Workload, settings: Settings) -> list[str]:
    """Each of these fits by itself."""
    found: dict[str, str] = {}
    for key, text, changed_workload, changed_settings in _changes(workload, settings):
        if key not in found and _fits(architecture, platform, changed_workload, changed_settings):
            found[key] = text
    free = _with_model(settings, device_memory=None, host_memory=None, resident_experts=None, mesh=None)
    dense = weight_demand(settings.model.applied_to(architecture), jnp.dtype(settings.model.dtype)).weights
    others = [read_platform(name) for name in config_names("platforms") if name not in (platform.name, "cpu")]
    others = [other for other in others if other.devices * other.device_memory > dense]
    others.sort(key=lambda other: (other.devices * other.device_memory, other.price_per_hour or math.inf))
    names: dict[str, list[str]] = {"tpu": [], "gpu": []}
    for other in others if not found else ():
        if len(names[other.kind]) < _MOST_PLATFORMS and _fits(architecture, other, workload, free):
            names[other.kind].append(other.name)

    def fits(task: Task) -> bool:
        engine = task.engine if isinstance(task, ServingTask) else settings.engine
        return _fits(architecture, platform, workload, dataclasses.replace(settings, model=task.options, engine=engine))

    changes = lossy_changes(architecture, task_of(workload, settings), fits)
    lossy = (f"use {flag}, which changes the answers a little" for flag, (_, it_fits) in changes.items() if it_fits)
    return [*found.values(), *(f"use --platform={' or '.join(kind)}" for kind in names.values() if kind), *lossy]


def _changes(workload: Workload, settings: Settings) -> Iterator[tuple[str, str, Workload, Settings]]:
    """Of those with one key, the mildest comes first."""
    model, engine = settings.model, settings.engine
    given = ("device_memory", "host_memory", "resident_experts", "mesh", "pack_experts")
    given = [name for name in given if getattr(model, name) is not None]
    for name in given:
        yield name, f"leave out --{name}", workload, _with_model(settings, **{name: None})
    if len(given) > 1:
        flags = " and ".join(f"--{name}" for name in given)
        yield "all", f"leave out {flags}", workload, _with_model(settings, **dict.fromkeys(given))
    if model.dtype != "bfloat16":
        yield "dtype", "use --dtype=bfloat16", workload, _with_model(settings, dtype="bfloat16")

    def shorter(name: str, value: int, least: int, **more: object) -> Iterator[tuple[str, str, Workload, Settings]]:
        while (value := value // 2) >= least:
            changed = workload.model_copy(update={name: value, **more})
            yield name, f"set the workload's {name} to {value}", changed, settings

    if isinstance(workload, Finetuning):
        if workload.recipe().micro_rows(workload.max_length) > 1:
            one = workload.model_copy(update={"micro_batch_size": 1})
            yield "micro_batch_size", "set the workload's micro_batch_size to 1", one, settings
        yield from shorter("max_length", workload.max_length, _LEAST_LENGTH, mean_length=None)
        yield from shorter("lora_rank", workload.lora_rank, 1)
        return
    for name in ("max_model_len", "kv_cache_tokens", "max_num_batched_tokens"):
        if getattr(engine, name) is not None:
            changed = dataclasses.replace(settings, engine=dataclasses.replace(engine, **{name: None}))
            yield name, f"leave out --{name}", workload, changed
    for count in (count for count in (16, 4, 1) if count < engine.max_num_seqs):
        changed = dataclasses.replace(settings, engine=dataclasses.replace(engine, max_num_seqs=count))
        yield "max_num_seqs", f"use --max_num_seqs={count}", workload, changed
    yield from shorter("input_len", workload.input_len, _LEAST_LENGTH)


def _with_model(settings: Settings, **changes: object) -> Settings:
    return dataclasses.replace(settings, model=dataclasses.replace(settings.model, **changes))


def _fits(architecture: Architecture, platform: Platform, workload: Workload, settings: Settings) -> bool:
    check_request(architecture, workload, settings)
    for mesh in candidates(architecture, platform, workload, settings):
        try:
            deploy(architecture, platform, workload, settings, mesh)
        except UserError:
            continue
        return True
    return False
