"""Decoding in XLA. `field_values` needs only integer and float32 arithmetic, so Pallas kernels call it too."""

import functools
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

from .encoding import Encoding, Factor, Kind
from .layout import DTYPE, CodedMatrix, Plane

SMALL_FLOATS = {"e2m1": (2, 1), "e4m3": (4, 3), "f16": (5, 10)}  # The bits of their exponents and mantissas.


def field_values(fields: jax.Array, kind: Kind) -> jax.Array:
    """float32, from the bits of finite numbers in the low end of 32-bit integers that hold nothing else."""
    if kind in SMALL_FLOATS:
        exponent_bits, mantissa_bits = SMALL_FLOATS[kind]
        bias, width = 2 ** (exponent_bits - 1) - 1, exponent_bits + mantissa_bits
        size = fields & 2**width - 1
        normal = _as_float((size << 23 - mantissa_bits) + (127 - bias << 23))
        # A subnormal is read as if its exponent were 1 with a leading one, which is then taken away.
        size = jnp.where(size < 2**mantissa_bits, 2 * normal - 2.0 ** (1 - bias), normal)
        return _as_float(lax.bitcast_convert_type(size, fields.dtype) | fields >> width << 31)
    if kind[0] in "ui":
        signed = fields.astype(jnp.int32)
        return ((signed ^ 128) - 128 if kind == "i8" else signed).astype(jnp.float32)
    return _as_float(fields << {"e8m0": 23, "bf16": 16, "f32": 0}[kind])


def weights_from(encoding: Encoding, codes: jax.Array, factors: Iterable[jax.Array]) -> jax.Array:
    """The formula of `encoding.py`, from the values of codes and of factors that broadcast to them."""
    factors = iter(factors)
    zero = next(factors) if isinstance(encoding.zero, Factor) else encoding.zero
    scales, offsets = [next(factors) for _ in encoding.scales], list(factors)
    weights = codes if isinstance(zero, int) and not zero else codes - zero
    weights = weights * functools.reduce(operator.mul, scales) if scales else weights
    return weights + functools.reduce(operator.mul, offsets) if offsets else weights


def decode_panels(panels: jax.Array, matrix: CodedMatrix) -> jax.Array:
    """float32 [..., inputs, C], from words [..., panel_rows, C]. Any columns of any panels will do."""
    encoding, (low, *high) = matrix.encoding, matrix.code_planes
    codes = _fields(panels, low) | _fields(panels, high[0]) << 4 if high else _fields(panels, low)
    factors = (
        jnp.repeat(field_values(_fields(panels, plane), factor.kind), factor.span or 1, -2)
        for plane, factor in zip(matrix.factor_planes, encoding.factors, strict=True)
    )
    return weights_from(encoding, field_values(codes, encoding.codes), factors)


def decode(slot: jax.Array, matrix: CodedMatrix) -> jax.Array:
    """float32 [..., inputs, outputs], from the words [..., rows, columns] of whole slots."""
    *batch, _, columns = slot.shape
    panels = slot[..., matrix.first_row : matrix.end_row, :].reshape(*batch, -1, matrix.panel_rows, columns)
    return decode_panels(panels, matrix).swapaxes(-2, -3).reshape(*batch, matrix.inputs, -1)[..., : matrix.outputs]


def decode_outputs(slot: jax.Array, matrix: CodedMatrix, outputs: jax.Array) -> jax.Array:
    """float32 [len(outputs), inputs]: the weights of some outputs, as a lookup in an embedding needs."""
    panel, column = jnp.divmod(outputs, matrix.panels.columns)
    rows = matrix.first_row + panel * matrix.panel_rows + jnp.arange(matrix.panel_rows)[:, None]
    return decode_panels(slot.at[rows, column].get(mode="promise_in_bounds"), matrix).T


def _fields(panels: jax.Array, plane: Plane) -> jax.Array:
    """[..., length, C]"""
    *batch, _, columns = panels.shape
    blocks = panels[..., plane.first_row : plane.end_row, :].reshape(*batch, -1, 1, plane.stride, columns)
    fields = blocks >> plane.shift(jnp.arange(plane.fields, dtype=DTYPE))[:, None, None] & DTYPE.type(2**plane.bits - 1)
    return fields.reshape(*batch, -1, columns)[..., : plane.length, :]


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
