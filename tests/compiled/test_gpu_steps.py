"""Whole paged steps for GPUs before and after Hopper, through the real compiler.

Mosaic refuses a kernel that needs more shared memory than the GPU has, and ptxas says what it built each for.
"""

import numpy as np
import pytest

from gpu_step import Step, count_step
from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.planner.launches import dump_flags
from pagedmoe.compare.platforms import read_platform
from pagedmoe.kernels.gpu.scalars import swizzled_place
from support.compiled_ampere import compile_step
from support.gpu_addresses import copied_pieces

pytestmark = pytest.mark.compiler

KERNELS = {
    "serving": ["paged_attention", "expert_ffn", "place_heads"],
    "training": [
        "expert_forward",
        "expert_backward",
        "lora_shrink",
        "lora_expand",
        "lora_outer",
        "flash_",
        "miss_copy",
    ],
}


@pytest.mark.parametrize(
    ("name", "architecture", "job"),
    [
        ("gpu-rtx3090", "sm_86", "serving"),
        ("gpu-a100-1", "sm_80", "training"),
        *(("gpu-rtx5090", "sm_120a", job) for job in KERNELS),
        *(("gpu-b200-1", "sm_100a", job) for job in KERNELS),
    ],
)
def test_a_paged_step_holds_our_kernels_built_for_the_gpu_without_spills(name, architecture, job):
    result, built = with_compiler("gpu", compile_step, read_platform(name), job, "qwen3-30b-a3b", 24 * 10**9)
    plan = result["plan"]
    assert plan.paged and result["backend"].name == "pallas-gpu"
    for step in result["steps"].values() if job == "serving" else [result["step"]]:
        assert all(f"pagedmoe_{kernel}" in " ".join(step.custom_calls) for kernel in KERNELS[job])
        assert step.host_arguments == plan.host_bytes and step.device <= plan.device_bytes
    assert all(any(kernel in each.name for each in built) for kernel in KERNELS[job])
    assert {(each.architecture, each.spill_bytes) for each in built} == {(architecture, 0)}


@pytest.mark.parametrize(
    ("step", "most"),
    [(Step("gpt-oss-20b"), 2 * 21), (Step(adapters=2), 30), (Step(adapters=4, tokens=128), 70)],
    ids=str,
)
def test_biases_and_adapters_take_few_launches_in_a_turn_and_no_wait(step, most, tmp_path):
    job = count_step, read_platform("gpu-h100-1"), step, str(tmp_path)
    in_turn, _, waits, spilt = with_compiler("gpu", *job, xla_flags=dump_flags(str(tmp_path), "step"))
    assert in_turn <= most and waits == spilt == 0


def test_cp_async_puts_every_value_where_the_swizzled_layout_has_it():
    """The interpreter only stands in for these instructions, so their addresses are checked here."""
    stride, shapes = 512, [(16, 64), (64, 128), (128, 32), (16, 32), (16, 16), (8, 32), (1, 64), (2, 32), (4, 128)]
    for (rows, columns), pieces in with_compiler("gpu", copied_pieces, shapes, stride).items():
        targets, sources, sizes = pieces.T
        row, byte = np.divmod(sources, 2 * stride)
        line = min(2 * columns, 128)  # Tiles are 8 lines high, and each 16 bytes move by the bits from the 7th on.
        plain = (row // 8 * (2 * columns // line) + byte // line) * 8 * line + row % 8 * line + byte % line
        swizzled = plain ^ ((plain >> 7) % (line // 16) << 4)
        np.testing.assert_array_equal(targets, swizzled if rows >= 8 else row * 2 * columns + byte)
        assert sorted(targets) == list(range(0, 2 * rows * columns, sizes[0]))
        if rows >= 8:  # A packed expert's exceptions must land in the same places.
            np.testing.assert_array_equal(2 * swizzled_place(row, byte // 2, columns, line // 2), targets)


def test_cp_async_puts_coded_words_row_by_row():
    shapes = [(1, 64), (2, 32), (8, 32), (8, 64), (16, 64), (32, 32)]
    for (rows, columns), pieces in with_compiler("gpu", copied_pieces, shapes, 64, np.uint32).items():
        targets, sources, sizes = pieces.T
        row, byte = np.divmod(sources, 4 * 64)
        np.testing.assert_array_equal(targets, row * 4 * columns + byte)
        assert sorted(targets) == list(range(0, 4 * rows * columns, sizes[0]))
