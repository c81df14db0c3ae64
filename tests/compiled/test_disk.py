import pytest

from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from pagedmoe.models.loading.options import ModelOptions
from support.compiled_disk import compile_on_disk
from support.lowered import lower_from_disk
from support.planning import on_one_device

ON_A_MESH = ModelOptions(mesh="expert=2,tensor=2", resident_experts=0.25, host_memory=2**28)


@pytest.mark.slow
def test_a_step_that_reads_from_disk_lowers_on_a_mesh_of_tpus():
    plan, text = lower_from_disk("tpu-v6e-4", "granite-3.1-1b-a400m", ON_A_MESH)
    assert plan.on_disk and "is_host_transfer" in text and "pagedmoe_expert" in text


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("name", "options"),
    [("gpu-rtx3090", on_one_device(device_memory=2**31, host_memory=2**30)), ("gpu-h100-4", ON_A_MESH)],
)
def test_steps_that_read_from_disk_compile_within_their_plans(name, options):
    platform = read_platform(name, {"disk_bandwidth": "3GB/s"})
    for plan, step in with_compiler(platform.kind, compile_on_disk, platform, "granite-3.1-1b-a400m", options):
        assert plan.on_disk and all(name in " ".join(step.custom_calls) for name in ("pagedmoe_expert", "callback"))
        assert step.device <= plan.device_bytes and not step.host_arguments
