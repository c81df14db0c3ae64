import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.formats.coded import PANELS
from pagedmoe.kernels.formats.coded.decode import decode, decode_outputs, field_values
from pagedmoe.kernels.formats.coded.encoding import KINDS
from pagedmoe.kernels.formats.coded.quantise import INT4, INT6, INT8, quantise
from pagedmoe.kernels.formats.coded.random import random_matrix
from pagedmoe.kernels.linear import linear, xla
from pagedmoe.kernels.linear.matrix import Dense
from support.encodings import ENCODINGS, coded_slots
from support.kernel_cases import assert_close


@pytest.mark.parametrize("kind", ["i8", "e2m1", "e4m3", "e8m0", "f16", "bf16"])
def test_every_finite_number_decodes_as_numpy_reads_it(kind):
    bits, dtype = KINDS[kind]
    fields = np.arange(kind == "e8m0", 2**bits, dtype=np.uint32)  # The least e8m0 is taken for zero.
    with np.errstate(invalid="ignore"):
        expected = fields.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32)
    actual = np.asarray(jax.jit(field_values, static_argnums=1)(fields, kind))
    np.testing.assert_array_equal(actual[np.isfinite(expected)], expected[np.isfinite(expected)])


@pytest.mark.parametrize("platform", PANELS)
def test_packed_words_decode_to_the_weights(platform):
    """Neither size is a whole number of panels or blocks, and a span of 256 is cut."""
    slot, words, (values,) = coded_slots(platform, [(name, 70, 288) for name in ENCODINGS], 1)
    chosen = np.array([69, 0, 33])
    run = jax.jit(lambda words: ([decode(words, matrix).T for matrix in slot], decode_outputs(words, slot[4], chosen)))
    decoded, rows = run(words[0, 0])
    for name, actual, expected in zip(ENCODINGS, decoded, values, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7, err_msg=name)
        assert 0.3 < expected.std() * 288**0.5 < 3, name
    np.testing.assert_allclose(rows, values[4][chosen], rtol=1e-6, atol=1e-7)


@given(st.sampled_from(list(ENCODINGS.values())), st.integers(1, 24), st.integers(1, 24), st.integers(0, 3))
def test_the_parts_of_a_matrix_hold_its_weights(encoding, units, part_units, part):
    whole, size = random_matrix(np.random.default_rng(0), encoding, 3, 32 * units, 1), 32 * part_units
    expected = np.pad(whole.values(), ((0, 2), (0, 4 * size)))[:, part * size :][:, :size]
    np.testing.assert_array_equal(whole.part(part * size, 5, size).values(), expected)


@pytest.mark.parametrize(("encoding", "bits"), [(INT4, 4), (INT6, 6), (INT8, 8)])
def test_the_quantiser_beats_rounding_to_the_largest_weight(encoding, bits):
    matrix = np.random.default_rng(0).standard_t(5, (70, 1024)).astype(jnp.bfloat16)
    matrix[3] = 0
    exact, half = matrix.astype(np.float64).reshape(-1, 32), 2 ** (bits - 1)
    step = np.take_along_axis(exact, np.abs(exact).argmax(1)[:, None], 1) / -half + 1e-30
    simple = np.clip(np.rint(exact / step), -half, half - 1) * step
    values = quantise(matrix, encoding).values()
    assert np.square(values.reshape(-1, 32) - exact).sum() < np.square(simple - exact).sum()
    assert not values[3].any()


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_weight_that_no_scale_holds_is_seen(bad):
    matrix = np.ones((2, 64), np.float32)
    assert quantise(matrix, INT8).is_finite()
    matrix[1, 40] = bad
    assert not quantise(matrix, INT8).is_finite()


def test_the_dense_product_and_its_gradient_follow_each_layers_encoding(monkeypatch):
    monkeypatch.setattr(xla, "PIECE_WEIGHTS", 2 * 32 * 64)  # Three panels, in two pieces that overlap.
    layers = [coded_slots("cpu", [(name, 70, 64)], 1) for name in ("Q6_K", "Q4_K")]
    stack = np.stack([np.resize(words, layers[0][1].shape)[0, 0] for _, words, _ in layers])
    x, d_out = (np.random.default_rng(0).normal(size=(5, size)).astype(np.float32) for size in (64, 70))

    @jax.jit
    def run(index):
        matrix = Dense(stack, index, tuple(slot[0] for slot, *_ in layers), index)
        out, pull_back = jax.vjp(lambda x: linear(x, matrix, Backend("xla", "cpu")), x)
        return out, *pull_back(d_out)

    for index, (*_, ((weights,),)) in enumerate(layers):
        out, d_x = run(index)
        assert_close(out, x @ weights.T.astype(float), jnp.float32)
        assert_close(d_x, d_out @ weights.astype(float), jnp.float32)
