"""Whether a model in 4 bits fits small GPUs, by `plan` and by the GPU compiler's report of the real steps.

    python benchmarks/small_gpus.py qwen3-30b-a3b
    python benchmarks/small_gpus.py qwen3.5-35b-a3b
    python benchmarks/small_gpus.py qwen3.8-flash-next

It needs no GPU. The cards are an RTX 3090's generation with less memory, as an RTX 3070 and an RTX 3060 are.
"""

import sys
from functools import partial
from typing import Any

from kernel_figures.ptxas import built_kernels
from pagedmoe.cli import finetune, serve
from pagedmoe.cli.options import read_options
from pagedmoe.cli.parsing import parse_flags
from pagedmoe.compare.absent_callbacks import absent_callbacks
from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.model import describe
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.memory.task import ServingTask
from pagedmoe.serve.step.programs import Programs
from pagedmoe.train.lora.tuner import compile_step
from pagedmoe.train.task import TrainingTask

_DRAFTING = "--speculative_tokens=3"
_TUNING = ["--max_length=2048", "--batch_size=1"]
# Fine-tuning fills what it is given with experts, so its budgets leave the driver its part.
CASES = {
    "qwen3-30b-a3b": [
        ("serve", "8GiB", ["--resident_experts=0.33", "--max_num_seqs=1", "--max_model_len=8192"]),
        ("finetune", "12GiB", ["--device_memory=11GiB", *_TUNING]),
    ],
    "qwen3.5-35b-a3b": [
        ("serve", "12GiB", ["--resident_experts=0.4", "--max_num_seqs=1", "--max_model_len=32768"]),
        ("serve", "12GiB", ["--resident_experts=0.4", "--max_num_seqs=1", "--max_model_len=32768", _DRAFTING]),
        ("finetune", "16GiB", ["--device_memory=15GiB", *_TUNING]),
    ],
    "qwen3.8-flash-next": [
        ("serve", "24GB", ["--host_memory=64GiB", "--max_num_seqs=1", "--max_model_len=32768"]),
        ("finetune", "24GB", ["--device_memory=22GiB", "--lora_targets=attention,mlp", "--lora_rank=32", *_TUNING]),
    ],
}


def report(command: str, memory: str, flags: list[str]) -> str:
    """A row for each step: the least and the largest that `serve` compiles, or the training step."""
    values = serve.FLAGS if command == "serve" else finetune.FLAGS
    parse_flags(values, flags)
    options, platform = read_options(values, ModelOptions), read_platform("gpu-rtx3090", {"device_memory": memory})
    source, task = open_model(options.model), _task(command, values, options)
    architecture = (task.engine.served(source) if isinstance(task, ServingTask) else source).architecture
    deployment = plan(architecture, platform.machine, task)
    model, rows = describe(deployment, platform.memories(deployment.mesh)), [f"{deployment.backend}: {deployment.plan}"]
    if isinstance(task, TrainingTask):
        steps = {values.max_length: partial(compile_step, model, task.recipe, values.max_length)}
    else:
        programs = Programs(model, architecture.vocabulary).at_split(deployment.limits.splits[0])
        steps = {size: partial(programs.compile_step, size) for size in (1, deployment.limits.max_step_tokens)}
        rows.append(f"{deployment.limits.splits[0]} tokens of KV cache")
    for tokens, build in steps.items():
        with absent_callbacks(deployment):
            compiled, kernels = built_kernels(build)
        used = compiled.memory_analysis()
        device = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        host = used.host_argument_size_in_bytes + used.host_temp_size_in_bytes
        rows.append(
            f"a step of {tokens}: planned {deployment.plan.device_bytes:,} bytes; compiled "
            f"{device + used.temp_size_in_bytes:,} with temporaries of {used.temp_size_in_bytes:,}, host {host:,}"
        )
        names = sorted({kernel.name.removeprefix("pagedmoe_") for kernel in kernels})
        rows.append(f"  {', '.join(names)}; {sum(kernel.spill_bytes for kernel in kernels)} bytes of spills")
    return "\n  ".join([f"{command} {' '.join(flags)}, on {memory}", *rows])


def _task(command: str, values: Any, options: ModelOptions) -> ServingTask | TrainingTask:
    if command == "serve":
        return ServingTask(options, read_options(values, EngineOptions))
    return TrainingTask(options, finetune.recipe_from_flags(), values.max_length)


if __name__ == "__main__":
    import small_gpus  # The compiler's process finds a function by its module's name.

    for command, memory, own in CASES[sys.argv[1]]:
        flags = [f"--model={sys.argv[1]}", "--weight_dtype=int4", *own]
        print(with_compiler("gpu", small_gpus.report, command, memory, flags), flush=True)
