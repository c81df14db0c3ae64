"""Compiles real-size steps for meshes of devices that are not here, and prints what the compilers say of them.

    PYTHONPATH=tests python benchmarks/mesh_fit.py [WORD ...]

It runs the cases whose names have all the words. Every figure is compiled, and is for one device.
"""

import sys
from pathlib import Path

from pagedmoe.common.sizes import format_size
from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from support.compiled_mesh import compile_serving, compile_training

RECIPES = Path(__file__).parents[1] / "configs/recipes"
LONG = {"max_model_len": 16384}

# The job, the model, the platform, the mesh, and for serving the engine's options.
CASES = [
    ("serve", "mixtral-8x7b", "tpu-v6e-8", "expert=8", {}),
    ("serve", "gemma4-26b-a4b", "tpu-v6e-8", "expert=8", LONG),
    ("serve", "gemma4-31b", "tpu-v6e-8", "tensor=8", LONG),
    ("serve", "gemma4-31b", "gpu-h100-2", "tensor=2", LONG),
    ("finetune", "gemma4-31b", "tpu-v5p-8", "tensor=4", None),
    ("finetune", "gemma4-31b", "tpu-v6e-8", "tensor=8", None),
    ("finetune", "gemma4-31b", "gpu-h100-2", "tensor=2", None),
    ("finetune", "gemma4-26b-a4b", "tpu-v5p-8", "expert=4", None),
    ("finetune", "gemma4-26b-a4b", "tpu-v6e-8", "expert=4,tensor=2", None),
    ("finetune", "gemma4-26b-a4b", "gpu-h100-2", "expert=2", None),
]


def main(words: list[str]) -> None:
    for *names, options in CASES:
        if not all(word in " ".join(names) for word in words):
            continue
        job, model, platform, mesh = names[0], names[1], read_platform(names[2]), names[3]
        if job == "serve":
            call = compile_serving, platform, mesh, model, options
        else:
            call = compile_training, platform, mesh, [f"--config={RECIPES / model}.yaml", f"--model={model}"]
        backend, plan, steps = with_compiler(platform.kind, *call, time_limit=3600)
        print(*names, f"\n  {backend}, {format_size(platform.device_memory)} a device\n  plan: {plan}")
        for step in steps:
            kernels = [name.removeprefix("pagedmoe_") for name in step.memory.custom_calls if "pagedmoe_" in name]
            print(
                f"  compiled: {format_size(step.memory.device)} (temporaries "
                f"{format_size(step.memory.device_temporaries)}); largest all-gather {step.largest_gather:,} values; "
                f"{step.overlapped} of {step.exchanges} exchanges overlap the experts; {', '.join(kernels)}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
