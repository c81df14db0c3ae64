"""What the planner answers. Sizes are in bytes."""

import dataclasses
from typing import Any, Self

import numpy as np

from ...models.deployment import Deployment
from ...paging.stream.training import divide_slots
from ..platforms import Platform
from ..results import Result
from ..workloads import Finetuning, Workload
from .engines import Fit, Program
from .layers import Part
from .roofline import SECONDS, WAITS, Column, Efficiency, seconds

FORMAT, VERSION = "pagedmoe-plan", 1


@dataclasses.dataclass(frozen=True)
class Memory:
    """In bytes, on each device but for the last."""

    kind: str  # `predicted` or `compiled`.
    device: int  # The sum of the next five.
    weights: int  # All but the experts.
    experts: int
    kv: int
    optimiser: int  # What is trained, in float32, and Adam's moments.
    temporaries: int
    reserved: int  # What the real command sets aside, and checks against its budget.
    host: int  # The pool of experts, for all devices.

    @classmethod
    def planned(cls, deployment: Deployment, workload: Workload) -> Self:
        plan, demand, experts = deployment.plan, deployment.plan.demand, deployment.plan.slot_bytes
        if isinstance(workload, Finetuning) and plan.paged:  # Each layer keeps as many, so some slots go unused.
            kept, wave = divide_slots(plan)
            experts = (kept * demand.layers + 2 * wave) * demand.expert_bytes
        parts = demand.weights + demand.raw_bytes, experts, demand.kv, demand.optimiser, demand.scratch
        return cls("predicted", sum(parts), *parts, reserved=plan.device_bytes, host=plan.host_bytes)


@dataclasses.dataclass(frozen=True)
class CompiledStep(Memory):
    """For serving on a GPU, the last two are counted in the step of one token; see `launches.py`."""

    decode_launches: int | None = None
    host_waits: int | None = None


@dataclasses.dataclass(frozen=True)
class Phase:
    """The steps of one kind, on the busiest device. All but the first two fields are shares."""

    steps: int
    step_seconds: float  # The mean.
    mfu: float  # Of peak arithmetic, spent on real tokens.
    bandwidth_share: float  # Of peak memory bandwidth.
    tile_fill: float  # Of the arithmetic issued, what is not padding.
    wave_efficiency: float  # Of the units' turns in a kernel's waves, those that have a tile.
    occupancy: float  # Of the units, those that get any of a kernel's tiles; the mean over time.
    waits: dict[str, float]  # Of the time, by what it waits for.
    parts: dict[str, float]  # Of the time, by kernel.

    @classmethod
    def of(cls, costs: np.ndarray, steps: int, platform: Platform, dtype: Any) -> Self:
        total, time = costs.sum(0).tolist(), seconds(costs)
        return cls(
            steps=steps,
            step_seconds=time / steps,
            mfu=total[Column.FLOPS] / time / platform.peak_flops(dtype),
            bandwidth_share=total[Column.BYTES] / time / platform.memory_bandwidth,
            tile_fill=total[Column.FLOPS] / total[Column.TILE_FLOPS],
            wave_efficiency=total[Column.TILE_FLOPS] / total[Column.WAVE_FLOPS],
            occupancy=total[Column.OCCUPIED] / total[Column.BUSY],
            waits={name: part / time for name, part in zip(WAITS, total[SECONDS], strict=True)},
            parts={part.name.lower(): seconds(costs[part]) / time for part in Part},
        )


@dataclasses.dataclass(frozen=True)
class FittedRow:
    """A figure that calibration used, and what the calibrated model gives for it."""

    result: str  # Its kind, model, workload and platform.
    figure: str
    observed: float
    predicted: float

    @property
    def error(self) -> float:
        return self.predicted / self.observed - 1


@dataclasses.dataclass(frozen=True)
class Calibration:
    """With no `rows`, the efficiencies are those of the engine's `fit`, or else assumed."""

    efficiency: Efficiency
    rows: tuple[FittedRow, ...] = ()
    used: tuple[Result, ...] = ()
    left_out: tuple[str, ...] = ()  # Each result that was not used, and why.
    fit: Fit | None = None

    @classmethod
    def of(cls, program: Program, platform: Platform) -> Self:
        """Before any result of the user's."""
        return cls(program.efficiency(platform.kind), fit=program.fit(platform.kind))

    @property
    def error(self) -> float | None:
        """The median over the rows that were fitted. Other workloads err by more."""
        return float(np.median([abs(row.error) for row in self.rows])) if self.rows else None

    def __str__(self) -> str:
        if self.error is None:
            return f"fitted to {self.fit.runs}" if self.fit else "not calibrated: the efficiencies are assumed"
        names = "; ".join(dict.fromkeys(row.result for row in self.rows))
        return f"calibrated on {len(self.rows)} figures, which it fits with a median error of {self.error:.0%}: {names}"


@dataclasses.dataclass(frozen=True)
class Prediction:
    """If the model does not fit, there is only `why_not`.

    Attributes:
      result: With Granite-like or traced routing. Its intervals are the fit's, or reach to uniform routing.
      mesh_speeds: Each mesh that fits, fastest first, with its estimated speed as a share of the fastest one's.
      resident_experts: The share that has a slot. None for a dense model.
      compiled: The memory as the platform's compiler gives it, if that was asked for.
      limited_by: What most time waits for, at the highest rate.
      short_of: What requests queued for, if not for time: `KV cache` or `lanes`.
      phases: `decode` and `prefill` at the highest rate, or `train`.
    """

    platform: Platform
    calibration: Calibration
    why_not: str | None = None
    result: Result | None = None
    mesh: str | None = None
    mesh_speeds: dict[str, float] = dataclasses.field(default_factory=dict)
    resident_experts: float | None = None
    routing: str | None = None
    memory: Memory | None = None
    compiled: CompiledStep | None = None
    limited_by: str | None = None
    short_of: str | None = None
    phases: dict[str, Phase] = dataclasses.field(default_factory=dict)

    @property
    def fits(self) -> bool:
        return self.why_not is None

    def dollars(self, hours: float) -> float | None:
        return self.platform.price_per_hour and self.platform.price_per_hour * hours

    def dollars_per_million(self, tokens_per_s: float | None) -> float | None:
        return self.dollars(1e6 / tokens_per_s / 3600) if tokens_per_s else None

    def to_dict(self) -> dict[str, Any]:
        """As `plan --json` prints it."""
        result, calibration = self.result, self.calibration
        cost: dict[str, Any] = {"price_per_hour": self.platform.price_per_hour, "price_date": self.platform.price_date}
        if result and result.training:
            cost["job"] = self.dollars(result.training.hours)
        elif result:
            cost["per_million_output_tokens"] = [self.dollars_per_million(p.output_throughput) for p in result.points]
        values = dataclasses.asdict(
            dataclasses.replace(self, result=None, calibration=Calibration(calibration.efficiency))
        )
        values["calibration"] = {
            "efficiency": dataclasses.asdict(calibration.efficiency),
            "rows": [dataclasses.asdict(row) | {"error": row.error} for row in calibration.rows],
            "median_error": calibration.error,
            "left_out": list(calibration.left_out),
            "fitted_to": calibration.fit and calibration.fit.runs,
        }
        values["result"] = result and result.model_dump(mode="json")
        return {"format": FORMAT, "version": VERSION, "kind": "predicted", "fits": self.fits, **values, "cost": cost}
