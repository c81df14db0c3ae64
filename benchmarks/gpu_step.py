"""What the GPU compiler makes of a serving step: its launches, the host's waits, and a packed expert's traffic.

    python benchmarks/gpu_step.py [PLATFORM ...]

It needs no GPU. See docs/internals/kernel-figures.md.
"""

import dataclasses
import itertools
import sys
import tempfile
from typing import NamedTuple

import jax

from kernel_figures.ptxas import built_kernels
from kernel_figures.transfers import count_transfers
from pagedmoe.compare.check.contest import expert_job
from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.planner import launches
from pagedmoe.compare.platforms import Platform, read_platform
from pagedmoe.kernels.packing import Packed
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.lora.bank import Room
from pagedmoe.models.model import describe
from pagedmoe.models.trials import arrays
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.memory.task import ServingTask
from pagedmoe.serve.step.programs import Programs

MODEL = "qwen3-30b-a3b"
ROOMY = {"device_memory": "80GiB"}  # So that every card holds the resident model.


class Step(NamedTuple):
    model: str = MODEL
    resident: float = 0.5  # Of the experts.
    tokens: int = 1
    weight_dtype: str | None = None
    adapters: int = 0  # The places for adapters of rank 16 on every matrix.
    devices: int = 1  # That divide the experts.


STEPS = [
    Step(resident=1.0),
    Step(),
    Step(tokens=64),
    Step(weight_dtype="int4"),
    Step(adapters=4),
    Step(adapters=4, tokens=64),
    Step(adapters=4, tokens=128),
    Step(devices=2),
    *map(Step, ("gemma4-26b-a4b", "glm-4.7-flash", "gpt-oss-20b", "qwen3.5-35b-a3b")),
]


def count_step(platform: Platform, step: Step, dumps: str) -> tuple[int, int, int, int]:
    """The launches in a turn of the loop over layers and in the step, the host's waits, and the bytes spilt."""
    architecture, platform = open_model(step.model).architecture, dataclasses.replace(platform, devices=step.devices)
    options = ModelOptions(
        resident_experts=step.resident, weight_dtype=step.weight_dtype, mesh=f"expert={step.devices}"
    )
    engine = EngineOptions(max_model_len=8192, kv_cache_tokens=16384)
    task = ServingTask(options, engine, room=Room(step.adapters, 16 * bool(step.adapters)))
    deployment = plan(architecture, dataclasses.replace(platform.machine, free_host=2**60), task)
    model = describe(deployment, platform.memories(deployment.mesh))
    programs = Programs(model, architecture.vocabulary, task.bank(deployment))
    compiled, kernels = built_kernels(lambda: programs.compile_step(step.tokens))
    thunks = launches.read_thunks(dumps, "step", compiled.as_text())
    counts = launches.layer_launches(thunks), launches.count_launches(thunks), launches.count_waits(thunks)
    return *counts, sum(kernel.spill_bytes for kernel in kernels)


def packed_traffic(platform: Platform, tokens: int) -> float:
    """All that the expert kernels move, over the plain bytes of the chosen experts."""
    architecture = open_model(MODEL).architecture
    rig, job = platform.rig(architecture, "bfloat16"), expert_job(architecture, tokens)
    *_, function, (x, weights, *routing) = job.chosen(rig.backend, rig.dtype)
    arguments = x, dataclasses.replace(weights, packed=True), *routing
    jaxpr = jax.make_jaxpr(lambda x, words, *rest: function(x, Packed(words, *weights.shape[2:]), *rest))
    indices = [None if isinstance(leaf, arrays.Random) else leaf for leaf in jax.tree.leaves(arguments)]
    shapes = jax.tree.map(lambda x: x.update(sharding=None), arrays.describe(arguments, rig))
    return sum(count.bytes_moved for count in count_transfers(jaxpr(*shapes), indices)) / job.least_bytes


if __name__ == "__main__":
    import gpu_step  # The compiler's process finds a function by its module's name.

    platforms = [read_platform(name, ROOMY) for name in sys.argv[1:] or ("gpu-h100-1", "gpu-rtx3090", "gpu-b200-1")]
    columns = "platform", *Step._fields, "launches in a turn", "in the step", "host waits", "spilt bytes"
    print("compiled\n\n|", " | ".join(columns), f"|\n|{'---|' * len(columns)}")
    for each, step in itertools.product(platforms, gpu_step.STEPS):
        with tempfile.TemporaryDirectory() as folder:
            flags = launches.dump_flags(folder, "step")
            counts = with_compiler("gpu", gpu_step.count_step, each, step, folder, xla_flags=flags)
        print("|", " | ".join(map(str, (each.name, *step, *counts))), "|", flush=True)
    for each in platforms:
        ratios = [f"{with_compiler('gpu', gpu_step.packed_traffic, each, tokens):.2f}" for tokens in (1, 64)]
        print(f"{each.name}: a packed hit moves {' and '.join(ratios)} of its plain bytes, at 1 and 64 tokens")
