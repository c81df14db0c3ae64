"""A comparison's YAML file: a model, workloads, and the sides that run them."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat

from ...common.documents import Strict, find_document, one_or_many, read_yaml, validate
from ...common.errors import UserError
from ...common.places import expanded
from ...common.sizes import parse_size
from ...models.loading.options import ModelOptions
from ...serve.memory.limits import EngineOptions
from ..planner.engines import OURS, PROGRAMS, Program, program_named
from ..planner.settings import SIZE_FLAGS
from ..platforms import Platform, read_platform
from ..wording import file_name
from ..workloads import LatencyTarget, Load, Serving, Workload, read_workload, workload_from
from .study import Study, read_study

MOST_SIDES = 8

_Size = Annotated[int, pydantic.BeforeValidator(lambda size: parse_size(str(size))), pydantic.Field(ge=2**10)]
_Name = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
# The flags of `bench` that a side may set. None leaves one at its default.
_FLAGS = [
    field
    for options in (ModelOptions, EngineOptions)
    for field in dataclasses.fields(options)
    if field.name not in ("model", "routing_trace")
]
_types: dict[str, Any] = {flag.name: _Size if flag.name in SIZE_FLAGS else flag.type for flag in _FLAGS}
_fields: dict[str, Any] = {name: (kind | None, None) for name, kind in _types.items()}


class _Flags(pydantic.create_model("Settings", __base__=Strict, **_fields)):
    pass


class _SetupEntry(Strict):
    platform: _Name
    price_per_hour: PositiveFloat | None = None
    price_date: str | None = None
    provider: _Name | None = None
    engine: _Name | None = None
    settings: _Flags = _Flags()


class _SideEntry(_SetupEntry):
    name: _Name | None = None
    model: _Name | None = None
    finetune: _SetupEntry | None = None


class _ComparisonFile(Strict):
    title: str | None = None
    description: str = ""
    model: _Name
    weights: str | None = None
    workloads: Annotated[tuple[Any, ...], pydantic.BeforeValidator(one_or_many)] = ()
    load: Load = Load()
    engine: _Name | None = None
    provider: _Name | None = None
    latency_target: LatencyTarget | None = None
    serving_hours: Annotated[tuple[NonNegativeFloat, ...], pydantic.BeforeValidator(one_or_many)] = (1, 24, 720)
    device_memory: Annotated[tuple[_Size, ...], pydantic.BeforeValidator(one_or_many)] = ()
    settings: _Flags = _Flags()
    study: str | None = None
    sides: Annotated[list[_SideEntry], pydantic.Field(min_length=2, max_length=MOST_SIDES)]


@dataclasses.dataclass(frozen=True)
class Setup:
    """A machine, and the flags that are set on it, with sizes in bytes."""

    platform: Platform
    settings: Mapping[str, Any]
    program: Program = PROGRAMS[OURS]
    model: str | None = None  # Instead of the comparison's.


@dataclasses.dataclass(frozen=True)
class Side:
    name: str
    setups: Mapping[str, Setup]  # By the kind of workload.


@dataclasses.dataclass(frozen=True)
class Comparison:
    title: str
    description: str
    model: str  # To predict from.
    weights: str  # To measure.
    workloads: tuple[Workload, ...]  # The first of each kind gives the verdict.
    latency_target: LatencyTarget | None  # None takes each workload's `goodput`.
    serving_hours: tuple[float, ...]
    device_memory: tuple[int, ...]  # The budgets to plot speed at; none chooses some.
    study: Study | None
    sides: tuple[Side, ...]
    rate: float | None = None  # Requests a second. The first workload is then the load that the sides must carry.


def read_comparison(
    name: str,
    model: str | None = None,
    load: Load | None = None,
    engine: str | None = None,
    provider: str | None = None,
) -> Comparison:
    """`name` is a provided comparison or a YAML file, whose paths start from its folder. The rest replace its keys."""
    path = find_document("comparisons", name)
    file = validate(_ComparisonFile, read_yaml(path), path)
    title = _title(file, path, {"model": model, "engine": engine, **(load.given if load else {})})
    load = file.load.model_copy(update=load.given if load else {})
    sides = tuple(_side(side, file, path, engine, provider) for side in file.sides)
    workloads = tuple(_workload(given, number, path) for number, given in enumerate(file.workloads, 1))
    if load.given:
        workloads = (_load_workload(load, workloads, file.latency_target, path), *workloads)
    if not workloads:
        raise UserError(f"{path} lacks the key workloads; add it, or a load")
    for part, names in {"sides": [side.name for side in sides], "workloads": [one.name for one in workloads]}.items():
        if twice := next((name for index, name in enumerate(names) if name in names[:index]), None):
            raise UserError(f"{path} has two {part} named {twice}; give each its own name")
    return Comparison(
        title=title,
        description=file.description,
        model=model or _beside(file.model, path),
        weights=model or _beside(file.weights or file.model, path),
        workloads=workloads,
        latency_target=file.latency_target,
        serving_hours=tuple(sorted(set(file.serving_hours))) or (0,),
        device_memory=tuple(sorted(set(file.device_memory))),
        study=read_study(file.study, path.parent) if file.study else None,
        sides=sides,
        rate=load.request_rate,
    )


def result_name(comparison: Comparison, side: Side, workload: Workload) -> str:
    """The name of the file that `--measure` writes. The numbers keep apart names that differ only in punctuation."""
    numbers = f"{comparison.sides.index(side) + 1}.{comparison.workloads.index(workload) + 1}"
    return f"{numbers}-{file_name(side.name)}-{file_name(workload.name)}.json"


def _title(file: _ComparisonFile, path: Path, flags: Mapping[str, Any]) -> str:
    """The file's own words may name what the `flags` replace, so it says which they do."""
    own = {"model": file.model, "engine": file.engine, **file.load.given}
    changed = {name: x for name, x in flags.items() if own.get(name) and x not in (None, own[name])}
    words = ", ".join(f"--{name}={x:g}" if isinstance(x, float) else f"--{name}={x}" for name, x in changed.items())
    return (file.title or path.stem) + f" (but with {words})" * bool(words)


