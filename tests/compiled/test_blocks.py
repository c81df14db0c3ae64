"""All of Qwen3-30B-A3B's weights train by blocks on one 24 GB GPU, and on one TPU v6e."""

import pytest

from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from pagedmoe.models.model import tree_bytes
from pagedmoe.models.weights.source import open_model
from pagedmoe.train.methods import method_of
from pagedmoe.train.settings import Recipe
from pagedmoe.train.task import TrainingTask
from support.compiled_training import compile_blocks
from support.lowered import lower_blocks
from support.planning import described, on_one_device

RUN = "qwen3-30b-a3b", Recipe(tune="blocks", batch_size=2), 2048
KERNELS = ["expert_forward", "expert_backward", "lora_outer", "flash_"]


@pytest.mark.compiler
@pytest.mark.parametrize("name", ["gpu-rtx3090", "tpu-v6e-1"])
def test_every_program_fits_beside_the_blocks_optimiser(name):
    platform = read_platform(name, {"host_memory": "128GB"})
    plan, programs, built = with_compiler(platform.kind, compile_blocks, platform, *RUN)
    calls = " ".join(call for program, _ in programs for call in program.custom_calls)
    assert plan.paged and all(f"pagedmoe_{kernel}" in calls for kernel in KERNELS)
    peak = max(program.device + beside for program, beside in programs)
    assert 0.75 * plan.device_bytes < peak <= plan.device_bytes <= platform.device_memory
    assert max(program.host_arguments + program.host_temporaries for program, _ in programs) == plan.host_bytes
    assert not any(kernel.spill_bytes for kernel in built)


@pytest.mark.slow
def test_every_program_lowers_for_a_tpu():
    plan, kernels = lower_blocks("tpu-v6e-1", *RUN)
    assert plan.paged and all(f"pagedmoe_{kernel}" in " ".join(kernels) for kernel in KERNELS)


@pytest.mark.slow
def test_a_dense_models_stacks_count_once_beside_the_program_that_writes_them():
    platform, recipe = read_platform("cpu", {"device_memory": "64GiB", "host_memory": "64GiB"}), RUN[1]
    model = described(platform, open_model("llama-3.1-8b").architecture, TrainingTask(on_one_device(), recipe, 64))
    for lowered, beside in method_of(recipe, model.architecture).programs(model, 64):
        assert model.plan.demand.weights < beside + tree_bytes(lowered.args_info) <= model.plan.device_bytes
