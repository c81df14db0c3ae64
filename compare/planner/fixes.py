"""What to change when a workload does not fit, or is too slow. Each change is tried before it is offered."""

import contextlib
import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Iterator

import jax.numpy as jnp

from ...common.errors import UserError
from ...common.sizes import format_size
from ...configs import config_names
from ...models.architecture import Architecture
from ...models.loading.plan import lossy_changes
from ...models.loading.task import Task
from ...models.machine.allocators import PINNED_MARGIN
from ...models.model import weight_demand
from ...models.weights.source import ModelSource
from ...serve.memory.task import ServingTask
from ..platforms import Platform, read_platform
from ..results import Result
from ..workloads import Finetuning, Serving, Workload
from .deployment import check_request, deploy, task_of
from .meshes import candidates, fitting
from .predict import predict
from .prediction import Calibration, Prediction
from .settings import Settings
from .sizing import machines_for

_MOST_PLATFORMS = 2  # Of each kind.
_LEAST_LENGTH = 128
_BUDGETS = "device_memory", "host_memory", "resident_experts", "mesh"


def fixes(architecture: Architecture, platform: Platform, workload: Workload, settings: Settings) -> list[str]:
    """Each of these fits by itself."""
    found: dict[str, str] = {}
    for key, text, changed_workload, changed_settings in _changes(platform, workload, settings):
        if key not in found and _fits(architecture, platform, changed_workload, changed_settings):
            found[key] = text
    free, freed = _without_budgets(settings)
    dense = weight_demand(settings.model.applied_to(architecture), jnp.dtype(settings.model.dtype)).weights
    if not found and (needed := _host_needed(architecture, platform, workload, settings)):
        found["host"] = (
            f"give the host {format_size(needed)} for the experts; it has {format_size(platform.host_memory)}"
        )
        with_disk = dataclasses.replace(platform, disk_bandwidth=1)
        if _fits(architecture, with_disk, workload, settings):
            found["disk"] = "give the platform its disk_bandwidth, so that experts are paged from disk"
    others = [other for other in _other_platforms(platform) if other.devices * other.device_memory > dense]
    others.sort(key=lambda other: (other.devices * other.device_memory, other.price_per_hour or math.inf))
    names: dict[str, list[str]] = {"tpu": [], "gpu": []}
    for other in others if not found else ():
        if len(names[other.kind]) < _MOST_PLATFORMS and _fits(architecture, other, workload, free):
            names[other.kind].append(other.name)

    def fits(task: Task) -> bool:
        return _fits(architecture, platform, workload, _with_task(settings, task))

    lossy = _lossy(architecture, workload, settings, fits)
    return [*found.values(), *(f"use --platform={' or '.join(kind)}{freed}" for kind in names.values() if kind), *lossy]


def speed_fixes(source: ModelSource, prediction: Prediction, settings: Settings) -> list[str]:
    """Nothing if the workload's lightest load is carried within its target. Each of these carries it."""
    platform, result = prediction.platform, prediction.result
    if result is None or not isinstance(result.workload, Serving) or carries(result):
        return []
    workload = result.workload.model_copy(update={"request_rates": result.workload.request_rates[:1]})
    settings = dataclasses.replace(settings, ranges=False, compile=False)

    def works(platform: Platform, settings: Settings, calibration: Calibration | None = None) -> bool:
        if settings.program.refusal(platform, workload):
            return False
        return bool((tried := predict(source, platform, workload, settings, calibration).result) and carries(tried))

    found, most = [], result.capacity and result.capacity.within_target
    if most and most.request_throughput and (rate := workload.request_rates[0]) < math.inf:
        found.append(f"share the load among {max(machines_for(rate, most.request_throughput), 2)} such machines")
    architecture = settings.architecture(source, workload)
    if result.resolved["disk_bytes"] and (needed := _host_needed(architecture, platform, workload, settings)):
        sizes = (x for x in (needed, 2 * needed) if works(dataclasses.replace(platform, host_memory=x), settings))
        found += [f"give the host {format_size(size)}" for size in itertools.islice(sizes, 1)]
    free, freed = _without_budgets(settings)
    if freed and works(platform, free, prediction.calibration):
        found.append(freed.replace(" without", "leave out"))
    others = sorted(_other_platforms(platform), key=lambda other: other.price_per_hour or math.inf)
    faster = (x for x in others if x.devices * x.memory_bandwidth > platform.devices * platform.memory_bandwidth)
    if names := list(itertools.islice((other.name for other in faster if works(other, free)), _MOST_PLATFORMS)):
        found.append(f"use --platform={' or '.join(names)}{freed}; --platform=all ranks them all")

    def helps(task: Task) -> bool:
        return works(platform, _with_task(settings, task), prediction.calibration)

    return [*found, *_lossy(architecture, workload, settings, helps)]


