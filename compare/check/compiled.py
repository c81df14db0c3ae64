"""Every kernel through the compiler of a device that is not here."""

from ...models.architecture import Architecture
from ...models.trials.attempt import KernelResult, attempt
from ...models.trials.cases import kernel_cases
from ..compilers import CompilerError, with_compiler
from ..platforms import Platform


def check_for(platform: Platform, model: str, architecture: Architecture, dtype: str) -> list[KernelResult]:
    """Compiles each kernel with the platform's own compiler."""
    try:
        return with_compiler(platform.kind, _compile_all, platform, model, architecture, dtype)
    except CompilerError as error:
        return [KernelResult("all", model, "", platform.kind, "compiled", error=str(error))]


def _compile_all(platform: Platform, model: str, architecture: Architecture, dtype: str) -> list[KernelResult]:
    rig = platform.rig(architecture, dtype)
    return [attempt(case, model, rig, "compiled") for case in kernel_cases(architecture, dtype, rig.backend, 2048)]
