"""Measuring either kind of workload on this machine."""

from collections.abc import Iterator, Sequence

from ...common.errors import UserError
from ...common.progress import Progress, no_progress
from ...models.loading.options import ModelOptions
from ...serve.memory.limits import EngineOptions
from ..platforms import Platform
from ..results import Result
from ..workloads import Finetuning, Serving, Workload
from .machine import this_machine


def measure_here(
    workloads: Sequence[Workload],
    model_options: ModelOptions,
    engine_options: EngineOptions,
    platform: Platform | None = None,
    progress: Progress = no_progress,
) -> Iterator[Result]:
    """Serving workloads come first, on one engine. A peak of memory is that of the process so far."""
    machine = this_machine()
    if platform and not machine.can_be(platform):
        raise UserError(
            f"This machine has {machine.devices} x {machine.device}, so it is not the platform {platform.name}; "
            "correct --platform or leave it out"
        )
    if serving := [workload for workload in workloads if isinstance(workload, Serving)]:
        from .serving import measure_serving

        yield from measure_serving(serving, model_options, engine_options, platform, progress)
    for workload in workloads:
        if isinstance(workload, Finetuning):
            from .training import measure_training

            yield measure_training(workload, model_options, platform, progress)
