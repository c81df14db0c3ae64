"""Whole models whose matrices are coded."""

import numpy as np
import pytest

from pagedmoe.kernels.formats.coded.quantise import INT4, INT6, quantise
from support.stepping import Stepper, load
from support.tiny import PROMPT, tiny_model, write_checkpoint, write_tiny_model
from support.training import Training, assert_gradients_close


def logits(model):
    stepper = Stepper(model)
    return np.concatenate([stepper.feed(PROMPT[:16]), stepper.feed(PROMPT[16:17], bucket=16)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), "kernel_sized")


@pytest.fixture(scope="module")
def dequantised(tmp_path_factory):
    config, tensors = tiny_model("kernel_sized")
    for name, values in tensors.items():
        if values.ndim == 2 and not name.endswith(".gate.weight"):
            tensors[name] = quantise(values, INT4 if ".layers." in name else INT6).values()
    return write_checkpoint(tmp_path_factory.mktemp("plain"), config, tensors)


def test_logits_are_those_of_the_dequantised_weights_at_every_residency(folder, dequantised):
    resident, paged = load(folder, weight_dtype="int4"), load(folder, weight_dtype="int4", resident_experts=0.25)
    assert (paged.plan.slots, paged.plan.demand.count) == (2, 8)
    np.testing.assert_array_equal(logits(paged), logits(resident))
    np.testing.assert_allclose(logits(resident), logits(load(dequantised)), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_lora_gets_the_gradients_of_the_dequantised_weights(folder, dequantised):
    paged = Training(load(folder, weight_dtype="int4", resident_experts=0.5)).gradients()
    assert_gradients_close(paged, Training(load(dequantised)).gradients())
