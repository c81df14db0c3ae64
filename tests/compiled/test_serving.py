"""Whole paged steps of real-size models, sampler included, through the real compilers."""

from functools import partial

import pytest

from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from support.compiled_serving import compile_serving

pytestmark = pytest.mark.compiler

KERNELS = {"tpu": ("paged_attention", "expert_ffn"), "gpu": ("paged_attention", "expert_ffn", "miss_copy")}


@pytest.mark.parametrize("model", ["gemma4-26b-a4b", "mixtral-8x7b"])
@pytest.mark.parametrize(("name", "device_memory"), [("tpu-v5e-1", 16 * 10**9), ("gpu-h100-1", 24 * 10**9)])
def test_decode_and_prefill_fit_with_the_pool_on_the_host(name, device_memory, model):
    platform = read_platform(name)
    compile_steps = partial(compile_serving, max_num_seqs=4, max_model_len=8192)
    result = with_compiler(platform.kind, compile_steps, platform, model, device_memory)
    plan = result["plan"]
    assert plan.paged
    assert list(result["steps"]) == [1, 2048]
    for step in result["steps"].values():
        assert all(f"pagedmoe_{kernel}" in " ".join(step.custom_calls) for kernel in KERNELS[platform.kind])
        assert (step.host_arguments, step.host_temporaries) == (plan.host_bytes, 0)
        assert step.device_temporaries < min(plan.slot_bytes, plan.demand.kv) / 2
        assert step.device <= plan.device_bytes <= device_memory
    # A prefill's activations outweigh a small cache, and so could hide a copy of it. A decode step's do not.
    assert result["steps"][1].device_temporaries < min(result["kv"]) / 2
    for program in result["loading"]:
        assert program.device < 1.01 * plan.demand.expert_bytes
        assert program.host_temporaries <= plan.demand.expert_bytes
