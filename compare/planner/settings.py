"""What a prediction is made under: an engine, and the options of the commands that it predicts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from ...common.options import declared
from ...models.architecture import Architecture
from ...models.loading.options import ModelOptions
from ...models.weights.source import ModelSource
from ...serve.memory.limits import EngineOptions
from ..platforms import Platform
from ..workloads import Serving, Workload
from .engines import OURS, PROGRAMS, Program, program_named

_OPTIONS = [pair for options in (ModelOptions, EngineOptions) for pair in declared(options)]
DEFAULT_FLAGS = {field.name: field.default for field, _ in _OPTIONS}
SIZE_FLAGS = [field.name for field, option in _OPTIONS if option.size]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Attributes:
    model: Its budgets default to the platform's memory, and its mesh to the one that is predicted to be fastest.
    engine: For serving. `max_model_len` defaults to the length of a request, as in `bench`.
    trace: A routing trace of the model, to use instead of the range from uniform to Granite-like routing.
    compile: Also reads the memory from the platform's compiler, which takes minutes.
    ranges: Without them, a model with experts takes half the time.
    program: The engine whose speed is predicted.
    steady: A rate goes on without end. Otherwise it lasts for the workload's `num_prompts`, as in `bench`.
    tuned: Chooses `max_num_seqs` to carry the most within the latency target.
    given: The flags that the user set. The others may be chosen for them.
    """

    model: ModelOptions = dataclasses.field(default_factory=ModelOptions)
    engine: EngineOptions = dataclasses.field(default_factory=EngineOptions)
    trace: str | None = None
    compile: bool = False
    ranges: bool = True
    program: Program = PROGRAMS[OURS]
    steady: bool = True
    tuned: bool = False
    given: tuple[str, ...] = ()

    @classmethod
    def of_flags(cls, values: Mapping[str, Any], trace: str | None = None, ranges: bool = True, **more: Any) -> Self:
        """From a result's `settings`, and `more` flags. Those that `plan` lacks are left out."""
        given = {name: value for name, value in {**values, **more}.items() if value is not None}
        program = program_named(given.get("engine", OURS))
        return cls(trace=trace, ranges=ranges, program=program, given=tuple(sorted(given))).changed(**given)

    def changed(self, **flags: Any) -> Self:
        def own[Options: (ModelOptions, EngineOptions)](options: Options) -> Options:
            return dataclasses.replace(options, **{name: flags[name] for name in vars(options) if name in flags})

        return dataclasses.replace(self, model=own(self.model), engine=own(self.engine))

    def architecture(self, source: ModelSource, workload: Workload) -> Architecture:
        """With a drafting layer, if `serve` would load one."""
        return (self.engine.served(source) if isinstance(workload, Serving) else source).architecture

    def lasts(self, workload: Serving) -> bool:
        """Whether it has a rate that goes on without end. A burst is over after its `num_prompts`."""
        return self.steady and workload.request_rates[0] < math.inf

    def on(self, platform: Platform) -> Self:
        """With the engine's own defaults there, for the flags that the user did not give or that a fix has cleared."""
        defaults, flags = self.program.flags.get(platform.kind, {}), vars(self.model) | vars(self.engine)
        unset = [name for name in defaults if name not in self.given or flags[name] is None]
        return self.changed(**{name: defaults[name] for name in unset})
