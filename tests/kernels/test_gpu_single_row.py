"""The GPU's product of one token with coded matrices, in the interpreter."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagedmoe.common.child import call_in_child
from pagedmoe.kernels.backend import COMPILER_OPTIONS
from pagedmoe.kernels.chips import H100
from pagedmoe.kernels.expert_ffn.gpu import split_ffn
from pagedmoe.kernels.expert_train.arrays import Forward, Inputs
from pagedmoe.kernels.expert_train.gpu import forward
from pagedmoe.kernels.formats.coded import Coded
from pagedmoe.kernels.gpu import single_row
from pagedmoe.kernels.linear import linear
from pagedmoe.kernels.linear.matrix import Dense
from pagedmoe.kernels.numerics import SILU
from pagedmoe.kernels.work import Work
from support import gpu
from support.encodings import ENCODINGS, coded_slots
from support.gpu import slow
from support.kernel_cases import assert_close, gated_ffn

BF16 = jnp.bfloat16
ONE_SM = H100._replace(cores=1)  # It takes the widest strips.
WORK = Work(np.int32([2, 0, 1]), np.int32([1, 0, 0]), np.int32(2))


def interpret(function, *arguments):
    with gpu.interpreted():
        return jax.device_get(jax.jit(function, compiler_options=COMPILER_OPTIONS)(*arguments))


def experts(names, width, hidden):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    slot, words, values = coded_slots("gpu", [(n, *s) for n, s in zip(names.split(), shapes, strict=True)], 2)
    return Coded(words, slot), np.array([[gate, up, down.T] for gate, up, down in values], float)


def check_dense(name):
    """There are ten runs, and the strip is padded."""
    slot, words, values = coded_slots("gpu", [(name, 50, 640)], 2)
    x, backend = np.random.default_rng(0).normal(size=(1, 640)).astype(BF16), dataclasses.replace(gpu.GPU, chip=ONE_SM)
    out = jax.jit(lambda index: linear(x, Dense(words[:, 0], index, slot), backend))(1)
    np.testing.assert_allclose(out, x.astype(float) @ values[1][0].T, atol=1e-3)


def check_four_warpgroups():
    with mock.patch.object(single_row, "_SM_WARPGROUPS", 4):
        assert single_row.choose_cut(ONE_SM, 1, 64, 640, 1).warpgroups == 4
        check_dense("Q4_K")


@pytest.mark.parametrize("name", [name if name == "Q4_K" else slow(name) for name in ENCODINGS])
def test_a_dense_product_is_exact_but_for_the_order_of_its_sum(name):
    with gpu.interpreted():
        check_dense(name)


@pytest.mark.slow
def test_warpgroups_with_unequal_shares_add_up_their_sums():
    """Each that waits at the barrier may hold one of XLA's threads, so the child has more."""
    call_in_child(gpu.interpret, check_four_warpgroups, time_limit=300, environment={"PJRT_NPROC": "8"})


@pytest.mark.slow
def test_a_token_gets_its_experts_in_the_first_row_of_each_listed_block():
    (weights, values), x = experts("Q5_K NVFP4 Q6_K", 96, 128), np.random.default_rng(0).normal(size=(1, 128))
    tokens, x = np.tile(np.arange(16, dtype=np.int32).clip(max=1), (3, 1)), x.astype(BF16)

    def run(work):
        return split_ffn(x, tokens, weights, work, jnp.zeros((3, 16, 128), BF16), activation=SILU, chip=ONE_SM)

    out = interpret(run, WORK)
    for block, slot in zip(WORK.blocks[:2], WORK.slots, strict=False):
        assert_close(out[block, :1], gated_ffn(x.astype(float), values[slot], SILU), BF16)
    assert not out[1].any() and not out[:, 1:].any()


@pytest.mark.slow
def test_biases_and_adapters_shift_a_single_tokens_products():
    (weights, values), rng = experts("MXFP4 MXFP4 MXFP4", 64, 192), np.random.default_rng(0)
    inputs = Inputs(*(rng.normal(size=(3, 16, size)).astype(BF16) for size in (192, 64, 64)))

    def run(work):
        results = Forward(*map(jnp.zeros_like, inputs[:2]))
        return forward(inputs, weights, work, results, activation=SILU, chip=ONE_SM, single=True)

    (out, inner), (x, *shifts) = (
        interpret(run, WORK._replace(size=np.int32(1))),
        (x[2, 0].astype(float) for x in inputs),
    )
    gate, up = (x @ values[1, matrix].T + shifts[matrix] for matrix in (0, 1))
    assert_close(inner[2, 0], expected := gate / (1 + np.exp(-gate)) * up, BF16)
    assert_close(out[2, 0], expected @ values[1, 2], BF16)
    assert not out[:2].any() and not out[2, 1:].any()