def _beside(model: str, path: Path) -> str:
    folder = path.parent / expanded(model)
    return str(folder) if folder.exists() else model


def _workload(given: Any, number: int, path: Path) -> Workload:
    if isinstance(given, dict):
        return workload_from({"name": f"workload {number}"} | given, f"workload {number} of {path}", path.parent)
    return read_workload(str(given), path.parent)


def _load_workload(load: Load, workloads: Sequence[Workload], target: LatencyTarget | None, path: Path) -> Serving:
    """The lighter rates let a measurement tell how many machines it would take."""
    if not (rate := load.request_rate):
        raise UserError(f"The load of {path} has no request_rate; add it")
    like = next((workload for workload in workloads if isinstance(workload, Serving)), None) or load.alone()
    workload = load.on(like.model_copy(update={"goodput": target or like.goodput}))
    return workload.model_copy(update={"request_rates": (rate / 4, rate / 2, rate)})


def _side(side: _SideEntry, file: _ComparisonFile, path: Path, engine: str | None, provider: str | None) -> Side:
    """An engine counts for the kinds of work that it does."""

    def setup(machine: _SetupEntry, kind: str) -> Setup:
        prices = machine.model_dump(include={"price_per_hour", "price_date"}, exclude_none=True)
        if named := machine.provider if machine.price_per_hour else provider or machine.provider or file.provider:
            prices["provider"] = named
        settings = file.settings.model_dump(exclude_none=True) | machine.settings.model_dump(exclude_none=True)
        try:
            for options in (ModelOptions, EngineOptions):
                options(
                    **{
                        field.name: settings[field.name]
                        for field in dataclasses.fields(options)
                        if field.name in settings
                    }
                )
            if not 0 < settings.get("resident_experts", 1) <= 1:
                raise UserError("resident_experts must be above 0 and at most 1")
            programs = map(program_named, filter(None, [engine, machine.engine, side.engine, file.engine, OURS]))
            program = next(program for program in list(programs) if kind in program.work)
            model = side.model and _beside(side.model, path)
            return Setup(read_platform(machine.platform, prices, path.parent), settings, program, model)
        except UserError as error:
            raise UserError(f"In {path}, the side {side.name or side.platform}: {error}") from error

    serving = setup(side, "serve")
    return Side(
        side.name or serving.platform.name, {"serve": serving, "finetune": setup(side.finetune or side, "finetune")}
    )
