"""A deployment's memory as the platform's own compiler gives it."""

import dataclasses
import logging
from typing import Any

from ...common.errors import UserError
from ...models.deployment import Deployment
from ...models.model import describe
from ...serve.memory.paging_mode import bucket_modes
from ...serve.step.programs import Programs
from ...train.lowering import lower_step
from ..compilers import CompilerError, with_compiler
from ..platforms import Platform
from ..workloads import Finetuning, Workload
from .prediction import Memory

_TIME_LIMIT = 3600

_log = logging.getLogger(__name__)


def compiled_memory(deployment: Deployment, platform: Platform, workload: Workload) -> Memory:
    """Of the largest step. Its temporaries are all that the compiler counts beyond the shapes of the other parts."""
    if platform.kind != "cpu" and not platform.compiler_target:
        raise UserError(f"The platform {platform.name} has no compiler_target; add one, or leave out --compile")
    _log.info("Compiling a step for %s", platform.name)
    try:
        device, host = with_compiler(platform.kind, _compile, deployment, platform, workload, time_limit=_TIME_LIMIT)
    except CompilerError as error:
        first, last = str(error).partition("\n")[0], str(error).rpartition("\n")[2]
        raise UserError(f"{first} {last * (last != first)}; without --compile, the memory is predicted") from error
    predicted = Memory.planned(deployment, workload)
    temporaries = device - (predicted.device - predicted.temporaries)
    # A CPU's compiler has one memory, and counts the pool with the rest.
    pool = predicted.host if platform.kind == "cpu" else 0
    sizes = {"device": device - pool, "temporaries": temporaries - pool, "host": pool + host * deployment.mesh.devices}
    return dataclasses.replace(predicted, kind="compiled", **sizes)


def _compile(deployment: Deployment, platform: Platform, workload: Workload) -> tuple[int, int]:
    """A device's bytes, and those of its pool. A deployment that serves is at one split."""
    mesh, architecture, limits = deployment.mesh, deployment.architecture, deployment.limits
    try:
        model = describe(deployment, platform.memories(mesh))
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"The compiler has no {mesh.devices} device(s) of {platform.compiler_target!r} ({error}); correct the "
            "platform's compiler_target"
        ) from error
    if isinstance(workload, Finetuning):
        steps = [lower_step(model, workload.recipe(), workload.max_length).compile()]
    else:
        programs, bucket = Programs(model, architecture.vocabulary), limits.max_step_tokens
        steps = [programs.compile_step(bucket, mode) for mode in bucket_modes(limits.paging_mode, bucket, model.layout)]
    return max(_bytes(step.memory_analysis()) for step in steps)


def _bytes(memory: Any) -> tuple[int, int]:
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    device = memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
    return device, memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes
