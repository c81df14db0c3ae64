"""A whole paged training step at Gemma 4 26B-A4B's size, through the real compilers.

To compile sooner, sliding and global layers alternate. benchmarks/finetune_memory.py compiles the model
as it is.
"""

import pytest

from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from pagedmoe.train.settings import Recipe
from support.compiled_training import compile_training

pytestmark = pytest.mark.compiler

KERNELS = ["expert_forward", "expert_backward", "lora_shrink", "lora_expand", "lora_outer", "flash_"]


@pytest.mark.parametrize("name", ["tpu-v5e-1", "gpu-h100-1"])
def test_a_step_of_2048_tokens_fits_16_gb_with_the_experts_on_the_host(name):
    platform, memory = read_platform(name), 16 * 10**9
    result = with_compiler(
        platform.kind, compile_training, platform, "gemma4-26b-a4b", memory, Recipe(batch_size=1), 2048
    )
    plan, step = result["plan"], result["step"]
    assert plan.paged and result["backend"].name == f"pallas-{platform.kind}"
    assert all(f"pagedmoe_{kernel}" in " ".join(step.custom_calls) for kernel in KERNELS)
    assert (step.host_arguments, step.host_temporaries) == (plan.host_bytes, 0)
    assert 0.75 * plan.device_bytes < step.device <= plan.device_bytes <= memory
    if platform.kind == "tpu":  # Every copy from the host is under way while an expert kernel runs.
        assert result["order"].count("start expert done") == result["order"].count("start") > 0
