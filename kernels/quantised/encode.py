"""Quantising, on the host's cores. Each group gets the word with the least squared error among a dozen or so."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import layout
from .decode import scale_and_zero
from .layout import GROUP

LARGEST = 2.0**60  # Of a weight's magnitude. Errors are squared, and the kernels' rounding needs room too.
_SMALLEST_SCALE = 2.0**-100  # Devices differ in whether they flush subnormal numbers, so none may arise.
_UNROLLED = 4
_WEIGHTS_AT_ONCE = 2**19  # They stay in a core's caches.

# How many steps of the scale are tried across a group's span. Coarser ones win where the weights happen to lie on
# their grid, and finer ones where clipping the extremes costs less than it gains.
_STEPS = {8: np.linspace(128.3, 121, 12, dtype=np.float32), 4: np.linspace(14.4, 16.8, 5, dtype=np.float32)}


def quantise(expert: np.ndarray, bits: int) -> np.ndarray | None:
    """The words of an expert, from bfloat16 [3, F, H]. None if a weight is NaN or not below `LARGEST`."""
    if expert.dtype != jnp.bfloat16 or expert.ndim != 3 or len(expert) != 3:
        raise ValueError(f"an expert to quantise is bfloat16 [3, F, H], not {expert.dtype}{expert.shape}")
    _, width, hidden = expert.shape
    values, groups = expert.view(np.uint16), layout.count_groups(width)
    if width % GROUP:
        values = np.pad(values, ((0, 0), (0, -width % GROUP), (0, 0)))
    count = max(n for n in range(1, max(_WEIGHTS_AT_ONCE // (GROUP * hidden), 1) + 1) if groups % n == 0)
    words, end = np.zeros(layout.quantised_shape(width, hidden, bits), layout.DTYPE), layout.code_rows(width, bits)
    host = jax.local_devices(backend="cpu")[0]
    for matrix, out in zip(values, words, strict=True):
        parts = (
            matrix.reshape(-1, count, GROUP, hidden),
            *(np.split(rows, groups // count) for rows in (out[:end], out[end : end + groups])),
        )
        for piece, codes, group_words in zip(*parts, strict=True):
            codes[:], group_words[:], fine = _encode(jax.device_put(piece, host), bits)
            if not np.all(np.asarray(fine)):
                return None
    return words


@functools.partial(jax.jit, static_argnums=1)
def _encode(groups: jax.Array, bits: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """From the bits of [groups, 32, H]. Sums go row by row, since XLA's CPU reductions are ten times slower."""
    values = lax.bitcast_convert_type(groups.astype(jnp.uint32) << 16, jnp.float32)
    low, high = (functools.reduce(extreme, jnp.unstack(values, axis=1)) for extreme in (jnp.minimum, jnp.maximum))
    candidates = _candidates(low, high, bits)
    scale, zero, inverse = _grid(candidates, bits)

    def add_errors(turn: jax.Array, total: jax.Array) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(values, turn * _UNROLLED, _UNROLLED, 1, allow_negative_indices=False)
        for row in jnp.unstack(rows, axis=1):
            total += (lax.reduce_precision((_codes(row, zero, inverse, bits) - zero) * scale, 8, 7) - row) ** 2
        return total

    errors = lax.fori_loop(0, GROUP // _UNROLLED, add_errors, jnp.zeros_like(scale))
    word, least = candidates[0], errors[0]
    for candidate, error in zip(candidates[1:], errors[1:], strict=True):
        word, least = jnp.where(error < least, candidate, word), jnp.minimum(error, least)

    codes = _codes(values, *lax.optimization_barrier(_grid(word[:, None], bits)[1:]), bits).astype(jnp.uint16)
    fields = jnp.split(codes, 16 // bits, axis=1)
    words = functools.reduce(jnp.bitwise_or, (field << bits * place for place, field in enumerate(fields)))
    return words.reshape(-1, groups.shape[2]), word.astype(jnp.uint16), jnp.maximum(high, -low) < LARGEST


def _grid(words: jax.Array, bits: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    scale, zero = scale_and_zero(words, bits)
    return scale, zero, jnp.where(scale == 0, 0, 1 / scale)


def _codes(values: jax.Array, zero: jax.Array, inverse_scale: jax.Array, bits: int) -> jax.Array:
    return jnp.clip(jnp.rint(values * inverse_scale + zero), 0, 2**bits - 1)


def _candidates(low: jax.Array, high: jax.Array, bits: int) -> jax.Array:
    """The words [candidates, groups, H] to try for groups with these extremes."""

    def scales(span: jax.Array, mantissa_bits: int) -> tuple[jax.Array, jax.Array]:
        scale = lax.reduce_precision(span / _STEPS[bits][:, None, None], 8, mantissa_bits)
        scale = jnp.where(abs(scale) < _SMALLEST_SCALE, 0, scale)
        return scale, lax.bitcast_convert_type(scale, jnp.uint32) >> 16

    if bits == 8:  # The scale's sign puts the largest magnitude at -128, which has no opposite.
        return scales(jnp.where(high > -low, -high, -low), 7)[1]
    # The zero is from 4 to 11.5, so a lopsided group needs more than its range.
    scale, word = scales(jnp.maximum(high - low, jnp.maximum(high * (15 / 11), low * (-15 / 11.5))), 4)
    centred = jnp.floor(jnp.where(scale == 0, 0, 7 - (high + low) / scale))  # The k that centres the codes.
    return jnp.concatenate([word << 1 | jnp.clip(centred + up, 0, 15).astype(jnp.uint32) for up in (0, 1)])
