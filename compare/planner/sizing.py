"""Which platform carries a load, or does a fine-tuning job, for the least money."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.progress import Progress, no_progress
from ...models.weights.source import ModelSource
from ..platforms import Platform
from ..prices import MONTH_HOURS
from ..results import Point, Result
from ..wording import number
from ..workloads import LatencyTarget, Serving, Workload
from .commands import command_for
from .predict import predict
from .prediction import Calibration, Prediction
from .settings import Settings
from .steady import BEYOND_ANY


@dataclasses.dataclass(frozen=True)
class Option:
    """One platform's answer. If it cannot do the work, there is only `why_not`.

    Attributes:
      rate_per_machine: The most requests a second that one machine carries within the target.
      hours: Of a fine-tuning job.
      machines_range, hours_range: From the errors of the engine's fit, if it has one.
    """

    platform: Platform
    why_not: str | None = None
    machines: int | None = None
    machines_range: tuple[int, int] | None = None
    rate_per_machine: float | None = None
    hours: float | None = None
    hours_range: tuple[float, float] | None = None
    mesh: str | None = None
    format: str | None = None
    resident_experts: float | None = None
    limit: str | None = None
    command: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def cost(self) -> float | None:
        """Of a month's serving, or of the job."""
        price = self.platform.price_per_hour
        return price * self.machines * (self.hours or MONTH_HOURS) if price and self.machines else None

    def to_dict(self) -> dict[str, Any]:
        costs = {"monthly_cost": None if self.hours else self.cost, "job_cost": self.cost if self.hours else None}
        price = {name: getattr(self.platform, name) for name in ("price_per_hour", "provider", "price_date")}
        return vars(self) | {"platform": self.platform.name} | costs | price


def machines_for(rate: float, each: float) -> int:
    return max(math.ceil(rate / each - 1e-9), 1)


def size(
    source: ModelSource,
    platforms: Sequence[Platform],
    workload: Workload,
    settings: Settings,
    calibrations: Mapping[str, Calibration] | None = None,
    progress: Progress = no_progress,
) -> list[Option]:
    """Cheapest first, then those with no price, then those that cannot. Serving is at the workload's highest rate."""
    rate = None
    if isinstance(workload, Serving):  # A machine is tried at its limit, where only its capacity takes time to find.
        rate, workload = workload.request_rates[-1], workload.model_copy(update={"request_rates": (BEYOND_ANY,)})
    settings = dataclasses.replace(
        settings, tuned=True, steady=True, ranges=not settings.program.is_ours, compile=False
    )

    def option(platform: Platform) -> Option:
        if refusal := settings.program.refusal(platform, workload):
            return Option(platform, refusal)
        calibration = (calibrations or {}).get(platform.name)
        return option_of(predict(source, platform, workload, settings, calibration), settings, rate)

    options = []
    for platform in platforms:
        options.append(option(platform))
        progress("Sizing", len(options), len(platforms))
    return sorted(options, key=lambda one: (one.why_not is not None, one.cost or math.inf, one.machines or 0))


def option_of(prediction: Prediction, settings: Settings, rate: float | None = None) -> Option:
    """`rate` is by default the workload's highest."""
    if (result := prediction.result) is None:
        return Option(prediction.platform, f"It does not fit. {prediction.why_not}")
    option = Option(
        prediction.platform,
        machines=1,
        mesh=prediction.mesh,
        format=_format(result),
        resident_experts=prediction.resident_experts,
        limit=prediction.limited_by,
        command=command_for(result, settings.program, prediction.platform.kind),
        notes=result.notes,
    )
    if result.training:
        return dataclasses.replace(
            option, hours=result.training.hours, hours_range=result.training.intervals.get("hours")
        )
    assert result.capacity is not None and isinstance(result.workload, Serving)
    target, rate = result.workload.goodput, rate or result.workload.request_rates[-1]
    if (most := result.capacity.within_target) is None:
        return Option(prediction.platform, f"It misses the target: {missed(result.capacity.alone, target)}")
    assert most.request_throughput is not None
    ends = most.intervals.get("request_throughput")
    return dataclasses.replace(
        option,
        machines=machines_for(rate, most.request_throughput),
        machines_range=ends and (machines_for(rate, ends[1]), machines_for(rate, ends[0])),
        rate_per_machine=most.request_throughput,
        limit=", ".join(filter(None, [_tightest(most, result.capacity.peak, target), prediction.limited_by])),
    )


def missed(alone: Point, target: LatencyTarget) -> str:
    """Why no load keeps the target, from the figures of one request."""
    over = {
        name: ms for name, limit in target.limits.items() if (ms := getattr(alone, f"median_{name}_ms") or 0) > limit
    }
    if not over:
        return "one request alone keeps it, but even a light load does not"
    return "one request alone has a " + " and a ".join(
        f"{name.upper()} of {number(ms)} ms" for name, ms in over.items()
    )


def _tightest(most: Point, peak: Point, target: LatencyTarget) -> str | None:
    """The latency that keeps a machine below its peak."""
    if (most.request_throughput or 0) > 0.9 * (peak.request_throughput or 0):
        return None
    strains = {name: most.strain(LatencyTarget(**{name: limit})) for name, limit in target.limits.items()}
    return max(strains, key=strains.__getitem__).upper()


def _format(result: Result) -> str:
    experts, weights = result.resolved["expert_format"], result.resolved["weight_formats"]
    return weights or str(result.conditions.dtype) + f", {experts} experts" * bool(experts)
