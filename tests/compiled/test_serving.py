"""Whole paged steps of real-size models, sampler included, through the real compilers."""

import re
from functools import partial

import pytest

from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.lora.bank import Room
from pagedmoe.serve.memory.limits import EngineOptions
from support.compiled_serving import compile_serving, compile_side_programs

pytestmark = pytest.mark.compiler

KERNELS = {"tpu": ("paged_attention", "expert_ffn"), "gpu": ("paged_attention", "expert_ffn", "place_heads")}


def copies_in_flight(text):
    """For each expert kernel in the body of the scan over layers, the copies from the pool that span it."""
    (body,) = [part for part in re.split(r"\n(?=%|ENTRY)", text) if re.search(r"%pagedmoe_paged_attention\S* = ", part)]
    in_flight, counts = 0, []
    for line in body.splitlines():
        in_flight += ("dynamic-slice-start(" in line) - ("dynamic-slice-done(" in line)
        counts += [in_flight] * line.lstrip().startswith("%pagedmoe_expert_ffn")
    return counts


@pytest.mark.parametrize(("model", "packed"), [("gemma4-26b-a4b", False), ("mixtral-8x7b", True)])
@pytest.mark.parametrize(("name", "device_memory"), [("tpu-v5e-1", 16 * 10**9), ("gpu-h100-1", 24 * 10**9)])
def test_decode_and_prefill_fit_with_the_pool_on_the_host(name, device_memory, model, packed):
    platform = read_platform(name)
    # The KV cache is larger than a prefill's activations, so that a copy of it would show.
    sizes = {"max_num_seqs": 16, "max_model_len": 8192, "kv_cache_tokens": 16384}
    compile_steps = partial(compile_serving, pack_experts=packed, **sizes)
    result = with_compiler(platform.kind, compile_steps, platform, model, device_memory)
    plan = result["plan"]
    assert plan.paged and bool(plan.demand.unpacked_bytes) == packed
    assert list(result["steps"]) == [1, 2048]
    for step in result["steps"].values():
        assert all(f"pagedmoe_{kernel}" in " ".join(step.custom_calls) for kernel in KERNELS[platform.kind])
        assert "pagedmoe_unpack" not in step.custom_calls  # The expert kernels decode by themselves.
        assert (step.host_arguments, step.host_temporaries) == (plan.host_bytes, 0)
        assert step.device_temporaries < min(plan.slot_bytes, plan.demand.kv) / 2
        assert step.device <= plan.device_bytes <= device_memory
    # A prefill's activations could hide a copy of the global layers' small cache. A decode step's cannot.
    assert result["steps"][1].device_temporaries < min(result["kv"]) / 2
    if (platform.kind, packed) == ("tpu", False):  # There a prefill streams. The text is in the order of the schedule.
        assert min(copies_in_flight(result["streaming_text"])) > 0
    for program in result["loading"]:
        assert program.device < 1.01 * plan.demand.expert_bytes
        assert program.host_temporaries <= plan.demand.expert_bytes


@pytest.mark.parametrize(
    ("name", "model", "options"),
    [
        ("gpu-rtx3090", "qwen3.5-35b-a3b", ModelOptions(device_memory=12 * 2**30, weight_dtype="int4")),
        ("gpu-h100-8", "deepseek-v3", ModelOptions()),
    ],
)
def test_the_programs_around_the_step_copy_neither_the_cache_nor_the_slots(name, model, options):
    engine = EngineOptions(max_num_seqs=16, max_model_len=8192, speculative_tokens=3)
    plan, reports = with_compiler("gpu", compile_side_programs, read_platform(name), model, options, engine, Room(1, 8))
    assert plan.paged and "slots" in reports
    for program in reports.values():
        assert program.device_temporaries < min(plan.slot_bytes, plan.demand.kv, plan.demand.scratch) / 4
        assert program.host_temporaries == 0
