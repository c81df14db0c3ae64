"""A deployment's figures under one routing, in the fields of a measured result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...models.deployment import Deployment
from ..bench.repeats import pool
from ..flops import training_flops
from ..latency import summarise
from ..results import Point, Training
from ..workloads import Finetuning, Serving
from .layers import no_costs
from .meshes import usable
from .roofline import Column, Roofline, seconds
from .routing import RoutingModel
from .serving_step import ServingStep
from .simulation import Run, simulate

_ENOUGH_REQUESTS = 24  # A smaller workload is simulated for several of its repeats, whose arrivals differ.


class Served(NamedTuple):
    point: Point
    run: Run  # The first repeat's.
    deployment: Deployment  # At the split that was used.


def serve(
    deployment: Deployment,
    roofline: Roofline,
    routing: RoutingModel,
    workload: Serving,
    rates: Sequence[float],
    like: Sequence[Served] | None = None,
) -> list[Served]:
    """Each rate gets the split with the least latency, or the one that it has in `like`.

    The engine moves between splits as it runs, which keeps it near the best fixed one.
    """
    splits = usable(deployment, workload)
    steps: dict[int, ServingStep] = {}

    def at(rate: float, index: int) -> Served:
        if index not in steps:
            steps[index] = ServingStep(splits[index], roofline, routing)
        return _serve(steps[index], roofline, workload, rate)

    if like is not None:
        return [at(rate, splits.index(other.deployment)) for rate, other in zip(rates, like, strict=True)]
    served = []
    for rate in rates:
        tried = [at(rate, 0)]
        while len(tried) < len(splits) and (tried[-1].run.short_of == "KV cache" or tried[-1].run.preemptions):
            tried.append(at(rate, len(tried)))
        served.append(min(tried, key=lambda one: one.point.mean_e2el_ms or 0))
    return served


def _serve(step: ServingStep, roofline: Roofline, workload: Serving, rate: float) -> Served:
    repeats = 1 if rate == math.inf else min(workload.repeats, -(-_ENOUGH_REQUESTS // workload.num_prompts))
    host = 0 if roofline.platform.kind == "cpu" else roofline.efficiency.step_seconds
    runs = [simulate(step, workload, workload.arrivals(rate, repeat), host) for repeat in range(repeats)]
    points = []
    for run in runs:
        total = sum(run.costs.values(), no_costs()).sum(0).tolist()
        paging = {
            "expert_miss_rate": total[Column.MISSES] / total[Column.NEEDED] if total[Column.NEEDED] else None,
            "expert_bytes_copied": round(total[Column.COPIED]),
        }
        points.append(summarise(run.timings, rate, workload.goodput).model_copy(update=paging))
    point = points[0] if repeats == 1 else pool(points).model_copy(update={"intervals": {}, "repeats": ()})
    return Served(point, runs[0], step.deployment)


def train(deployment: Deployment, roofline: Roofline, costs: np.ndarray, workload: Finetuning) -> Training:
    """From a step's `costs`."""
    time, layout = seconds(costs), deployment.layout
    rate = workload.step_tokens / time
    flops = rate * training_flops(layout.architecture, workload.recipe().lora, workload.sequence_tokens)
    return Training(
        tokens_per_s=rate,
        step_time_s=time,
        hours=workload.steps * time / 3600,
        model_flops_per_s=flops,
        mfu=flops / (roofline.peak * layout.shape.devices),
    )


def with_range[F: (Point, Training)](figures: F, other: F) -> F:
    """`figures`, with an interval for each one that is not the same in `other`."""
    pairs = {name: (value, getattr(other, name)) for name, value in figures if isinstance(value, float)}
    intervals = {name: tuple(sorted(pair)) for name, pair in pairs.items() if None not in pair and pair[0] != pair[1]}
    return figures.model_copy(update={"intervals": intervals})
