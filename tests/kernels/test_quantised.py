"""The quantised format and its encoder."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.kernels.formats.quantised import quantised_shape
from pagedmoe.kernels.formats.quantised.decode import dequantise
from pagedmoe.kernels.formats.quantised.encode import quantise
from support.quantised import BF16, decoded, rounded

pytestmark = pytest.mark.parametrize("bits", [8, 4])


@pytest.mark.parametrize("width", [12, 96])
def test_xla_reads_the_format_as_described(bits, width):
    words = quantise(np.random.default_rng(0).normal(size=(3, width, 40)).astype(BF16), bits)
    np.testing.assert_array_equal(np.asarray(dequantise(words, width, bits), float), decoded(words, width, bits))


@given(
    seed=st.integers(0, 2**32), width=st.integers(1, 70), power=st.integers(-16, 3), shift=st.sampled_from([0, 1, -9])
)
def test_every_weight_comes_back_within_a_few_steps(bits, seed, width, power, shift):
    """Also in groups that are lopsided, constant, all zeros, or ruled by an outlier."""
    expert = np.random.default_rng(seed).standard_t(3, size=(3, width, 6)) + shift
    expert[..., 0], expert[..., 1] = 0, 0.7
    expert = (expert.clip(-127, 127) * 2.0**power).astype(BF16).astype(float)
    errors = abs(rounded(expert, bits) - expert)
    for top in range(0, width, 32):
        largest = abs(expert[:, top : top + 32]).max(1, keepdims=True)
        # The least scale adds its own step.
        assert (errors[:, top : top + 32] <= largest * 1.5 / 2 ** (bits - 1) + 2**-27).all()


def test_the_error_is_below_that_of_plain_rounding_with_as_many_bits(bits):
    expert = np.random.default_rng(0).normal(size=(3, 64, 256)).astype(BF16).astype(float)
    groups, half = expert.reshape(6, 32, 256), 2 ** (bits - 1)
    step = np.take_along_axis(groups, abs(groups).argmax(1)[:, None], 1) / -half
    plain = np.clip(np.rint(groups / step), -half, half - 1) * step
    assert ((rounded(expert, bits) - expert) ** 2).sum() < 0.8 * ((plain - groups) ** 2).sum()
    assert 16 * np.prod(quantised_shape(768, 2048, bits)) == (bits + 0.5) * 3 * 768 * 2048


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf, 1024, -1024])
def test_a_weight_that_no_scale_covers_is_refused(bits, value):
    expert = np.ones((3, 32, 32), BF16)
    expert[2, 31, 5] = value
    assert quantise(expert, bits) is None
