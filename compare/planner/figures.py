"""A deployment's figures under one routing, in the fields of a measured result."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...models.deployment import Deployment
from ..bench.repeats import pool
from ..flops import training_flops
from ..latency import peaks_of, summarise
from ..results import Point, Training
from ..workloads import Finetuning, Serving
from .layers import no_costs
from .meshes import usable
from .roofline import Column, Roofline, seconds
from .routing import RoutingModel
from .serving_step import ServingStep
from .settings import Settings
from .simulation import Requests, Run, simulate
from .steady import Carried, Steady, estimated_rate

_ENOUGH_REQUESTS = 24  # A smaller workload is simulated for several of its repeats, whose arrivals differ.
# A fit's range for each of these holds for the figures whose names have that part.
_RANGE_OF = {"ttft": "ttft", "tpot": "tpot", "itl": "tpot", "throughput": "throughput", "per_s": "throughput"}


class Served(NamedTuple):
    point: Point
    run: Run  # The first repeat's.
    split: int  # Of `Server.splits`.


class Server:
    """The engine moves between splits as it runs, which keeps it near the best fixed one."""

    def __init__(
        self, deployment: Deployment, roofline: Roofline, routing: RoutingModel, workload: Serving, settings: Settings
    ) -> None:
        self.splits, self._workload, self._steady = usable(deployment, workload, settings), workload, settings.steady
        self._step: Callable[[int], ServingStep] = functools.cache(
            lambda split: settings.program.step(self.splits[split], roofline, routing)
        )
        self._load: Callable[[int], Steady] = functools.cache(lambda split: Steady(self._step(split), workload))

    def at(self, rate: float, split: int | None = None) -> Served:
        """By default at the split with the least latency. A lasting rate takes one that keeps the target first."""
        served = self._quickest(rate) if split is None else self._at(rate, split)
        if not self._lasts(rate):
            return served
        # A lasting rate's point is made of a sample of the requests, and its peaks need them all.
        return served._replace(point=served.point.model_copy(update=peaks_of(served.run.timings(), 0)))

    def _at(self, rate: float, split: int) -> Served:
        return self._served(self._load(split).at(rate), split) if self._lasts(rate) else self._burst(rate, split)

    def _quickest(self, rate: float) -> Served:
        tried = [self._at(rate, 0)]
        while len(tried) < len(self.splits) and self._lacks_kv(tried[-1], rate):
            tried.append(self._at(rate, len(tried)))
        if not self._lasts(rate):
            return min(tried, key=lambda one: one.point.mean_e2el_ms or 0)

        def order(one: Served) -> tuple[bool, bool, float]:
            return not one.point.keeps_up(), one.point.strain(self._workload.goodput) > 1, one.point.mean_e2el_ms or 0

        if any(min(map(order, tried))[:2]):  # The capacity is that of this split, and the two must agree.
            tried.append(self._at(rate, self._best_split(self._workload)))
        return min(tried, key=order)

    def is_full(self, served: Served, rate: float) -> bool:
        """Whether the machine, and not the rate, sets the throughput."""
        if self._lasts(rate):
            return not served.point.keeps_up()
        return rate == math.inf or served.run.short_of is not None

    def alone(self) -> Point:
        return self._load(0).alone

    def peak(self, split: int | None = None) -> Served:
        split = self._best_split(self._workload.without_target()) if split is None else split
        return self._served(self._load(split).peak, split)

    def within_target(self, split: int | None = None) -> Served | None:
        split = self._best_split(self._workload) if split is None else split
        return (carried := self._load(split).within_target) and self._served(carried, split)

    def _best_split(self, workload: Serving) -> int:
        splits = range(len(self.splits))
        return max(splits, key=lambda split: estimated_rate(self._step(split), workload)) if splits[1:] else 0

    def _lasts(self, rate: float) -> bool:
        return self._steady and rate < math.inf

    def _lacks_kv(self, served: Served, rate: float) -> bool:
        overloaded = self._lasts(rate) and rate >= self._load(served.split).most_rate
        return overloaded or served.run.short_of == "KV cache" or served.run.preemptions > 0

    def _burst(self, rate: float, split: int) -> Served:
        workload = self._workload
        repeats = 1 if rate == math.inf else min(workload.repeats, -(-_ENOUGH_REQUESTS // workload.num_prompts))
        runs = [simulate(self._step(split), Requests.of(workload, rate, repeat)) for repeat in range(repeats)]
        points = [_with_paging(summarise(run.timings(), rate, workload.goodput), run) for run in runs]
        point = points[0] if repeats == 1 else pool(points).model_copy(update={"intervals": {}, "repeats": ()})
        return Served(point, runs[0], split)

    @staticmethod
    def _served(carried: Carried, split: int) -> Served:
        return Served(_with_paging(*carried), carried.run, split)


def _with_paging(point: Point, run: Run) -> Point:
    if not (deployment := run.step.deployment).plan.paged:
        missing = deployment.architecture.moe and 0.0
        return point.model_copy(update={"expert_miss_rate": missing, "expert_bytes_copied": 0})
    total = sum(run.costs.values(), no_costs()).sum(0).tolist()
    copied = total[Column.COPIED] * (point.completed or 0) / len(run.jobs)
    missing = total[Column.MISSES] / total[Column.NEEDED] if total[Column.NEEDED] else None
    return point.model_copy(update={"expert_miss_rate": missing, "expert_bytes_copied": round(copied)})


def train(deployment: Deployment, roofline: Roofline, costs: np.ndarray, workload: Finetuning) -> Training:
    """From a step's `costs`."""
    time, layout = seconds(costs), deployment.layout
    rate = workload.step_tokens / time
    flops = rate * training_flops(layout.architecture, workload.recipe(), workload.sequence_tokens)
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


def with_errors[F: (Point, Training)](figures: F, ranges: Mapping[str, Sequence[float]], full: bool = True) -> F:
    """`figures`, with a fit's `ranges`. Unless the machine is `full`, its clients set its throughput."""
    factors = {
        part: ranges[name] for part, name in _RANGE_OF.items() if name in ranges and (full or name != "throughput")
    }
    factors |= {part: [1 / factor for factor in ranges["throughput"][::-1]] for part in ("hours", "step_time")}
    intervals = {
        name: (value * low, value * high)
        for name, value in figures
        for part, (low, high) in factors.items()
        if part in name and isinstance(value, float)
    }
    return figures.model_copy(update={"intervals": intervals})
