"""The GPU kernels that come closest to the limits of registers and shared memory, through the real compiler."""

import pytest

from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from support.compiled_in_place import build_in_place
from support.compiled_kernels import build_kernels

pytestmark = pytest.mark.compiler

QUANTISED = [
    ("split_ffn", 4, 2, 16, 14336, 4096),
    ("split_ffn", 8, 256, 128, 704, 2816),
    ("split_ffn", 4, 256, 128, 384, 2048),
    ("fused_ffn", 4, 128, 32, 704, 2816),
    ("expert_ffn", 8, 8, 16, 176, 2816),
    ("backward", 4, 256, 128, 704, 2816),
    ("backward", 8, 40, 128, 14336, 4096),
    ("backward", 4, 256, 64, 352, 2816),
]


@pytest.mark.parametrize(
    ("name", "architecture", "widest_fused"),
    [("gpu-rtx3090", "sm_86", 384), ("gpu-a100-1", "sm_80", 896), ("gpu-h100-1", "sm_90a", 1408)],
)
def test_quantised_experts_and_the_largest_heads_fit_without_spills(name, architecture, widest_fused):
    """In bfloat16 the widest fused experts leave just two stages, and int8 needs a little more."""
    cases = [*QUANTISED, ("fused_ffn", 8, 128, 64, widest_fused, 2048)]
    for case, built in with_compiler("gpu", build_kernels, read_platform(name), cases, 512).items():
        assert {(each.architecture, each.spill_bytes) for each in built} == {(architecture, 0)}, (case, built)


def test_experts_are_read_in_place_from_host_memory_without_spills():
    memory, built = with_compiler("gpu", build_in_place, read_platform("gpu-gh200-1"), "qwen3-30b-a3b", None)
    assert memory.host_arguments == 128 * 3 * 768 * 2048 * 2 and not memory.host_temporaries
    expected = {(f"pagedmoe_expert_ffn_{product}_in_place", 0) for product in ("gate_up", "down")}
    assert {(each.name, each.spill_bytes) for each in built} == expected
