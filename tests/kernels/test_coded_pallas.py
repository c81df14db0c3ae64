"""The GPU's and the TPU's kernels on coded weights, in their interpreters."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagedmoe.kernels import expert_ffn, expert_train
from pagedmoe.kernels.backend import COMPILER_OPTIONS
from pagedmoe.kernels.expert_train.arrays import Backward, Forward, Inputs
from pagedmoe.kernels.formats.coded import Coded
from pagedmoe.kernels.formats.coded.tiles import Arithmetic, decode_run, windows
from pagedmoe.kernels.gpu import decoding
from pagedmoe.kernels.linear import linear
from pagedmoe.kernels.linear.matrix import Dense
from pagedmoe.kernels.numerics import SILU
from pagedmoe.kernels.tpu import coded as tpu_coded
from pagedmoe.kernels.work import Work
from support import gpu, tpu
from support.encodings import ENCODINGS, coded_slots
from support.gpu import slow
from support.gpu_inline import picked_bytes
from support.kernel_cases import assert_close, gated_ffn

BF16 = jnp.bfloat16
# With few SMs, a thread block takes several tiles.
HOPPER, AMPERE = (dataclasses.replace(each, chip=each.built_for._replace(cores=1)) for each in (gpu.GPU, gpu.AMPERE))
BACKENDS = {"hopper": HOPPER, "ampere": AMPERE, "tpu": tpu.TPU, "wide": gpu.GPU}
WORK = Work(np.int32([2, 0, 1]), np.int32([1, 0, 0]), np.int32(2))


def interpret(backend, function, *arguments):
    with gpu.interpreted() if backend.platform == "gpu" else tpu.interpreted(cores=2):
        return jax.device_get(jax.jit(function, compiler_options=COMPILER_OPTIONS)(*arguments))


def experts(backend, names, width, hidden):
    """Two of them, and their weights [2, 3, F, H]."""
    shapes = (width, hidden), (width, hidden), (hidden, width)
    slot, words, values = coded_slots(
        backend.platform, [(n, *s) for n, s in zip(names.split(), shapes, strict=True)], 2
    )
    return Coded(words, slot), np.array([[gate, up, down.T] for gate, up, down in values], float)


@pytest.mark.parametrize("inputs", [32, slow(64)])
def test_a_run_of_any_encoding_decodes_to_its_weights(inputs, monkeypatch):
    """A GPU's own arithmetic must give the very same values."""
    monkeypatch.setattr(decoding, "pick_bytes", picked_bytes)
    slot, words, (values,) = coded_slots("gpu", [(name, 64, 512) for name in ENCODINGS], 1)

    def decode(matrix, run):
        def read(window, block):
            window = windows(matrix, inputs)[window]
            top = matrix.first_row + (window.first_block(run) + block) * window.plane.stride
            return jax.lax.dynamic_slice_in_dim(words[0, 0], top, window.plane.stride)

        kinds = Arithmetic(), decoding.GpuArithmetic(None)
        return [decode_run(matrix, inputs, run, read, lambda row, like: row, jnp.float32, kind) for kind in kinds]

    decoded = jax.jit(lambda runs: jax.lax.map(lambda run: [decode(matrix, run) for matrix in slot], runs))
    for name, (actual, on_gpu), expected in zip(ENCODINGS, decoded(np.arange(512 // inputs)), values, strict=True):
        np.testing.assert_allclose(actual.reshape(512, 64).T, expected, rtol=1e-6, atol=1e-7, err_msg=name)
        np.testing.assert_array_equal(on_gpu, actual, err_msg=name)


@pytest.mark.parametrize(
    ("name", "encodings", "rows", "width", "hidden"),
    [
        slow("hopper", "Q5_K NVFP4 Q6_K", 16, 96, 128),
        slow("ampere", "Q4_0 FP8 bfloat16", 16, 64, 192),
        slow("tpu", "Q4_K MXFP4 Q5_0", 16, 192, 128),
    ],
)
def test_serving(name, encodings, rows, width, hidden):
    """A block must also have the same bits when it is the only work."""
    backend, rng = BACKENDS[name], np.random.default_rng(0)
    (weights, values), kernels = experts(backend, encodings, width, hidden), backend.module(expert_ffn.__name__)
    x, tokens = rng.normal(size=(20, hidden)).astype(BF16), rng.integers(20, size=(3, rows), dtype=np.int32)
    ffn = partial(kernels.expert_ffn, x[tokens]) if name == "tpu" else partial(kernels.split_ffn, x, tokens)

    def run(work):
        return ffn(weights, work, jnp.zeros((3, rows, hidden), BF16), activation=SILU, **backend.options("expert_ffn"))

    alone = Work(np.int32([0, 0, 0]), np.int32([0, 0, 0]), np.int32(1))
    out, one = interpret(backend, partial(jax.lax.map, run), jax.tree.map(lambda *each: np.stack(each), WORK, alone))
    for block, slot in zip(WORK.blocks[:2], WORK.slots, strict=False):
        assert_close(out[block], gated_ffn(x[tokens[block]].astype(float), values[slot], SILU), BF16)
    np.testing.assert_array_equal(one[0], out[0])
    assert not out[1].any() and not one[1:].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "encodings", "rows", "width", "hidden"),
    [
        ("hopper", "Q4_1 Q8_0 AWQ", 64, 64, 128),
        ("ampere", "W4A16 int6 Q4_0", 64, 64, 96),
        ("tpu", "Q4_1 FP8 Q6_K", 32, 256, 256),
        ("tpu", "MXFP4 MXFP4 MXFP4", 16, 192, 192),
    ],
)
def test_training(name, encodings, rows, width, hidden, monkeypatch):
    monkeypatch.setattr(tpu_coded, "MOST_PANELS", 1)
    backend, rng = BACKENDS[name], np.random.default_rng(0)
    (weights, values), kernels = experts(backend, encodings, width, hidden), backend.module(expert_train.__name__)
    x, d_out, *shifts = (rng.normal(size=(3, rows, n)).astype(BF16) for n in (hidden, hidden, width, width, width))
    work, options = WORK._replace(size=np.int32(1)), {"activation": SILU, **backend.options("expert_train")}

    def both_passes(weights):
        inputs, wide, narrow = Inputs(x, *shifts[:2]), jnp.zeros_like(x), jnp.zeros_like(shifts[0])
        return (
            *kernels.forward(inputs, weights, work, Forward(wide, narrow), **options),
            *kernels.backward(inputs, d_out, shifts[2], weights, work, Backward(wide, *[narrow] * 4), **options),
        )

    results = interpret(backend, both_passes, weights)
    (w_gate, w_up, w_down), (x, d_out, *shifts) = values[1], (each[2].astype(float) for each in (x, d_out, *shifts))
    gate, up, d_inner = x @ w_gate.T + shifts[0], x @ w_up.T + shifts[1], d_out @ w_down.T + shifts[2]
    sigmoid = 1 / (1 + np.exp(-gate))
    inner, d_gate, d_up = (
        gate * sigmoid * up,
        d_inner * up * sigmoid * (1 + gate * (1 - sigmoid)),
        d_inner * gate * sigmoid,
    )
    expected = inner @ w_down, inner, d_gate @ w_gate + d_up @ w_up, d_gate, d_up, inner, d_inner
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual[2], wanted, BF16)
        assert not actual[:2].any()


