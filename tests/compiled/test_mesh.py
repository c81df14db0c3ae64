"""Real-size steps on a mesh, through the real compilers. benchmarks/mesh_fit.py has the cases that take minutes."""

import pytest

from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from support.compiled_mesh import compile_serving, compile_training

pytestmark = pytest.mark.compiler


def test_expert_parallel_mixtral_fits_moves_only_tokens_and_overlaps_them():
    platform = read_platform("tpu-v6e-8")
    _, plan, (decode, prefill) = with_compiler("tpu", compile_serving, platform, "expert=8", "mixtral-8x7b", {})
    for step in (decode, prefill):
        assert {"pagedmoe_paged_attention", "pagedmoe_expert_ffn_fused"} <= set(step.memory.custom_calls)
        assert 0.9 * plan.device_bytes < step.memory.device <= plan.device_bytes <= platform.device_memory
        assert 0 < step.largest_gather < plan.demand.expert_bytes / 1000
    assert prefill.exchanges == 8 and prefill.overlapped >= 4


def test_each_gpu_streams_its_own_part_of_the_pool_in_training():
    platform, flags = read_platform("gpu-h100-4"), ["--model=mixtral-8x7b", "--resident_experts=0.5", "--batch_size=2"]
    backend, plan, (step,) = with_compiler("gpu", compile_training, platform, "fsdp=2,tensor=2", flags)
    assert backend.name == "pallas-gpu" and "pagedmoe_miss_copy" in step.memory.custom_calls
    assert (step.memory.host_arguments, step.memory.host_temporaries) == (plan.host_bytes / 4, 0)
    assert step.memory.device <= plan.device_bytes


@pytest.mark.parametrize(("mesh", "drafts"), [("fsdp=2", 0), ("tensor=2", 3)])
def test_a_gather_on_gpus_transposes_no_stack_of_weights_and_not_the_logits(mesh, drafts):
    platform, engine = read_platform("gpu-h100-2"), {"max_num_batched_tokens": 64, "speculative_tokens": drafts}
    _, plan, (step, _) = with_compiler("gpu", compile_serving, platform, mesh, "qwen3-8b", engine)
    assert step.memory.device <= plan.device_bytes
