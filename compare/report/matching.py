"""Which side and workload each measured result belongs to."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...common.errors import UserError
from ...common.places import local_path
from ...configs import config_names
from ..planner.settings import DEFAULT_FLAGS
from ..platforms import Platform, read_platform
from ..results import Result, read_result
from ..workloads import Workload
from .config import Comparison, Side
from .mismatches import model_name, same_work


@dataclasses.dataclass(frozen=True)
class Matched:
    workloads: tuple[Workload, ...]  # The comparison's, as they were measured, then any others that were.
    results: dict[tuple[str, str], Result]  # By side and workload.
    notes: tuple[str, ...]


def read_results(given: Sequence[str], comparison: Comparison) -> list[tuple[Path, Result]]:
    """Each is a file or a folder of them, perhaps after `SIDE=`."""
    found = []
    for text in given:
        side = next((side.name for side in comparison.sides if text.startswith(f"{side.name}=")), None)
        for path in _files(local_path(text.removeprefix(f"{side}=") if side else text, "--results")):
            result = read_result(path)
            if result.kind != "measured":
                raise UserError(f"{path} is {result.kind}, but --results takes what `bench` measured; leave it out")
            found.append((path, result.model_copy(update={"side": side or result.side})))
    return found


def _files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        files = sorted(file for file in path.rglob("*.json") if not file.name.startswith("."))
    else:
        files = sorted(path.parent.glob(path.name)) if re.search("[*?]", path.name) else [path]
    if not files:
        raise UserError(f"{path} holds no .json file; give --results what `bench --output` wrote")
    yield from files


def match(comparison: Comparison, found: Sequence[tuple[Path, Result]]) -> Matched:
    """Of two results for one place, the later counts."""
    workloads = {workload.name: workload for workload in comparison.workloads}
    placed = [(path, result, _side_of(path, result, comparison.sides)) for path, result in found]
    taken = {(side.name, name) for _, result, side in placed if (name := _same_workload(result, workloads))}
    results: dict[tuple[str, str], tuple[Path, Result]] = {}
    notes = []
    for path, result, side in sorted(placed, key=lambda one: one[1].date or ""):
        name = _same_workload(result, workloads)
        of_kind = [
            one.name for one in comparison.workloads[bool(comparison.rate) :] if one.kind == result.workload.kind
        ]
        if name is None and len(of_kind) == 1 and (side.name, of_kind[0]) not in taken:
            name = of_kind[0]  # So that two sides that ran different workloads are told so.
        if name is None:
            name = result.workload.name + (f" ({result.workload.kind})" if result.workload.name in workloads else "")
            workloads[name] = result.workload.model_copy(update={"name": name})
            notes.append(f"The workload {name} is not in the comparison; it is added because {path.name} measured it.")
        if (earlier := results.get((side.name, name))) and earlier[1] != result:
            notes.append(f"{path.name} is used for {side.name} on {name}, instead of the earlier {earlier[0].name}.")
        results[side.name, name] = path, result
        notes += [f"{path.name} counts for {side.name}, but {doubt}." for doubt in _doubts(result, side, comparison)]
    for name, workload in workloads.items():
        ran = [result.workload for (_, its_name), (_, result) in results.items() if its_name == name]
        if ran and not same_work(ran[0], workload) and all(same_work(ran[0], other) for other in ran):
            workloads[name] = ran[0].model_copy(update={"name": name})
            notes.append(f"The workload {name} is shown as it was measured, which is not as the comparison has it.")
    return Matched(tuple(workloads.values()), {key: result for key, (_, result) in results.items()}, tuple(notes))


def _doubts(result: Result, side: Side, comparison: Comparison) -> Iterator[str]:
    platform = side.setups[result.workload.kind].platform
    if result.platform not in (None, platform.name) and not _is_like(result, platform):
        yield f"it was measured on {result.platform}, and is priced as {platform.name}"
    names = {model_name(model) for model in (comparison.model, comparison.weights, side.setups["serve"].model) if model}
    if "model_shape" not in result.resolved and model_name(result.model) not in names:
        yield f"its model is called {result.model}"


def _same_workload(result: Result, workloads: dict[str, Workload]) -> str | None:
    ran = result.workload
    named = [name for name, one in workloads.items() if one.kind == ran.kind and name == ran.name]
    return next(iter(named + [name for name, one in workloads.items() if same_work(one, ran)]), None)


def _side_of(path: Path, result: Result, sides: Sequence[Side]) -> Side:
    if named := next((side for side in sides if side.name == result.side), None):
        return named
    setups = {side.name: side.setups[result.workload.kind] for side in sides}
    fitting = [side for side in sides if setups[side.name].platform.name == result.platform]
    fitting = fitting or [side for side in sides if _is_like(result, setups[side.name].platform)]
    if len(fitting) > 1:
        given = [setups[side.name].settings for side in fitting]
        telling = {name for one in given for name in one if any(one[name] != other.get(name) for other in given)}
        fitting = [
            side
            for side, settings in zip(fitting, given, strict=True)
            if not differing_settings(result, {name: settings.get(name, DEFAULT_FLAGS[name]) for name in telling})
        ]
    if len(fitting) != 1:
        raise UserError(
            f"{path} is from {result.platform or 'an undeclared platform'}, which does not tell which side it is; "
            f"write --results=SIDE={path} with one of {', '.join(side.name for side in sides)}"
        )
    return fitting[0]


def differing_settings(result: Result, settings: Mapping[str, object]) -> list[str]:
    """Those of a side's `settings` that a result of our own engine was not measured with."""

    def agrees(name: str, value: object) -> bool:
        given = result.settings.get(name, value)
        return given == value or (given is None and result.resolved.get(name) == value)

    return [name for name, value in settings.items() if not agrees(name, value)]


def _is_like(result: Result, platform: Platform) -> bool:
    """Whether the provided platform that `bench` detected has the devices of this one, which may be a user's."""

    def hardware(one: Platform) -> tuple[object, ...]:
        return one.kind, one.generation, one.devices, one.kind == "cpu" or one.device_memory

    provided = result.platform in config_names("platforms")
    return provided and hardware(read_platform(str(result.platform))) == hardware(platform)