@pytest.mark.parametrize(
    ("name", "encodings", "tokens", "outputs", "inputs"),
    [
        slow("wide", "Q4_K", 1, 50, 512),  # The sum is cut in two.
        slow("ampere", "Q8_0 Q4_0", 130, 70, 64),
        slow("tpu", "Q6_K Q4_K", 20, 300, 96),  # Two blocks, and two groups of which the last is padded.
    ],
)
def test_the_dense_product_and_its_gradient_follow_each_layers_encoding(
    name, encodings, tokens, outputs, inputs, monkeypatch
):
    for target in ("tpu.coded.MOST_PANELS", "linear.tpu.MOST_PANELS"):
        monkeypatch.setattr(f"pagedmoe.kernels.{target}", 2)
    monkeypatch.setattr("pagedmoe.kernels.linear.tpu._MOST_ROWS", 16)
    backend = BACKENDS[name]
    layers = [coded_slots(backend.platform, [(each, outputs, inputs)], 1) for each in encodings.split()]
    stack = np.stack([np.resize(words, layers[0][1].shape)[0, 0] for _, words, _ in layers])
    x, d_out = (np.random.default_rng(0).normal(size=(tokens, size)).astype(BF16) for size in (inputs, outputs))

    def run(index):
        matrix = Dense(stack, index, tuple(slot[0] for slot, *_ in layers), index)
        out, pull_back = jax.vjp(lambda x: linear(x, matrix, backend), x)
        return out, *pull_back(d_out.astype(jnp.float32))

    results = interpret(backend, partial(jax.lax.map, run), np.arange(len(layers)))
    for out, d_x, (*_, ((weights,),)) in zip(*results, layers, strict=True):
        assert_close(out, x.astype(float) @ weights.T, BF16)
        assert_close(d_x, d_out.astype(float) @ weights, BF16)
