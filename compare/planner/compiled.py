"""A deployment's memory as the platform's own compiler gives it, and on a GPU its launches."""

import dataclasses
import logging
import tempfile
from typing import Any

from ...common.errors import UserError
from ...models.deployment import Deployment
from ...models.machine.device import compile_program
from ...models.model import describe
from ...serve.memory.paging_mode import bucket_modes
from ...serve.step.programs import Programs
from ...train.methods import method_of
from ..absent_callbacks import absent_callbacks
from ..compilers import CompilerError, with_compiler
from ..platforms import Platform
from ..workloads import Finetuning, Workload
from . import launches
from .prediction import CompiledStep, Memory

_TIME_LIMIT = 3600
_DECODE = "step_of_one"

_log = logging.getLogger(__name__)


def compiled_memory(deployment: Deployment, platform: Platform, workload: Workload) -> CompiledStep:
    """Of the largest step. Its temporaries are all that the compiler counts beyond the shapes of the other parts."""
    if platform.kind != "cpu" and not platform.compiler_target:
        raise UserError(f"The platform {platform.name} has no compiler_target; add one, or leave out --compile")
    _log.info("Compiling a step for %s", platform.name)
    try:
        with tempfile.TemporaryDirectory() as dumps:
            options: dict[str, Any] = {"time_limit": _TIME_LIMIT, "xla_flags": launches.dump_flags(dumps, _DECODE)}
            (device, host), counts = with_compiler(
                platform.kind, _compile_absent, deployment, platform, workload, dumps, **options
            )
    except CompilerError as error:
        first, last = str(error).partition("\n")[0], str(error).rpartition("\n")[2]
        raise UserError(f"{first} {last * (last != first)}; without --compile, the memory is predicted") from error
    predicted = Memory.planned(deployment, workload)
    temporaries = device - (predicted.device - predicted.temporaries)
    # A CPU's compiler has one memory, and counts the pool with the rest.
    pool = predicted.host if platform.kind == "cpu" and not deployment.plan.on_disk else 0
    sizes = {"device": device - pool, "temporaries": temporaries - pool, "host": pool + host * deployment.mesh.devices}
    return dataclasses.replace(CompiledStep(**vars(predicted)), kind="compiled", **sizes, **counts)


def _compile_absent(deployment: Deployment, *others: Any) -> tuple[tuple[int, int], dict[str, int]]:
    with absent_callbacks(deployment):
        return _compile(deployment, *others)


def _compile(
    deployment: Deployment, platform: Platform, workload: Workload, dumps: str
) -> tuple[tuple[int, int], dict[str, int]]:
    """A device's bytes and those of its pool, and the counts. A deployment that serves is at one split."""
    counts = {}
    mesh, architecture, limits = deployment.mesh, deployment.architecture, deployment.limits
    try:
        model = describe(deployment, platform.memories(mesh))
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"The compiler has no {mesh.devices} device(s) of {platform.compiler_target!r} ({error}); correct the "
            "platform's compiler_target"
        ) from error
    if isinstance(workload, Finetuning):
        lowered = method_of(workload.recipe(), architecture).programs(model, workload.max_length)
        sizes = [_bytes(compile_program(program, model.backend), beside) for program, beside in lowered]
    else:
        programs, bucket = Programs(model, architecture.vocabulary), limits.max_step_tokens
        modes = bucket_modes(limits.paging_mode, bucket, model.layout)
        sizes = [_bytes(programs.compile_step(bucket, mode)) for mode in modes]
        if platform.kind == "gpu" and not deployment.calls_host:  # The dump does not tell callbacks from launches.
            named = dataclasses.replace(programs, suffix=_DECODE.removeprefix("step"))
            decode = named.compile_step(limits.buckets[0], bucket_modes(limits.paging_mode, 1, model.layout)[0])
            thunks = launches.read_thunks(dumps, _DECODE, decode.as_text() or "")
            counts = {"decode_launches": launches.count_launches(thunks), "host_waits": launches.count_waits(thunks)}
    return max(sizes), counts


def _bytes(compiled: Any, beside: int = 0) -> tuple[int, int]:
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    device = memory.argument_size_in_bytes + results + memory.temp_size_in_bytes + beside
    return device, memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes
