"""The delta rule's forms for serving and for training, against a token after another."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagedmoe.kernels import delta_rule, delta_training
from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.delta_rule.inputs import Inputs, Sizes
from pagedmoe.kernels.paged_attention.sequences import Sequences
from pagedmoe.models.machine.backends import load_host_functions
from support import tpu
from support.gpu_threads import in_step

SIZES, TOKENS = Sizes(2, 4, 32, 64, 4), 160
# For each step, each sequence's tokens and its row of the table. Later steps go on from the states kept on the way.
STEPS = [
    [(150, [9, 2, 1, 70, 2, 150, 3]), (1, [9, 1, 4]), (0, []), (5, [9, 5, 5])],
    [(1, [3, 151, 3]), (66, [2, 136, 6]), (2, [1, 3, 7, 4, 8]), (1, [4, 2, 0])],
    [(3, [2, 73, 2]), (1, [7, 4, 7]), (2, [0, 4, 0]), (1, [3, 152, 3])],
]


def random_inputs(dtype, seed, sizes=SIZES, tokens=TOKENS):
    """Neighbouring tokens are alike and hardly decay, which is what makes a chunk's equations hard to solve."""
    normal, gates = np.random.default_rng(seed).standard_normal, (tokens, sizes.value_heads)
    channels = normal((tokens, sizes.channels)) * 0.3 + normal(sizes.channels)
    rest = normal((4, sizes.channels)), -np.exp(3 * normal(gates) - 4), 1 / (1 + np.exp(normal(gates) - 2))
    return Inputs(jnp.asarray(channels, dtype), *(jnp.float32(x) for x in rest))


def sequences_of(step):
    table = np.int32([np.pad(row, (0, 7 - len(row))) for _, row in step])
    return Sequences(np.cumsum([0, *(count for count, _ in step)], dtype=np.int32), table[:, 1::2].max(1), table)


def backend_of(name):
    return Backend(name, name.partition("-")[2] or "cpu")


def outputs(name, dtype, steps=STEPS, sizes=SIZES, tokens=TOKENS):
    @jax.jit
    def step(inputs, cache, layer, sequences):
        arranged = delta_rule.arrange(sequences, tokens, backend_of(name))
        return delta_rule.step(inputs, cache, layer, arranged, sizes, backend_of(name))

    cache, outs = jnp.full((2, 10, *sizes.block_shape), np.nan), []
    for seed, sequences in enumerate(steps):
        out, cache = step(random_inputs(dtype, seed, sizes, tokens), cache, np.int32(1), sequences_of(sequences))
        outs.append(np.float32(out))
    assert np.isnan(cache[0]).all() and np.isnan(cache[1, 9]).all()
    return np.stack(outs)


def test_xla_goes_on_from_every_kept_state():
    expected = outputs("reference", jnp.float32)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(outputs("xla", jnp.float32), expected, atol=1e-5, rtol=0)


def test_the_native_kernel_differs_by_a_rounding_of_its_output():
    if why := load_host_functions():
        pytest.skip(why)
    np.testing.assert_allclose(outputs("native", jnp.bfloat16), outputs("reference", jnp.bfloat16), 2**-7, 1e-5)


def test_the_gpu_kernels_go_on_from_every_kept_state_without_a_race():
    with in_step():
        found = outputs("pallas-gpu", jnp.float32)
    np.testing.assert_allclose(found, outputs("reference", jnp.float32), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dma", ["on_wait", tpu.slow("eager")])
def test_so_does_the_tpu_kernel(dma, monkeypatch):
    monkeypatch.setattr("pagedmoe.kernels.delta_rule.tpu._TILE", 8)
    steps = [
        [(9, [9, 2, 1, 7, 2, 9, 3]), (1, [9, 1, 4]), (0, []), (2, [9, 2, 5])],
        [(1, [3, 10, 3]), (2, [2, 9, 6]), (2, [1, 3, 7, 4, 8]), (1, [4, 2, 0])],
        [(0, []), (1, [7, 4, 7]), (0, []), (0, [])],
        [(0, [])] * 4,
    ]
    given = jnp.float32, steps, Sizes(2, 4, 128, 128, 4), 13
    with tpu.interpreted(dma=dma):
        found = outputs("pallas-tpu", *given)
    np.testing.assert_allclose(found, outputs("reference", *given), atol=1e-5, rtol=0)


def both_passes(name, lengths, sizes=SIZES, first_scored=0):
    """The outputs and the inputs' gradients, in float32 for every back end."""
    inputs, segments = random_inputs(jnp.float32, 0, sizes, sum(lengths)), np.repeat(range(len(lengths)), lengths)
    d_out = np.random.default_rng(1).standard_normal((sum(lengths), sizes.value_heads, sizes.value_size), np.float32)
    d_out[:first_scored] = 0

    def run(inputs, segments, d_out):
        out, pull_back = jax.vjp(lambda x: delta_training.over_segments(x, segments, sizes, backend_of(name)), inputs)
        return out, *pull_back(d_out)

    return jax.tree.map(np.asarray, jax.jit(run)(inputs, segments, d_out))


def test_a_packed_example_gives_the_outputs_that_it_is_served_with():
    lengths = [70, 1, 2, 87]
    alone = outputs("reference", jnp.float32, [[(count, [9, count, block]) for block, count in enumerate(lengths)]])
    np.testing.assert_allclose(both_passes("reference", lengths)[0], alone[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "lengths", "sizes", "running"),
    [
        ("xla", [70, 1, 2, 87], SIZES, contextlib.nullcontext),
        ("native", [70, 1, 2, 87], SIZES, contextlib.nullcontext),
        ("pallas-gpu", [5, 1, 18], SIZES, in_step),
        ("pallas-tpu", [20, 1, 250], Sizes(2, 4, 128, 128, 4), tpu.interpreted),
    ],
)
def test_training_gives_the_gradients_of_the_definition_and_none_to_another_example(name, lengths, sizes, running):
    if name == "native" and (why := load_host_functions()):
        pytest.skip(why)
    others = sum(lengths[:-1])
    with running():
        _, slopes = found = both_passes(name, lengths, sizes, others)
    expected = both_passes("reference", lengths, sizes, others)
    for own, its in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(own, its, atol=1e-5 * abs(its).max(), rtol=0, equal_nan=False)
    for slope in (slopes.channels, slopes.log_decay, slopes.strength):
        assert not slope[:others].any() and np.isfinite(slope).all() and slope[others + 1 :].any()
