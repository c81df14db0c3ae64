"""Which kernels take a quantised model on an accelerator, and the trials of them."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.compare.platforms import read_platform
from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.formats.coded import Encoding, Factor
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.loading.task import Task
from pagedmoe.models.trials.arrays import describe
from pagedmoe.models.trials.attempt import attempt
from pagedmoe.models.trials.cases import kernel_cases
from pagedmoe.models.trials.isolation import FirstDevice
from pagedmoe.models.weights.matrices import matrix_shapes, with_weight_dtype
from pagedmoe.models.weights.source import open_model
from support.encodings import ENCODINGS
from support.lowered import kernels_in, lowering_for
from support.planning import on_one_device
from support.tiny import write_tiny_model

PLATFORMS = ["gpu-h100-1", "tpu-v6e-1"]


def encoded(model, choose):
    architecture = open_model(model).architecture
    keys = (key for key in matrix_shapes(architecture) if not key[1].startswith("moe."))
    return dataclasses.replace(architecture, encodings=tuple((key, choose(*key)) for key in keys))


def backend_of(architecture, platform, **options):
    machine = dataclasses.replace(read_platform(platform).machine, free_host=2**60)
    return plan(architecture, machine, Task(on_one_device(**options))).backend


@pytest.mark.parametrize("model", ["granite-3.1-1b-a400m", "qwen3-30b-a3b", "mixtral-8x7b", "gemma4-26b-a4b"])
def test_real_models_get_our_kernels_in_every_encoding(model):
    encodings = list(ENCODINGS.values())
    architecture = encoded(model, lambda layer, path: encodings[((layer or 0) + len(path)) % len(encodings)])
    for platform in PLATFORMS:
        backend = backend_of(architecture, platform)
        assert backend.name.startswith("pallas") and not backend.failed and "fused" not in backend.expert_forms


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("odd", "op"), [("experts.down", "expert_ffn"), ("embedding", "linear")])
def test_xla_takes_a_matrix_that_no_kernel_can_and_says_why(platform, odd, op):
    groups_of_96 = Encoding("GPTQ", "u4", 8, (Factor("f16", 96),))
    architecture = encoded("qwen3-30b-a3b", lambda _, path: groups_of_96 if path == odd else ENCODINGS["Q4_0"])
    backend = backend_of(dataclasses.replace(architecture, tied_head=True, hidden=3072), platform)
    assert backend.failed == {op} and f"XLA computes {op}" in backend.reason and "96 inputs" in backend.reason


def test_the_fused_form_is_refused():
    with pytest.raises(UserError, match="fused, but no such kernel takes int4"):
        backend_of(
            open_model("qwen3-30b-a3b").architecture, PLATFORMS[0], weight_dtype="int4", kernels="expert_ffn=fused"
        )


@pytest.mark.slow
def test_the_tpus_kernels_lower_at_gemmas_sizes():
    """Its width is no multiple of a panel."""
    names = {"experts.gate": "Q5_K", "experts.up": "NVFP4", "experts.down": "AWQ"}
    architecture = encoded("gemma4-26b-a4b", lambda _, path: ENCODINGS[names.get(path, "Q8_0")])
    with lowering_for("tpu-v6e-1", architecture) as rig:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            cases = {case.name: case for case in kernel_cases(architecture, rig.dtype, rig.backend, 1024)}
        for name, count in {"coded_ffn": 2, "coded_backward": 3, "coded_linear": 2, "fp8_attention": 1}.items():
            assert len(kernels_in(jax.jit(cases[name].kernel).lower(*describe(cases[name].arguments, rig)))) == count


@pytest.mark.slow
def test_the_coded_cases_run(tmp_path):
    architecture = with_weight_dtype(open_model(str(write_tiny_model(tmp_path, "kernel_sized"))).architecture, "int8")
    rig = FirstDevice(jnp.dtype("bfloat16"), Backend("xla", "cpu"))
    cases = {
        case.name: case for case in kernel_cases(architecture, rig.dtype, rig.backend, 8) if case.stored == "coded"
    }
    assert set(cases) == {"coded_ffn", "coded_forward", "coded_backward", "coded_linear", "miss_copy"}
    for name in ("coded_ffn", "coded_linear", "miss_copy"):
        assert attempt(cases[name], "tiny", rig, "compared").error is None
