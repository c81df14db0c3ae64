"""A tiny paged model through the accelerators' kernels, in their interpreters."""

from unittest import mock

import numpy as np
import pytest

from pagedmoe.kernels.backend import Backend
from pagedmoe.paging.gpu import waves
from support import gpu, tpu
from support.gguf_files import mixed_model, write
from support.stepping import Stepper, load
from support.tiny import PROMPT, resized_model, write_checkpoint, write_tiny_model


def greedy(model):
    stepper = Stepper(model)
    logits = [stepper.feed(PROMPT[:14], bucket=16)[-1]]
    for _ in range(3):
        logits.append(stepper.feed([logits[-1].argmax()])[0])
    assert sum(traffic.misses for traffic in stepper.traffic[1:]) > 0
    return np.stack(logits)


@pytest.mark.parametrize(
    ("backend", "interpreted"), [(tpu.TPU, tpu.interpreted), (gpu.GPU, gpu.interpreted)], ids=["tpu", "gpu"]
)
@pytest.mark.parametrize(
    "options",
    [
        {"resident_experts": 0.5},
        pytest.param({"resident_experts": 0.15, "expert_dtype": "int4"}, marks=pytest.mark.slow),
    ],
    ids=["bfloat16", "int4"],
)
def test_generates_the_tokens_of_the_reference(backend, interpreted, options, tmp_path):
    folder = write_tiny_model(tmp_path, "kernel_sized")
    expected = greedy(load(folder, Backend("reference", "cpu"), "bfloat16", **options))
    model = load(folder, backend, "bfloat16", **options)
    with interpreted():
        actual = greedy(model)
    assert actual.argmax(1).tolist() == expected.argmax(1).tolist()
    np.testing.assert_allclose(actual, expected, atol=2**-5 * np.abs(expected).max(), rtol=0)


@pytest.mark.slow
def test_a_gpu_pages_layers_that_differ_in_their_encodings(tmp_path):
    """As those of a Q4_K_M file do. Only the call for a layer's own encoding may compute, or copy its misses."""
    file = write(tmp_path / "mixed.gguf", *mixed_model(tmp_path, width=256, head=128)[0])
    expected = greedy(load(file, Backend("reference", "cpu"), "bfloat16", resident_experts=0.25))
    model = load(file, gpu.GPU, "bfloat16", resident_experts=0.25)
    assert model.backend.is_pallas("expert_ffn")
    with gpu.interpreted():
        np.testing.assert_allclose(greedy(model), expected, atol=2**-5 * np.abs(expected).max(), rtol=0)


def test_a_cache_that_is_padded_for_a_tpu_gives_the_same_logits(tmp_path):
    folder = write_tiny_model(tmp_path, "gpt_oss")
    plain, padded = (load(folder, Backend("xla", name), "float32", resident_experts=0.5) for name in ("cpu", "tpu"))
    assert padded.architecture.mixers[0].state.width % 128
    np.testing.assert_allclose(greedy(padded), greedy(plain), atol=1e-5)


@pytest.mark.slow
def test_biased_experts_take_the_gpus_routing_and_pager(tmp_path):
    sizes = {"gate_up_proj": (6, 32, 128), "gate_up_proj_bias": (6, 128), "down_proj": (6, 64, 32)}
    sizes |= {"down_proj_bias": (6, 32), "o_proj.weight": (32, 256)}
    for name, outputs in ("q", 256), ("k", 128), ("v", 128):
        sizes |= {f"{name}_proj.weight": (outputs, 32), f"{name}_proj.bias": (outputs,)}
    folder = write_checkpoint(tmp_path, *resized_model("gpt_oss", sizes, intermediate_size=64, head_dim=64))
    expected = greedy(load(folder, Backend("reference", "cpu"), "bfloat16", resident_experts=0.5))
    models = [load(folder, gpu.GPU, "bfloat16", resident_experts=share) for share in (0.2, 0.7)]
    with gpu.interpreted(), mock.patch.object(waves, "plan_waves", wraps=waves.plan_waves) as planned:
        in_waves, roomy = map(greedy, models)
    assert planned.called
    np.testing.assert_array_equal(in_waves, roomy)
    np.testing.assert_allclose(roomy, expected, atol=2**-5 * np.abs(expected).max(), rtol=0)
