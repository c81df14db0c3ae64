"""From a model, a platform and a workload to a `Prediction`."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

from ...common.errors import DoesNotFit, UserError
from ...models.deployment import Deployment
from ...models.loading.plan import smaller_formats
from ...models.weights.source import ModelSource
from ...paging.trace import read_trace
from ..platforms import Platform
from ..resolved import resolved
from ..results import Capacity, Conditions, Point, Result
from ..workloads import Finetuning, Serving, Workload
from .deployment import check_request, deploy, task_of
from .engines import Fit
from .figures import Served, Server, train, with_errors, with_range
from .meshes import before_tuning, candidates, fitting, ranked, tuned
from .prediction import Calibration, Memory, Phase, Prediction
from .roofline import WAITS, Roofline, seconds
from .routing import GRANITE_LIKE, UNIFORM, RoutingModel, Traced
from .settings import Settings
from .simulation import Run
from .steady import OVERLOAD_SECONDS, at_once
from .training_step import training_costs

_WORTH_SAYING = 1.1  # Of a gain in speed.


def predict(
    source: ModelSource,
    platform: Platform,
    workload: Workload,
    settings: Settings | None = None,
    calibration: Calibration | None = None,
) -> Prediction:
    """A model that does not fit is an answer. A request that no machine could run is a `UserError`."""
    settings = (settings or Settings()).on(platform)
    architecture = settings.architecture(source, workload)
    if refusal := settings.program.refusal(platform, workload):
        raise UserError(refusal)
    calibration = calibration or Calibration.of(settings.program, platform)
    check_request(architecture, workload, settings)
    if settings.tuned and isinstance(workload, Serving):
        settings = before_tuning(architecture, platform, workload, settings)
    routing, meshes = _routing(source, settings), candidates(architecture, platform, workload, settings)
    try:
        deployments = fitting(architecture, platform, workload, settings, meshes)
    except UserError as error:
        where = f"With --mesh={meshes[0]}, on each device: " if meshes[0].devices > 1 else ""
        if not settings.program.is_ours:  # The error's own advice is for a program that pages.
            return Prediction(platform, calibration, why_not=where + str(error).partition("; ")[0])
        offers = ""
        if isinstance(error, DoesNotFit):
            offers = smaller_formats(architecture, platform.machine, task_of(workload, settings), meshes[0])
        return Prediction(platform, calibration, why_not=f"{where}{error}{offers}")
    if settings.tuned and isinstance(workload, Serving):
        settings, deployments = tuned(architecture, deployments, platform, workload, settings, calibration.efficiency)
    speeds = ranked(deployments, platform, workload, settings, calibration.efficiency)
    deployment = speeds[0][0]
    roofline = Roofline(platform, deployment.dtype, calibration.efficiency)
    fit = calibration.fit if settings.ranges else None
    other = UNIFORM if settings.ranges and not fit and architecture.moe and routing is GRANITE_LIKE else None
    flags = dataclasses.asdict(dataclasses.replace(settings.model, model=source.name))
    fields: dict[str, Any]
    advice: list[str] = []
    if isinstance(workload, Finetuning):
        costs, short_of = training_costs(deployment, roofline, routing, workload), None
        training = train(deployment, roofline, costs, workload)
        if other:
            bound = train(deployment, roofline, training_costs(deployment, roofline, other, workload), workload)
            training = with_range(training, bound)
        elif fit:
            training = with_errors(training, fit.ranges)
        phase = Phase.of(costs, 1, platform, deployment.dtype)
        phases = {"train": dataclasses.replace(phase, steps=workload.steps, mfu=training.mfu)}
        conditions = Conditions.ours(settings.model.dtype, loss_mask=None if workload.data else "all")
        advice = _packing_advice(deployment, roofline, routing, workload, settings, seconds(costs))
        fields = {"training": training, "conditions": conditions, "settings": flags}
    else:
        server = Server(deployment, roofline, routing, workload, settings)
        bounds = other and Server(deployment, roofline, other, workload, settings)
        fields, (_, run, split) = _serving(server, bounds, fit, workload, settings)
        deployment = server.splits[split]
        short_of = run.short_of or (None if fields["points"][-1].keeps_up() else _full_of(run, workload, settings))
        phases = {
            name: Phase.of(run.costs[name], steps, platform, deployment.dtype)
            for name, steps in run.steps.items()
            if steps
        }
        conditions = Conditions.ours(settings.model.dtype, engine=settings.engine)
        fields |= {"conditions": conditions, "settings": flags | dataclasses.asdict(settings.engine)}
    memory, mesh = Memory.planned(deployment, workload), deployment.layout.shape
    result = Result(
        kind="predicted",
        model=source.name,
        platform=platform.name,
        device=platform.description or None,
        devices=mesh.devices,
        mesh=str(mesh),
        engine=settings.program.name,
        backend=str(deployment.backend) if settings.program.is_ours else None,
        resolved=resolved(deployment),
        workload=workload,
        peak_memory_bytes=memory.device + memory.host * (platform.kind == "cpu"),
        notes=(*_notes(deployment, platform, workload, settings, calibration), *advice),
        **fields,
    )
    compiled = None
    if settings.compile:
        from .compiled import compiled_memory

        compiled = compiled_memory(deployment, platform, workload)
    return Prediction(
        platform,
        calibration,
        result=result,
        mesh=str(mesh),
        mesh_speeds={str(one.layout.shape): speed for one, speed in speeds},
        resident_experts=deployment.resident_share,
        routing=routing.name if architecture.moe else None,
        memory=memory,
        compiled=compiled,
        limited_by=max(WAITS, key=lambda wait: sum(p.waits[wait] * p.steps * p.step_seconds for p in phases.values())),
        short_of=short_of,
        phases=phases,
    )


def _packing_advice(
    plain: Deployment, roofline: Roofline, routing: RoutingModel, workload: Finetuning, settings: Settings, step: float
) -> list[str]:
    """Off a GPU, fine-tuning packs experts unasked only to make them fit, but that can also spare a slow link."""
    may_pack = plain.format.name is None and settings.model.pack_experts is None
    if plain.plan.paged and may_pack and not workload.recipe().tunes_weights:
        with contextlib.suppress(UserError):
            asked = settings.changed(pack_experts=True)
            packed = deploy(plain.architecture, roofline.platform, workload, asked, plain.mesh)
            if (gain := step / seconds(training_costs(packed, roofline, routing, workload))) > _WORTH_SAYING:
                return [f"--pack_experts=on is predicted to be {gain:.2f} times as fast, and changes no result."]
    return []


def _serving(
    server: Server, bounds: Server | None, fit: Fit | None, workload: Serving, settings: Settings
) -> tuple[dict[str, Any], Served]:
    """A result's figures, and the run at the highest rate. Their ranges are the `fit`'s, or reach to the `bounds`."""

    def ranged(served: Served, again: Callable[[Server, int], Served | None], full: bool = True) -> Point:
        if fit:
            return with_errors(served.point, fit.ranges, full)
        bound = bounds and again(bounds, served.split)
        return with_range(served.point, bound.point) if bound else served.point

    served = {rate: server.at(rate) for rate in workload.request_rates}
    points = [
        ranged(one, lambda other, split, rate=rate: other.at(rate, split), server.is_full(one, rate))
        for rate, one in served.items()
    ]
    capacity = None
    if settings.steady:
        most = server.within_target()
        capacity = Capacity(
            alone=server.alone(),
            peak=ranged(server.peak(), Server.peak),
            within_target=most and ranged(most, Server.within_target),
        )
    return {"points": points, "capacity": capacity}, served[workload.request_rates[-1]]


def _full_of(run: Run, workload: Serving, settings: Settings) -> str | None:
    """What the queue of a machine that cannot keep up waits for."""
    if workload.max_concurrency or not settings.steady or workload.request_rates[-1] == math.inf:
        return None
    return "lanes" if at_once(run.step, workload) == run.step.ranks * run.step.limits.max_num_seqs else "KV cache"


def _routing(source: ModelSource, settings: Settings) -> RoutingModel:
    path, moe = settings.trace, source.architecture.moe
    if path is None:
        return GRANITE_LIKE
    if moe is None:
        raise UserError(f"{source.name} has no experts, so no routing trace is of it; leave out --trace")
    routing = _traced(path, os.path.getmtime(path) if os.path.exists(path) else 0)
    trace, sizes = routing.trace, source.architecture.routing_sizes
    if (found := (trace.layers, trace.experts, trace.top_k)) != sizes:
        shape = "{0} layers that choose {2} of {1} experts"
        raise UserError(
            f"The routing trace {path} has {shape.format(*found)}, but {source.name} has {shape.format(*sizes)}; "
            "record one of this model with --routing_trace"
        )
    if not any(step.decoding for step in trace.steps):
        raise UserError(f"The routing trace {path} has no decode steps; record longer answers")
    return routing


@functools.lru_cache(4)
def _traced(path: str, modified: float) -> Traced:
    return Traced(read_trace(path))


def _notes(
    deployment: Deployment, platform: Platform, workload: Workload, settings: Settings, calibration: Calibration
) -> tuple[str, ...]:
    notes = [f"The prediction is {calibration}."]
    if calibration.fit and platform.generation not in calibration.fit.generations:
        notes.append("On a generation of device that those runs lack, the error may be larger than the range.")
    if not settings.program.is_ours:
        notes.append(f"Memory is planned as pagedmoe would plan it, so {settings.program.title} may hold more or less.")
    elif platform.kind != "cpu" and not any(result.kind == "measured" for result in calibration.used):
        notes.append("Predicted speeds have not been validated against pagedmoe, but for one model on one H100.")
    if deployment.plan.on_disk:
        notes.append(f"The time of the host link includes the disk's, at {platform.disk_bandwidth / 1e9:g} GB/s.")
    known = calibration.fit or any(one.resolved.get("weight_formats") for one in calibration.used)
    if deployment.architecture.encodings and not known:
        notes.append("The cost of decoding quantised weights is not calibrated: no result that was used has any.")
    if settings.model.expert_placement:
        notes.append("Experts are taken to lie on the devices at random, whatever --expert_placement would gain.")
    if isinstance(workload, Serving):
        if settings.lasts(workload):
            notes.append(
                "A rate goes on without end. Where a machine cannot keep up, its TTFT grows, and a figure for it is "
                f"that of the first {OVERLOAD_SECONDS // 60} minutes."
            )
        if settings.engine.speculative_tokens:
            notes.append(
                "The speeds have neither the gain of accepted drafts, which depends on the text, nor the cost of "
                "checking drafts, so the real ones may be higher or lower."
            )
        if deployment.architecture.drafter:
            notes.append("Memory includes the drafting layer, and a step's time has one pass of it.")
    else:
        notes.append("The hours leave out compiling, evaluation and checkpoints.")
        if workload.data and not workload.mean_length:
            notes.append(f"The data is not read: each sequence is taken to train {workload.sequence_tokens:,} tokens.")
    return tuple(notes)
