import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.packing import PACKED_DTYPE, pack, packed_shape, unpack
from pagedmoe.models.weights.source import open_model

BF16 = jnp.bfloat16
ONE = 0x3F80


def read_as_documented(packed, width):
    """An unpacker that shares nothing with the product's: it follows docs/internals/packing.md."""
    hidden = packed.shape[2]
    bits = np.zeros((3, width, hidden), np.uint16)
    for matrix, out in zip(packed.astype(np.int64), bits, strict=True):
        for strip in range(width // 64):
            words, (band, place) = matrix[48 * strip :][:48], divmod(strip, hidden // 128)
            record = matrix[width * 3 // 4 + 8 * band :, 128 * place :][:8, :128]
            spare = words // 2048 % 16
            last = spare[:16] + 16 * spare[16:32] + 256 * (spare[32:] % 8) + 32768 * (spare[32:] // 8)
            rows = out[64 * strip :][:64]
            rows[:] = np.concatenate([words - 2048 * spare, last]) + record[0, :64, None]
            for row, column, value in record[2:].reshape(3, 256).T[: record[1, 0]]:
                rows[row, column] = value
    return bits


def assert_round_trips(bits):
    packed = pack(bits.view(BF16))
    assert (packed.shape, packed.dtype) == (packed_shape(*bits.shape[1:]), PACKED_DTYPE)
    np.testing.assert_array_equal(read_as_documented(packed, bits.shape[1]), bits)


@st.composite
def experts(draw):
    """Any signs and mantissas, a window of exponents anywhere for each row, and some weights that are anything."""
    shape = 3, draw(st.sampled_from([64, 192])), draw(st.sampled_from([128, 200, 256]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    lowest = draw(st.integers(0, 240))
    bases = rng.integers(lowest, draw(st.integers(lowest, 240)) + 1, (*shape[:2], 1))
    exponents = bases + rng.integers(draw(st.integers(1, 16)), size=shape)
    bits = (rng.integers(2**16, size=shape) & 0x807F | exponents << 7).astype(np.uint16)
    for place, value in draw(st.lists(st.tuples(st.integers(0, bits.size - 1), st.integers(0, 0xFFFF)), max_size=15)):
        bits.flat[place] = value
    return bits


@given(experts())
def test_any_expert_with_few_outliers_round_trips(bits):
    assert_round_trips(bits)


def test_every_pattern_round_trips_as_a_code_in_each_quarter():
    quarters = np.resize(np.arange(2**16, dtype=np.uint16), (3, 6, 1, 16, 256))
    assert_round_trips(np.repeat(quarters, 4, axis=2).reshape(3, 384, 256))


def test_every_pattern_round_trips_as_an_exception():
    patterns = np.arange(2**16, dtype=np.uint16).reshape(-1, 4)
    bits = np.zeros((3 * 5504, 128), np.uint16)
    bits[: len(patterns)] = patterns[:, :1] ^ 0x4000  # 128 exponents away.
    bits[: len(patterns), [0, 5, 64, 127]] = patterns
    assert_round_trips(bits.reshape(3, -1, 128))
    packed = pack(bits.reshape(3, -1, 128).view(BF16))[None]
    out = unpack(packed, np.int32([0]), np.int32(1), 5504, 128, backend=Backend("xla", "cpu"))
    np.testing.assert_array_equal(out.reshape(bits.shape), bits)


def test_one_exception_too_many_does_not_pack():
    bits = np.full((3, 128, 128), ONE, np.uint16)
    bits[2, 64:, :4] = 0
    assert_round_trips(bits)
    bits[2, 127, 127] = 0
    assert pack(bits.view(BF16)) is None


@pytest.mark.parametrize(("width", "hidden"), [(512, 1024), (704, 2816), (768, 2048), (14336, 4096)])
def test_real_shapes_take_at_most_77_percent_in_whole_tpu_tiles(width, hidden):
    shape = packed_shape(width, hidden)
    assert math.prod(shape) * PACKED_DTYPE.itemsize <= 0.77 * 3 * width * hidden * 2
    assert (shape[-2] % 8, shape[-1] % 128) == (0, 0)


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [((3, 64, 128), np.float32, "float32"), ((64, 128), BF16, "3, F, H"), ((3, 24, 128), BF16, "24")],
)
def test_other_arrays_are_refused(shape, dtype, cause):
    with pytest.raises(ValueError, match=cause):
        pack(np.zeros(shape, dtype))


@pytest.mark.granite
def test_packing_saves_23_percent_of_granite():
    checkpoint, raw, stored = open_model("ibm-granite/granite-3.1-1b-a400m-instruct").open_checkpoint(), 0, 0
    for layer, index in np.ndindex(24, 32):
        gate, up, down = checkpoint.read_expert(layer, index)
        expert = np.stack([gate, up, down.T])
        packed = pack(expert)
        raw, stored = raw + expert.nbytes, stored + (expert if packed is None else packed).nbytes
        if index == 20:  # Layer 1's has a dead neuron.
            np.testing.assert_array_equal(read_as_documented(packed, 512), expert.view(np.uint16))
    assert stored <= 0.77 * raw
