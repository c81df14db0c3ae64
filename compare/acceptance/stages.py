"""The stages of an acceptance run, the most telling first."""

import dataclasses
import importlib
from pathlib import Path
from typing import Any, NamedTuple

from ...models.machine.device import configure_jax
from ...models.machine.hardware import Hardware

STAGE_SECONDS = 900


class Setting(NamedTuple):
    """What every stage is given."""

    hardware: Hardware
    free_host: int  # Bytes, when the run first began.
    folder: Path

    @property
    def on_cpu(self) -> bool:
        return self.hardware.platform == "cpu"


@dataclasses.dataclass
class StageOutcome:
    """A stage has passed if it has no `problems`."""

    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    problems: list[str] = dataclasses.field(default_factory=list)

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            self.problems.append(problem)


class Stage(NamedTuple):
    name: str
    function: str  # `module.function` in this package. Only the stage's own process imports it, and its libraries.
    arguments: tuple[str, ...] = ()
    needs_gpu: bool = False
    needs_program: str | None = None

    def run(self, setting: Setting) -> StageOutcome:
        configure_jax()
        module, _, function = self.function.partition(".")
        return getattr(importlib.import_module(f".{module}", __package__), function)(setting, *self.arguments)


SERVING_SIDES = ("resident", "paged", "static_offload", "xla")
TUNING_SIDES = ("resident", "paged", "xla")

STAGES = (
    Stage("pinned_memory", "memory.pinned_memory", needs_gpu=True),
    Stage("kernels", "values.kernels"),
    Stage("residencies", "values.residencies"),
    Stage("fine_tuning", "tuning.five_steps"),
    Stage("paged_qwen3", "memory.paged_qwen3"),
    Stage("server_burst", "serving.burst"),
    Stage("gemma_31b_start", "memory.gemma_start"),
    *(Stage(f"serving_{side}", "serving.rates", (side,)) for side in SERVING_SIDES),
    *(Stage(f"fine_tuning_{side}", "tuning.rates", (side,)) for side in TUNING_SIDES),
    Stage("sanitizer", "values.sanitizer", needs_gpu=True, needs_program="compute-sanitizer"),
)
