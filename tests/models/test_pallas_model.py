"""A tiny paged model through the accelerators' kernels, in their interpreters."""

import numpy as np
import pytest

from pagedmoe.kernels.backend import Backend
from support import gpu, tpu
from support.stepping import Stepper, load
from support.tiny import PROMPT, write_tiny_model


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
