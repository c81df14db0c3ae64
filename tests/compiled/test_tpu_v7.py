"""Whole paged steps for a TPU v7, which has half of a v6e's VMEM."""

import pytest
from jax._src import tpu_info

from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from pagedmoe.kernels.chips import V5E, V5P, V6E, V7X, tpu_chip
from pagedmoe.kernels.tpu import common as tpu_common
from pagedmoe.train.settings import Recipe
from support.compiled_serving import compile_serving
from support.compiled_training import compile_training
from support.lowered import lower_steps

MODEL, MEMORY = "qwen3-30b-a3b", 24 * 10**9
SERVING, TRAINING = ("paged_attention", "expert_ffn"), ("flash_", "expert_forward", "expert_backward")


def has(kernels, names):
    return all(f"pagedmoe_{name}" in " ".join(kernels) for name in names)


@pytest.mark.parametrize("chip", [V5E, V5P, V6E, V7X], ids=lambda chip: chip.generation)
def test_each_generation_has_the_figures_that_jax_gives_it(chip):
    version = tpu_info.chip_version_from_device_kind(chip.generation)
    core = tpu_info.get_tpu_info_for_chip(version, chip.cores)
    assert tpu_chip(chip.generation) == chip
    assert tpu_common._VMEM_LIMIT < chip.fast_bytes == core.vmem_capacity_bytes
    assert chip.flops == pytest.approx(chip.cores * core.bf16_ops_per_second, rel=0.01)
    assert tpu_chip("TPU v4") is tpu_chip("TPU8i") is None


@pytest.mark.slow
def test_steps_lower_with_our_kernels():
    plans, (decode, prefill, training) = lower_steps("tpu-v7x-4", MODEL, MEMORY)
    assert all(plan.paged for plan in plans)
    assert has(decode, SERVING) and has(prefill, SERVING) and has(training, TRAINING)


@pytest.mark.compiler
def test_steps_compile_within_their_plans():
    platform = read_platform("tpu-v7x-4")
    served = with_compiler("tpu", compile_serving, platform, MODEL, MEMORY)
    for step in served["steps"].values():
        assert has(step.custom_calls, SERVING) and step.device <= served["plan"].device_bytes
    trained = with_compiler("tpu", compile_training, platform, MODEL, MEMORY, Recipe(batch_size=1), 2048)
    assert has(trained["step"].custom_calls, TRAINING) and trained["step"].device <= trained["plan"].device_bytes
