"""The command line that runs what was predicted."""

import shlex
from collections.abc import Mapping
from itertools import starmap
from typing import Any

from ...common.sizes import format_size
from ...configs import config_names, read_config
from ...models.parallel.mesh import MeshShape
from ..results import Result
from ..workloads import Finetuning
from .engines import Launch, Program
from .settings import DEFAULT_FLAGS, SIZE_FLAGS


def command_for(result: Result, program: Program, kind: str) -> str:
    """On that kind of device."""
    workload, mesh = result.workload, MeshShape.parse(result.mesh or "")
    model = read_config("recipes", result.model)["model"] if result.model in config_names("recipes") else result.model
    own = {name for defaults in program.flags.values() for name in defaults}  # Its defaults for these are not ours.
    flags = {
        name: x
        for name, x in result.settings.items()
        if name not in ("model", "mesh") and (name in own or x != DEFAULT_FLAGS[name])
    }
    if isinstance(workload, Finetuning):
        flags |= workload.model_dump(exclude={"name", "mean_length", "measured_steps"}, exclude_defaults=True)
        flags |= {"max_length": workload.max_length, "data": workload.data or "FILE", "output_dir": "runs/NAME"}
    else:
        flags["max_model_len"] = result.resolved["max_model_len"]
    if launch := program.launches.get(kind):
        return _launched(launch, model, mesh, flags)
    flags = {"mesh": str(mesh) if mesh.devices > 1 else None} | flags
    flags = {name: x for name, x in flags.items() if x is not None}
    if program.is_ours:
        return shlex.join(["pagedmoe", workload.kind, *starmap(_flag, ({"model": model} | flags).items())])
    return f"# {program.title} with {shlex.quote(model)} and its own settings for {_settings(flags)}"


def _launched(launch: Launch, model: str, mesh: MeshShape, flags: Mapping[str, Any]) -> str:
    """A comment names the settings that the engine has no flag of the same meaning for."""
    flags, spelling = {**vars(mesh), **flags}, launch.spelling
    flags |= {name: flags[name] * mesh.data for name in launch.totals}
    flags = {name: x for name, x in flags.items() if name not in vars(mesh) or x > 1}
    words = [spelling.get(word, word) for name, x in flags.items() if name in spelling for word in (name, str(x))]
    rest = _settings({name: x for name, x in flags.items() if name not in spelling})
    return f"{launch.command} {shlex.join([model, *words])}" + f"  # And its own settings for {rest}" * bool(rest)


def _settings(flags: Mapping[str, Any]) -> str:
    """For an engine that does not page."""
    told = (name for name in flags if name not in ("resident_experts", "pack_experts"))
    return " ".join(_flag(name, flags[name]).removeprefix("--") for name in told)


def with_flags(command: str, flags: Mapping[str, Any]) -> str:
    """A list repeats its flag."""
    words = [
        _flag(name, x) for name, values in flags.items() for x in (values if isinstance(values, list) else [values])
    ]
    return f"{command} {shlex.join(words)}".rstrip()


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{'' if value else 'no'}{name}"
    if name in SIZE_FLAGS:
        value = format_size(value).replace(" ", "")
    return f"--{name}={','.join(value) if isinstance(value, tuple) else value}"
