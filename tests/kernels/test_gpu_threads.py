"""The GPU's small kernels against XLA's ops, and the checks of the machine that runs them here."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from pagedmoe.kernels import norms, routing
from pagedmoe.kernels.backend import COMPILER_OPTIONS, Backend
from pagedmoe.kernels.expert_ffn.groups import group_by_expert
from pagedmoe.kernels.gpu import threads
from pagedmoe.kernels.gpu.floats import e4m3_bits
from pagedmoe.kernels.linear.matrix import Dense
from pagedmoe.kernels.numerics import to_fp8
from pagedmoe.kernels.paged_attention import arrange, attend_step
from pagedmoe.kernels.paged_attention.sequences import Sequences
from pagedmoe.models.trials.arrays import AnyDevice
from pagedmoe.models.trials.attempt import attempt
from pagedmoe.models.trials.pager import PagerCase
from pagedmoe.models.trials.small_kernels import small_cases
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.pools.buffers import Memories
from support.gpu import GPU, interpreted
from support.gpu_threads import in_step
from support.kernel_cases import assert_close
from support.tiny import write_tiny_model

BF16 = jnp.bfloat16
XLA = Backend("xla", "gpu")


def run(function, *arguments):
    with in_step():
        return jax.device_get(jax.jit(function, compiler_options=COMPILER_OPTIONS)(*arguments))


@pytest.mark.parametrize(
    ("phase", "fault"),
    [
        (lambda block, out: block.each(2, lambda i: out.__setitem__(0, i)), "two threads write"),
        (lambda block, out: block.each(2, lambda i: out.__setitem__(i, out[1 - i])), "writes what another reads"),
        (lambda block, out: block.each(3, lambda i: out.__setitem__(i, i)), "invalid entry"),
        (lambda block, out: block.each(2, lambda i: pl.when(i > 0)(lambda: block.each(1, print))), "barrier"),
    ],
)
def test_a_fault_fails_the_run(phase, fault):
    def body(block, _, out, *__):
        phase(block, out)

    with pytest.raises(Exception, match=fault):
        run(lambda x: threads.run(body, "faulty", (), updated=x)[0], np.zeros(2, np.int32))


@pytest.mark.parametrize(
    ("tokens", "real", "top_k", "experts", "rows", "renormalise"),
    [
        (1, 1, 8, 128, 16, True),
        (4, 3, 2, 5, 16, False),
        (64, 61, 8, 128, 16, True),
        (50, 50, 3, 6, 32, None),
        (400, 330, 3, 6, 64, None),  # Three chunks, which divide tokens. The last is short, and all padding.
        (130, 130, 8, 40, 16, True),
    ],
)
def test_routing_gives_the_choices_and_groups_of_xla(tokens, real, top_k, experts, rows, renormalise):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(tokens, experts)).round(1).astype(np.float32)  # With ties, and zeros of both signs.
    logits[real:] = np.nan
    scales = None if renormalise else rng.normal(size=experts).astype(BF16)
    before = rng.integers(9, size=(3, experts), dtype=np.int32)

    def both(logits, scales, before):
        rule = routing.Softmax(logits, top_k, bool(renormalise), scales)
        ids, gates = choices = routing.choose(rule)
        ids = jnp.where(jnp.arange(tokens)[:, None] < real, ids, experts)
        routed = routing.route(
            choices if renormalise is None else rule, jnp.int32(real), jnp.int32(2), before, rows, GPU
        )
        return routed, ids, gates, group_by_expert(ids, experts, rows)

    routed, ids, gates, groups = run(both, logits, scales, before)
    jax.tree.map(np.testing.assert_array_equal, (routed.choices.expert_ids, routed.groups), (ids, groups))
    np.testing.assert_allclose(routed.choices.gates[:real], gates[:real], rtol=1e-5)
    np.testing.assert_array_equal(routed.sizes, [*before[:2], groups.sizes])
    used, own_rows = np.flatnonzero(groups.block_experts < experts), np.arange(groups.row_tokens.size)
    assert routed.work.blocks[: routed.work.size].tolist() == used.tolist()
    np.testing.assert_array_equal(routed.work.slots[used], 2 * experts + groups.block_experts[used])
    expected = np.where(groups.row_tokens.ravel() < tokens, own_rows, len(own_rows))
    np.testing.assert_array_equal(routed.real_rows.ravel(), expected)


@pytest.mark.parametrize(("tokens", "hidden", "dtype"), [(1, 512, BF16), (3, 328, jnp.float32)])
def test_a_norm_and_its_products(tokens, hidden, dtype):
    rng = np.random.default_rng(0)
    x, scales, *stacks = (
        rng.normal(size=(*shape, hidden)).astype(BF16) for shape in [(tokens,), (2,), (2, 16), (3, 5)]
    )

    def project(backend, x, scales, stacks):
        norm = norms.RmsNorm(1e-2, scales, jnp.int32(1))
        return norms.project(x, norm, [Dense(stack, jnp.int32(len(stack) - 1)) for stack in stacks], dtype, backend)

    def gradient(backend, x, *rest):
        return jax.grad(lambda x: project(backend, x, *rest)[1][1].astype(jnp.float32).sum())(x)

    for function in (project, gradient):
        ours, expected = (jax.tree.leaves(run(partial(function, x_), x, scales, stacks)) for x_ in (GPU, XLA))
        for own, its in zip(ours, expected, strict=True):
            assert own.dtype == its.dtype
            assert_close(own, its.astype(float), BF16)


def test_every_bfloat16_becomes_the_fp8_of_xla():
    def body(block, values, _, out, __):
        block.each(512, lambda i: out.__setitem__(block.index * 512 + i, e4m3_bits(values[block.index * 512 + i])))

    values, out = np.arange(2**16, dtype=np.uint16).view(BF16), jax.ShapeDtypeStruct((2**16,), jnp.uint8)
    ours, expected = run(lambda x: (threads.run(body, "fp8", x, outputs=out, blocks=128)[1], to_fp8(x)), values)
    np.testing.assert_array_equal(ours.view(expected.dtype).astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "normed", "cache_type"),
    [
        (6, 2, 64, 32, (True, True, False), BF16),
        pytest.param(12, 1, 128, 32, (False, False, True), np.uint8, marks=pytest.mark.slow),
    ],
)
def test_a_step_of_attention_finishes_its_heads_and_fills_the_cache(heads, kv_heads, size, pairs, normed, cache_type):
    rng, tokens = np.random.default_rng(0), 6
    sequences = Sequences(
        np.int32([0, 1, 1, 4]), np.int32([300, 0, 65]), rng.permutation(15).reshape(3, 5).astype(np.int32)
    )
    cache = rng.normal(size=(2, 15, 2, 64, kv_heads * size)).astype(BF16)
    cache = cache if cache_type == BF16 else np.asarray(to_fp8(cache)).view(cache_type)
    q, k, v = (rng.normal(size=(tokens, count, size)).astype(BF16) for count in (heads, kv_heads, kv_heads))
    scales, angles = (
        rng.normal(size=(2, 2, size)).astype(BF16),
        rng.normal(size=(tokens, 1, pairs)).astype(np.float32),
    )
    each = norms.RmsNorm(1e-6, scales[0], np.int32(1)), norms.RmsNorm(1e-6, scales[1], np.int32(0)), norms.RmsNorm(1e-6)
    inputs = norms.Heads(
        (q, k, v), tuple(x if on else None for x, on in zip(each, normed, strict=True)), np.cos(angles), np.sin(angles)
    )

    def step(backend, inputs, cache, sequences):
        arranged = arrange(sequences, q.shape, kv_heads, backend)
        return attend_step(inputs, cache, jnp.int32(1), arranged, scale=0.1, window=None, backend=backend)

    with interpreted():
        out, filled = run(partial(step, GPU), inputs, cache, sequences)
    in_xla = dataclasses.replace(GPU, failed=frozenset({"norms", "paged_attention"}))
    expected, its_cache = run(partial(step, in_xla), inputs, cache, sequences)
    assert_close(out, expected.astype(float), BF16)
    assert not out[4:].any() and (filled != cache).any((2, 3, 4)).sum() == 3
    assert (filled != its_cache).sum() <= 2  # A sum in another order can round a value the other way.


@pytest.mark.slow
def test_the_trials_of_these_kernels_pass(tmp_path):
    architecture = open_model(str(write_tiny_model(tmp_path, "kernel_sized"))).architecture
    rig = AnyDevice(jnp.dtype(BF16), GPU, Memories.of(jax.devices()[0]))
    with interpreted():
        results = [
            attempt(case, "tiny", rig, "compared")
            for case in (*small_cases(architecture, GPU), PagerCase(architecture))
        ]
    assert [(result.name, result.error) for result in results] == [
        (name, None) for name in ["norms"] * 2 + ["routing"] * 6 + ["pager"]
    ]
