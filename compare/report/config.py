"""A comparison's YAML file: a model, workloads, and the sides that run them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat

from ...common.documents import Strict, find_document, one_or_many, read_yaml, validate
from ...common.errors import UserError
from ...common.options import declared
from ...common.sizes import parse_size
from ...models.loading.options import ModelOptions
from ...serve.memory.limits import EngineOptions
from ..platforms import Platform, read_platform
from ..wording import file_name
from ..workloads import LatencyTarget, Workload, read_workload, workload_from
from .study import Study, read_study

MOST_SIDES = 8

_Size = Annotated[int, pydantic.BeforeValidator(lambda size: parse_size(str(size))), pydantic.Field(ge=2**10)]
_Name = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
_SIZES = [field.name for options in (ModelOptions, EngineOptions) for field, option in declared(options) if option.size]
# The flags of `bench` that a side may set. None leaves one at its default.
_FLAGS = [
    field
    for options in (ModelOptions, EngineOptions)
    for field in dataclasses.fields(options)
    if field.name not in ("model", "routing_trace")
]
DEFAULTS = {flag.name: flag.default for flag in _FLAGS}
_fields: dict[str, Any] = {flag.name: ((_Size if flag.name in _SIZES else flag.type) | None, None) for flag in _FLAGS}  # pyright: ignore[reportOperatorIssue]


class _Flags(pydantic.create_model("Settings", __base__=Strict, **_fields)):
    pass


class _SetupEntry(Strict):
    platform: _Name
    price_per_hour: PositiveFloat | None = None
    price_date: str | None = None
    settings: _Flags = _Flags()


class _SideEntry(_SetupEntry):
    name: _Name | None = None
    finetune: _SetupEntry | None = None


class _ComparisonFile(Strict):
    title: str | None = None
    description: str = ""
    model: _Name
    weights: str | None = None
    workloads: Annotated[list[Any], pydantic.BeforeValidator(one_or_many), pydantic.Field(min_length=1)]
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


def read_comparison(name: str, model: str | None = None) -> Comparison:
    """`name` is a provided comparison or a YAML file, whose paths start from its folder. `model` replaces its own."""
    path = find_document("comparisons", name)
    file = validate(_ComparisonFile, read_yaml(path), path)
    sides = tuple(_side(side, file, path) for side in file.sides)
    workloads = tuple(_workload(given, number, path) for number, given in enumerate(file.workloads, 1))
    for part, names in {"sides": [side.name for side in sides], "workloads": [one.name for one in workloads]}.items():
        if twice := next((name for index, name in enumerate(names) if name in names[:index]), None):
            raise UserError(f"{path} has two {part} named {twice}; give each its own name")
    return Comparison(
        title=file.title or path.stem,
        description=file.description,
        model=model or _beside(file.model, path),
        weights=model or _beside(file.weights or file.model, path),
        workloads=workloads,
        latency_target=file.latency_target,
        serving_hours=tuple(sorted(set(file.serving_hours))) or (0,),
        device_memory=tuple(sorted(set(file.device_memory))),
        study=read_study(file.study, path.parent) if file.study else None,
        sides=sides,
    )


def result_name(comparison: Comparison, side: Side, workload: Workload) -> str:
    """The name of the file that `--measure` writes. The numbers keep apart names that differ only in punctuation."""
    numbers = f"{comparison.sides.index(side) + 1}.{comparison.workloads.index(workload) + 1}"
    return f"{numbers}-{file_name(side.name)}-{file_name(workload.name)}.json"


def _beside(model: str, path: Path) -> str:
    folder = path.parent / Path(model).expanduser()
    return str(folder) if folder.is_dir() else model


def _workload(given: Any, number: int, path: Path) -> Workload:
    if isinstance(given, dict):
        return workload_from({"name": f"workload {number}"} | given, f"workload {number} of {path}", path.parent)
    return read_workload(str(given), path.parent)


def _side(side: _SideEntry, file: _ComparisonFile, path: Path) -> Side:
    def setup(machine: _SetupEntry) -> Setup:
        prices = machine.model_dump(include={"price_per_hour", "price_date"}, exclude_none=True)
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
            return Setup(read_platform(machine.platform, prices, path.parent), settings)
        except UserError as error:
            raise UserError(f"In {path}, the side {side.name or side.platform}: {error}") from error

    serving = setup(side)
    return Side(side.name or serving.platform.name, {"serve": serving, "finetune": setup(side.finetune or side)})
