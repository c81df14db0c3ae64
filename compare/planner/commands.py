"""The command line that runs what was predicted."""

import shlex
from collections.abc import Mapping
from typing import Any

from ...common.sizes import format_size
from ...configs import config_names, read_config
from ...models.parallel.mesh import MeshShape
from ..results import Result
from ..workloads import Finetuning
from .engines import Program
from .settings import DEFAULT_FLAGS, SIZE_FLAGS


def command_for(result: Result, program: Program) -> str:
    workload, mesh = result.workload, MeshShape.parse(result.mesh or "")
    model = read_config("recipes", result.model)["model"] if result.model in config_names("recipes") else result.model
    flags = {
        name: x for name, x in result.settings.items() if name not in ("model", "mesh") and x != DEFAULT_FLAGS[name]
    }
    if isinstance(workload, Finetuning):
        flags |= workload.model_dump(exclude={"name", "mean_length", "measured_steps"}, exclude_defaults=True)
        flags |= {"max_length": workload.max_length, "data": workload.data or "FILE", "output_dir": "runs/NAME"}
    else:
        flags["max_model_len"] = result.resolved["max_model_len"]
    if program.is_ours:
        flags = {"model": model, "mesh": str(mesh) if mesh.devices > 1 else None} | flags
        return shlex.join(["pagedmoe", workload.kind, *(_flag(name, x) for name, x in flags.items() if x is not None)])
    flags = {axis: size for axis, size in vars(mesh).items() if size > 1} | flags
    words = [word for name, x in flags.items() if name in program.spelling for word in (program.spelling[name], str(x))]
    unspelt = [name for name in flags if name not in (*program.spelling, "resident_experts", "pack_experts")]
    rest = " ".join(_flag(name, flags[name]).removeprefix("--") for name in unspelt)
    if not program.command:
        return f"# {program.title} with {shlex.quote(model)} and its own settings for {rest}"
    return f"{program.command} {shlex.join([model, *words])}" + f"  # And its own settings for {rest}" * bool(rest)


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
