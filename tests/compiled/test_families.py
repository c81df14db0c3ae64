"""The largest families on the machines that the manual names, by the real compilers' reports.

`pytest -s` prints the figures.
"""

import pytest

from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from pagedmoe.serve.memory.limits import EngineOptions
from support.compiled_desktop import compile_finetune, compile_serve
from support.compiled_mesh import compile_serving
from support.lowered import lower_serving
from support.planning import on_one_device

pytestmark = pytest.mark.compiler

ONE_CHAT = ["--max_num_seqs=1", "--max_model_len=8192", "--kv_cache_tokens=8192"]


def check(backend, plan, steps, limit, kernels):
    print(f"\nplan: {plan}; {plan.slots / plan.demand.count:.1%} of the experts resident")
    assert backend.name.startswith("pallas") and not backend.reason
    for step in steps:
        print(f"compiled: device {step.memory.device / 2**30:.2f} GiB, temporaries {step.memory.device_temporaries:,}")
        assert all(f"pagedmoe_{kernel}" in " ".join(step.memory.custom_calls) for kernel in kernels)
        assert step.memory.device <= plan.device_bytes <= limit


def test_gpt_oss_120b_serves_a_chat_on_24_gb_with_a_quarter_of_its_experts():
    platform = read_platform("gpu-rtx3090", {"host_memory": "96GB"})
    flags = ["--model=gpt-oss-120b", "--resident_experts=0.25", *ONE_CHAT]
    backend, plan, _, (decode, prefill), built = with_compiler("gpu", compile_serve, platform, flags)
    check(backend, plan, [decode], 24e9, ["paged_attention", "plan_waves", "expert_forward_gate_up_and_miss_copy"])
    check(backend, plan, [prefill], 24e9, ["paged_attention", "expert_forward", "miss_copy"])
    assert plan.slots >= plan.demand.count / 4 and not any(kernel.spill_bytes for kernel in built)


def test_gpt_oss_20b_fine_tunes_on_12_gib():
    flags = ["--model=gpt-oss-20b", "--device_memory=11GiB", "--lora_rank=8", "--max_length=2048"]
    backend, plan, _, steps, built = with_compiler("gpu", compile_finetune, read_platform("gpu-rtx3090"), flags)
    check(backend, plan, steps, 11 * 2**30, ["flash_attention_backward", "expert_forward", "expert_backward"])
    assert not any(kernel.spill_bytes for kernel in built)


def test_a_hybrids_step_with_drafts_lowers_for_one_v5e_chip():
    options = on_one_device(weight_dtype="int4", resident_experts=0.4)
    engine = EngineOptions(max_num_seqs=1, max_model_len=32768, speculative_tokens=2)
    deployment, kernels = lower_serving("tpu-v5e-1", "qwen3.5-35b-a3b", options, engine, 4)
    print(f"\nplan: {deployment.plan}")
    assert deployment.architecture.drafter and not deployment.backend.reason
    assert {f"pagedmoe_{name}" for name in ("delta_rule", "paged_attention", "linear")} <= kernels


@pytest.mark.parametrize("name", ["gpu-h100-8", "tpu-v6e-8"])
def test_deepseek_v3_serves_paged_on_eight_devices(name):
    platform = read_platform(name)
    backend, plan, steps = with_compiler(platform.kind, compile_serving, platform, "tensor=8", "deepseek-v3", {})
    check(backend, plan, steps, platform.device_memory, ["paged_attention", "expert_ffn", "linear"])
    assert plan.paged and plan.host_bytes <= platform.host_memory