def carries(result: Result) -> bool:
    """Whether the lightest load of a serving result keeps its target, with no queue that grows."""
    assert isinstance(result.workload, Serving)
    point = result.points[0]
    return point.strain(result.workload.goodput) <= 1 and not result.is_overloaded(point)


def _lossy(
    architecture: Architecture, workload: Workload, settings: Settings, works: Callable[[Task], bool]
) -> list[str]:
    changes = lossy_changes(architecture, task_of(workload, settings), works)
    return [f"use {flag}, which changes the answers a little" for flag, (_, it_works) in changes.items() if it_works]


def _with_task(settings: Settings, task: Task) -> Settings:
    engine = task.engine if isinstance(task, ServingTask) else settings.engine
    return dataclasses.replace(settings, model=task.options, engine=engine)


def _without_budgets(settings: Settings) -> tuple[Settings, str]:
    """For another platform, and the words that say so."""
    flags = " and ".join(f"--{name}" for name in _BUDGETS if getattr(settings.model, name) is not None)
    return _with_model(settings, **dict.fromkeys(_BUDGETS)), flags and f" without {flags}"


def _other_platforms(platform: Platform) -> list[Platform]:
    """Without those that differ only in their host."""
    provided = (read_platform(name) for name in config_names("platforms") if name != "cpu")
    return [other for other in provided if (other.device, other.devices) != (platform.device, platform.devices)]


def _host_needed(architecture: Architecture, platform: Platform, workload: Workload, settings: Settings) -> int | None:
    """The least with which no disk is needed, if the host's memory is all that is short."""
    roomy, settings = dataclasses.replace(platform, host_memory=sys.maxsize, disk_bandwidth=0), settings.on(platform)
    meshes, sizes = candidates(architecture, roomy, workload, settings), set[int]()
    for packed in {settings.model.pack_experts, settings.model.pack_experts is not False}:  # A short host packs them.
        with contextlib.suppress(UserError):
            found = fitting(architecture, roomy, workload, _with_model(settings, pack_experts=packed), meshes)
            sizes |= {one.plan.host_bytes + one.mesh.devices * PINNED_MARGIN for one in found}
    tried = (dataclasses.replace(roomy, host_memory=size) for size in sorted(sizes) if platform.kind != "cpu")
    return next((one.host_memory for one in tried if _fits(architecture, one, workload, settings)), None)


def _changes(
    platform: Platform, workload: Workload, settings: Settings
) -> Iterator[tuple[str, str, Workload, Settings]]:
    """Of those with one key, the mildest comes first."""
    model, engine = settings.model, settings.engine
    given = [name for name in (*_BUDGETS, "pack_experts") if getattr(model, name) is not None]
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
            yield name, f"set {name} to {value}", changed, settings

    if isinstance(workload, Finetuning):
        if workload.recipe().micro_rows(workload.max_length) > 1:
            one = workload.model_copy(update={"micro_batch_size": 1})
            yield "micro_batch_size", "set micro_batch_size to 1", one, settings
        yield from shorter("max_length", workload.max_length, _LEAST_LENGTH, mean_length=None)
        size = "block_layers" if workload.recipe().tunes_weights else "lora_rank"
        yield from shorter(size, getattr(workload, size), 1)
        return
    for name in ("max_model_len", "kv_cache_tokens", "max_num_batched_tokens"):
        if getattr(engine, name) is not None:
            changed = dataclasses.replace(settings, engine=dataclasses.replace(engine, **{name: None}))
            yield name, f"leave out --{name}", workload, changed
    asked = dataclasses.replace(settings, given=(*settings.given, "max_num_seqs"))  # Or an engine's default wins.
    for count in (count for count in (256, 64, 16, 4, 1) if count < settings.on(platform).engine.max_num_seqs):
        yield "max_num_seqs", f"use --max_num_seqs={count}", workload, asked.changed(max_num_seqs=count)
    yield from shorter("input_len", workload.input_len, _LEAST_LENGTH)


def _with_model(settings: Settings, **changes: object) -> Settings:
    return dataclasses.replace(settings, model=dataclasses.replace(settings.model, **changes))


def _fits(architecture: Architecture, platform: Platform, workload: Workload, settings: Settings) -> bool:
    if settings.program.refusal(platform, workload):
        return False
    settings = settings.on(platform)
    check_request(architecture, workload, settings)
    for mesh in candidates(architecture, platform, workload, settings):
        try:
            deploy(architecture, platform, workload, settings, mesh)
        except UserError:
            continue
        return True
    return False
