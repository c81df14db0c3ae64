"""Both passes of one recurrent layer of Qwen3.5-35B-A3B at 2,048 tokens, by our kernels and by XLA's chunks.

    python benchmarks/recurrence_training.py [GPU_PLATFORM ...]

It times this CPU, and compiles for the GPUs, which need not be here. See docs/reference/recurrent.md.
"""

import statistics
import sys
import tempfile
import time

import jax
import jax.numpy as jnp

from kernel_figures.ptxas import built_kernels
from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.planner import launches
from pagedmoe.compare.platforms import Platform, read_platform
from pagedmoe.kernels.backend import COMPILER_OPTIONS, Backend
from pagedmoe.models.machine.backends import choose_backend
from pagedmoe.models.trials import arrays
from pagedmoe.models.trials.mixers import MIXER_CASES
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.pools.buffers import Memories

ARCHITECTURE, OP, TOKENS, ROUNDS = open_model("qwen3.5-35b-a3b").architecture, "delta_training", 2048, 7
FORMS = ("kernel", "xla")


def program(rig: arrays.Rig, form: str) -> tuple[jax.stages.Lowered, tuple]:
    backend: Backend = rig.backend if form == "kernel" else rig.backend.without(OP, "to compare")
    mixer = ARCHITECTURE.mixers[0]
    (case,) = (case for case in MIXER_CASES[type(mixer)](mixer, backend, TOKENS) if case.name == OP)

    def passes(*arguments: jax.Array) -> tuple:
        out, (slopes,) = case.kernel(*arguments)
        return out, slopes._replace(weights=None)  # LoRA leaves the convolution as it is.

    return jax.jit(passes).lower(*arrays.describe(case.arguments, rig)), case.arguments


def compiled_row(platform: Platform, form: str, dumps: str) -> str:
    lowered, _ = program(platform.rig(ARCHITECTURE, "bfloat16"), form)
    compiled, kernels = built_kernels(lambda: lowered.compile(COMPILER_OPTIONS))
    count = launches.count_launches(launches.read_thunks(dumps, "passes", compiled.as_text()))
    own = "".join(f"; {x.name} {x.registers} registers, {x.spill_bytes} bytes of spills" for x in kernels)
    return f"{platform.name}, {form}, compiled: {count} launches, {_temporaries(compiled)}{own}"


def time_cpu() -> None:
    device = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    backend = choose_backend("cpu", "", ARCHITECTURE, jnp.bfloat16)
    rig = arrays.AnyDevice(jnp.dtype(jnp.bfloat16), backend, Memories(device, device))
    lowered = {form: program(rig, form) for form in FORMS}
    programs = {form: own.compile(COMPILER_OPTIONS) for form, (own, _) in lowered.items()}
    arguments, seconds = arrays.draw(lowered["xla"][1], rig), {form: [] for form in FORMS}
    for _ in range(ROUNDS):
        for form, compiled in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(compiled(*arguments))
            seconds[form].append(time.perf_counter() - start)
    for form, compiled in programs.items():
        print(f"{backend}, {form}, measured: {statistics.median(seconds[form]):.3f} s, {_temporaries(compiled)}")
    ratios = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    print(f"ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


def _temporaries(compiled: jax.stages.Compiled) -> str:
    return f"{compiled.memory_analysis().temp_size_in_bytes >> 20} MiB of temporaries"


if __name__ == "__main__":
    import recurrence_training  # The compiler's process finds a function by its module's name.

    time_cpu()
    for name in sys.argv[1:]:
        for form in FORMS:
            with tempfile.TemporaryDirectory() as folder:
                row = recurrence_training.compiled_row, read_platform(name), form, folder
                print(with_compiler("gpu", *row, xla_flags=launches.dump_flags(folder, "passes")), flush=True)
