"""Indexed attention's forms for serving, against a mask over every token."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagedmoe.kernels import indexed_attention
from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.chips import H100
from pagedmoe.kernels.gpu import scalars, threads
from pagedmoe.kernels.gpu.floats import load_e4m3
from pagedmoe.kernels.indexed_attention import gpu, gpu_selection
from pagedmoe.kernels.indexed_attention.selection import Index
from pagedmoe.kernels.norms import Heads, RmsNorm
from pagedmoe.kernels.numerics import FP8
from pagedmoe.kernels.paged_attention.sequences import Sequences
from pagedmoe.models.trials.arrays import AnyDevice, draw
from pagedmoe.models.trials.mixers import MIXER_CASES
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.pools.buffers import Memories
from support.gpu import AMPERE, GPU, interpreted, slow
from support.gpu_threads import in_step
from support.indexed_cases import PAGE, SIZES, attended, drawn
from support.kernel_cases import assert_close


def test_xla_reads_what_the_reference_does():
    given = drawn([*range(90, 108), 0, 3, 700, 767], dtype=np.float32)
    actual, expected = (attended(Backend(name, "cpu"), *given) for name in ("xla", "reference"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def inputs_of(tokens):
    """For those of 120 random tokens, which no angle turns."""
    rng, size = np.random.default_rng(0), SIZES.index_size
    shapes = (
        (SIZES.heads, SIZES.head_size),
        *[(SIZES.kv_heads, SIZES.head_size)] * 2,
        (SIZES.index_heads, size),
        (size,),
    )
    *projected, queries, keys = (jnp.float32(rng.standard_normal((120, *shape))[tokens]) for shape in shapes)
    rotation = jnp.ones((len(keys), 1, 4)), jnp.zeros((len(keys), 1, 4))
    return Heads(tuple(projected), (None,) * 3, *rotation), Index(queries, keys, RmsNorm(1e-6), rotation)


def test_training_gives_the_same_outputs_with_too_few_tokens_to_select():
    run = jax.jit(lambda inputs: indexed_attention.over_segments(inputs, jnp.zeros(len(inputs[1].keys)), SIZES, 0.125))
    np.testing.assert_allclose(run(inputs_of(slice(99))), run(inputs_of(slice(120)))[:99], atol=1e-5)


def test_a_groups_key_is_the_same_from_this_step_or_from_an_fp8_cache():
    @jax.jit
    def step(cache, inputs, end):
        sequences = Sequences(jnp.int32([0, len(inputs[1].keys)]), end[None], jnp.int32([[1]]))
        return indexed_attention.step(inputs, cache, jnp.int32(0), sequences, SIZES, 0.125, Backend("xla", "cpu"))[1]

    empty = in_pieces = np.zeros((1, 2, 1, PAGE, SIZES.of_index.stop), np.uint8)
    for end in range(3, 13, 3):
        in_pieces = step(in_pieces, inputs_of(slice(end - 3, end)), np.int32(end))
    assert in_pieces[0, 1, 0, :12].any(1).all()
    np.testing.assert_array_equal(in_pieces, step(empty, inputs_of(slice(12)), np.int32(12)))


@pytest.mark.parametrize("group", [3, 4, 7, 20])
def test_a_sequence_goes_on_from_a_page_that_another_fills_in_the_same_step(group):
    sizes, backend = SIZES._replace(group=group, budget=1), Backend("xla", "cpu")

    @jax.jit
    def step(inputs, sequences):
        cache = jnp.zeros((1, 4, 1, 16, sizes.of_index.stop))
        return indexed_attention.step(inputs, cache, jnp.int32(0), sequences, sizes, 0.125, backend)

    both = Sequences(jnp.int32([0, 20, 36]), jnp.int32([20, 32]), jnp.int32([[0, 1], [0, 2]]))
    outputs, cache = step(inputs_of(np.r_[:20, 50:66, 100:104]), both)  # The last four are padding.
    alone = Sequences(jnp.int32([0, 32]), jnp.int32([32]), jnp.int32([[0, 2]]))
    expected, expected_cache = step(inputs_of(np.r_[:16, 50:66]), alone)
    np.testing.assert_allclose(cache[0, ::2], expected_cache[0, ::2], atol=1e-5)
    np.testing.assert_allclose(outputs[20:36], expected[16:], atol=1e-5)


@pytest.mark.parametrize(
    ("size", "group", "budget", "scale", "positions"),
    [
        (256, 4, 24, 1, [0, 94, 95, 98, 99, 100, 257, 703]),  # Around the budget.
        (128, 3, 5, 2.0**-60, [17, 3300]),  # More groups than one turn of the threads takes.
        (16, 1, 100, 2.0**100, [100, 130]),  # Some of the winners score nothing.
    ],
)
def test_a_gpu_lists_the_rows_of_the_best_groups(size, group, budget, scale, positions):
    sizes = SIZES._replace(index_size=size, group=group, budget=budget)
    (queries, rows), length = drawn(positions, sizes), (budget + 1) * group + 5
    queries = queries._replace(index_heads=(queries.index_heads * scale).astype(jnp.bfloat16))
    with in_step():
        lists = jax.jit(lambda *x: gpu_selection.list_rows(*x, sizes, length, H100._replace(cores=2)))(queries, rows)
        lists = np.asarray(lists)
    for listed, index, owner, position in zip(lists, *queries[1:], strict=True):
        own = (rows.pages[owner, :, None] + np.arange(PAGE)).ravel()[: position + 1]
        scores = (np.float64(index) @ np.float64(rows.values[own[group - 1 :: group], sizes.of_index]).T).clip(0).sum(0)
        groups = [*np.argsort(-scores, kind="stable")[:budget], len(scores)]
        expected = own[np.isin(np.arange(len(own)) // group, groups)]
        assert len(expected) == gpu_selection.count_keys(position, sizes)
        np.testing.assert_array_equal(listed, np.pad(expected, (0, length - len(expected)), constant_values=own[-1]))


def test_a_thread_widens_every_fp8_value():
    def body(block, given, _, out, __):
        for at, value in enumerate(load_e4m3(given.at[0], scalars.thread_number() % 16 * 16)):
            out[scalars.thread_number(), at] = value

    codes, shape = np.arange(256, dtype=np.uint8), threads.floats(threads.WARPGROUP, 16)
    with in_step():
        out = np.asarray(threads.run(body, "widen", codes[None], outputs=shape, threads=threads.WARPGROUP)[1])
    finite = codes % 128 != 127
    np.testing.assert_array_equal(out[:16].ravel()[finite], np.float32(codes.view(FP8))[finite])


@pytest.mark.parametrize(
    ("backend", "fp8", "positions", "split"),
    [
        (GPU, False, [2, 301], True),
        slow(GPU, True, [95, 400, 0], False),
        slow(AMPERE, False, [95, 400, 0], False),
        slow(AMPERE, True, [2, 301], True),
    ],
)
def test_a_gpu_attends_as_the_reference_does(backend, fp8, positions, split, monkeypatch):
    monkeypatch.setattr(gpu, "_MOST_QUERIES", 2)
    monkeypatch.setattr(gpu, "_LEAST_SPLIT_KEYS", 64 if split else 256)
    given = drawn(positions, fp8=fp8)
    with interpreted():
        actual = attended(backend, *given)
    assert_close(actual, attended(Backend("reference", "gpu"), *given).astype(np.float32), jnp.bfloat16)


@pytest.mark.slow
def test_the_trial_tells_a_wrong_selection(monkeypatch):
    real = open_model("qwen3.8-flash-next").architecture.layers[3].mixer
    small = dataclasses.replace(real, attention=dataclasses.replace(real.attention, head_size=64), budget=24)
    *_, case = MIXER_CASES[type(real)](small, GPU, 4)
    device = jax.sharding.make_single_device_sharding(jax.devices()[0])
    arguments = draw(case.arguments, AnyDevice(jnp.dtype(jnp.bfloat16), GPU, Memories(device, device)))
    expected, product = np.float32(case.reference(*arguments)), gpu_selection._product
    with interpreted():
        assert_close(case.kernel(*arguments), expected, jnp.bfloat16)
        monkeypatch.setattr(gpu_selection, "_product", lambda a, b: product(a[1:], b[1:]))
        assert np.abs(np.float32(case.kernel(*arguments)) - expected).max() > np.abs(expected).max() / 4


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"index_size": 96}, "the indexer has 2 heads of 96"),
        ({"index_heads": 9}, "the indexer has 9 heads of 128"),
        ({"head_size": 512}, "indexed attention has 3 heads of 512 for each key"),
    ],
)
def test_a_gpu_names_the_sizes_that_it_cannot_take(changes, reason):
    assert indexed_attention.unsupported(SIZES._replace(index_heads=4, index_size=256), jnp.bfloat16, GPU) is None
    assert indexed_attention.unsupported(SIZES._replace(**changes), jnp.bfloat16, GPU) == reason
