"""Compiles a training step for a device that is not here, and sets the compiler's memory reports beside the plan.

    python benchmarks/finetune_memory.py PLATFORM FINETUNE_FLAGS

PLATFORM is a name in configs/platforms, or gpu-24gb. --model should be a name in configs/models.
"""

import dataclasses
import sys

from pagedmoe.cli import finetune
from pagedmoe.cli.options import read_options
from pagedmoe.cli.parsing import parse_flags
from pagedmoe.common.sizes import format_size
from pagedmoe.compare.absent_callbacks import absent_callbacks
from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import Platform, read_platform
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.plan import plan_on
from pagedmoe.models.machine.device import compile_program
from pagedmoe.models.model import describe
from pagedmoe.models.parallel.mesh import MeshShape
from pagedmoe.models.weights.source import open_model
from pagedmoe.train.methods import method_of
from pagedmoe.train.task import TrainingTask

# The RTX A6000 has the RTX 3090's architecture. The driver and the CUDA context take the rest of 24 GiB.
GPU_24GB = Platform("gpu-24gb", "gpu", "8.6", "A6000", devices=1, device_memory=22 * 2**30)


def measure(platform: Platform, flags: list[str]) -> str:
    parse_flags(finetune.FLAGS, flags)
    options, recipe, length = (
        read_options(finetune.FLAGS, ModelOptions),
        finetune.recipe_from_flags(),
        finetune.FLAGS.max_length,
    )
    architecture = open_model(options.model).architecture
    machine = dataclasses.replace(platform.machine, free_host=2**60)
    model = describe(
        plan_on(architecture, machine, TrainingTask(options, recipe, length), MeshShape()), platform.memories()
    )
    lines = [f"back end  {model.backend}", f"plan      {model.plan}"]
    with absent_callbacks(model.deployment):
        programs = method_of(recipe, architecture).programs(model, length)
        reports = [(compile_program(each, model.backend).memory_analysis(), beside) for each, beside in programs]
    for memory, beside in reports:
        arguments = beside + memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        temporaries, code = memory.temp_size_in_bytes, memory.generated_code_size_in_bytes
        lines.append(
            f"compiled  device {format_size(arguments + temporaries + code)} (arrays {format_size(arguments)}, "
            f"temporaries {format_size(temporaries)}, code {format_size(code)}), "
            f"host {format_size(memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes)}"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    import finetune_memory  # The compiler's process finds `measure` by this name.

    name, *flags = sys.argv[1:]
    platform = GPU_24GB if name == GPU_24GB.name else read_platform(name)
    print(with_compiler(platform.kind, finetune_memory.measure, platform, flags, time_limit=3600))
