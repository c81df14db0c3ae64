"""Qwen3-30B-A3B with int4 experts on an RTX 3090 beside 32 GB of host memory, by the real compiler's memory report.

`pytest -s` prints the figures.
"""

import pytest

from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from support.compiled_desktop import compile_finetune, compile_serve

pytestmark = pytest.mark.compiler

DESKTOP = read_platform("gpu-rtx3090", {"host_memory": "32GB"})
MODEL = ["--model=qwen3-30b-a3b", "--expert_dtype=int4"]
WIDTH, HIDDEN = 768, 2048
# How the shape of an array of dequantised matrices would end: alone, stacked, or in their groups.
DEQUANTISED = [(WIDTH, HIDDEN), (2 * WIDTH, HIDDEN), (3 * WIDTH, HIDDEN), (WIDTH // 32, 32, HIDDEN)]


def check(backend, plan, steps, built, kernels):
    print(f"\nplan: {plan}; {plan.slots / plan.demand.count:.1%} of the experts resident")
    assert backend.name == "pallas-gpu" and plan.demand.unpacked_bytes / plan.demand.expert_bytes > 3.5
    kernels = [*kernels, *["miss_copy"] * plan.paged]
    for memory, arrays in steps:
        sizes = (size / 1e9 for size in (memory.device, memory.device_temporaries, memory.host_arguments))
        print("compiled: device {:.2f} GB with temporaries of {:.3f} GB, host {:.2f} GB".format(*sizes))
        assert all(f"pagedmoe_{kernel}" in " ".join(memory.custom_calls) for kernel in kernels)
        assert 0.9 * plan.device_bytes < memory.device <= plan.device_bytes <= 24e9
        assert memory.host_arguments + memory.host_temporaries == plan.host_bytes <= 32e9
        assert memory.device_temporaries <= plan.demand.scratch
        assert ("u16", (3, 216, HIDDEN)) in {(kind, shape[-3:]) for kind, shape in arrays}
        assert not [shape for _, shape in arrays if any(shape[-len(end) :] == end for end in DEQUANTISED)]
    assert all(any(kernel in each.name for each in built) for kernel in kernels)
    assert {(each.architecture, each.spill_bytes) for each in built} == {("sm_86", 0)}


def test_it_serves_five_chats_of_8192_tokens():
    flags = [*MODEL, "--max_num_seqs=5", "--max_model_len=8192", "--kv_cache_tokens=40960"]
    backend, plan, limits, steps, built = with_compiler("gpu", compile_serve, DESKTOP, flags)
    assert limits.splits == (5 * 8192,) and limits.max_step_tokens == 2048
    check(backend, plan, steps, built, ["paged_attention", "expert_ffn"])


def test_it_fine_tunes_at_rank_8_with_2048_tokens():
    flags = [*MODEL, "--lora_rank=8", "--max_length=2048"]
    backend, plan, _, steps, built = with_compiler("gpu", compile_finetune, DESKTOP, flags)
    check(backend, plan, steps, built, ["expert_forward", "expert_backward", "lora_shrink", "lora_outer", "flash_"])
