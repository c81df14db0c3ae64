"""Decoding a run of a panel's inputs, for the Pallas kernels. The platform says how words are read.

Everything here is 32-bit arithmetic on 8 rows of words at a time, or on one row of factors. Nothing moves between
rows or columns.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .decode import field_values, weights_from
from .encoding import KINDS, UNIT, Encoding, Factor, Kind
from .layout import DTYPE, CodedMatrix, Plane

EACH_BYTE = 0x01010101


def unsupported_spans(matrix: CodedMatrix) -> str | None:
    for factor in matrix.encoding.factors:
        if factor.count(matrix.inputs) > 1 and factor.span.bit_count() > 1:
            return f"the groups of {matrix.encoding.name} have {factor.span} inputs, which is no power of two"
    return None


class Window(NamedTuple):
    """The blocks of a plane that a run of inputs needs. Runs have `inputs` each, a power of two from `UNIT` up."""

    plane: Plane
    span: int  # The inputs that one field stands for; 0 for all.
    inputs: int

    @property
    def fields(self) -> int:
        return max(self.inputs // self.span, 1) if self.span else 1

    @property
    def rows(self) -> int:
        return -(-self.fields // self.plane.fields) * self.plane.stride

    def first_block(self, run: jax.Array) -> Any:
        """Counted from the top of the panel."""
        first = self.plane.first_row // self.plane.stride
        return first + lax.div(run * self.inputs, self.span * self.plane.fields) if self.span else first

    def shifted(self, words: jax.Array, run: jax.Array) -> jax.Array:
        """If the run shares its block with others, moves its fields to where the first run's are."""
        if not self.span or self.fields >= self.plane.fields:
            return words
        first_field = lax.div(run * self.inputs, self.span) & self.plane.fields - 1
        return words >> self.plane.shift(first_field).astype(DTYPE)


def windows(matrix: CodedMatrix, inputs: int) -> list[Window]:
    """Those of the codes, then those of the factors."""
    spans = (factor.span if factor.count(matrix.inputs) > 1 else 0 for factor in matrix.encoding.factors)
    return [
        *(Window(plane, plane.stride, inputs) for plane in matrix.code_planes),
        *(Window(plane, span, inputs) for plane, span in zip(matrix.factor_planes, spans, strict=True)),
    ]


class Arithmetic:
    """From fields to float32 weights. A platform may know cheaper instructions that give the same values."""

    def values(self, fields: jax.Array, kind: Kind) -> jax.Array:
        return field_values(fields, kind)

    def codes(self, words: jax.Array, encoding: Encoding) -> list[jax.Array]:
        """What `weights` takes of the codes in the low bits of each of four bytes. The other bits may hold anything.

        A whole number is set, where it lies, into the mantissa of a float that it adds to.
        """
        mask, zero = 2 ** KINDS[encoding.codes][0] - 1, 0 if isinstance(encoding.zero, Factor) else encoding.zero
        if encoding.codes[0] != "u":
            return [self.values(words >> shift & mask, encoding.codes) for shift in range(0, 32, 8)]
        return [
            lax.bitcast_convert_type(half & mask << shift | 150 - shift << 23, jnp.float32)
            - float(2 ** (23 - shift) + zero)
            for half in (words, words >> 16)
            for shift in (0, 8)
        ]

    def weights(self, encoding: Encoding, codes: jax.Array, factors: list[jax.Array]) -> jax.Array:
        left = encoding if isinstance(encoding.zero, Factor) else dataclasses.replace(encoding, zero=0)
        return weights_from(left, codes, factors)


def decode_run(
    matrix: CodedMatrix,
    inputs: int,
    run: jax.Array,
    read: Callable[[int, int], jax.Array],
    spread: Callable[[jax.Array, jax.Array], jax.Array],
    dtype: Any,
    arithmetic: Arithmetic,
) -> jax.Array:
    """The weights [inputs, C] of run number `run`, in `dtype`.

    Args:
      read: From the number of one of the `windows` and of a block in it, to its words: [8, C] of codes, or a row.
      spread: Repeats a row to the shape of its second argument.
    """
    encoding, planes, all_windows = matrix.encoding, len(matrix.code_planes), windows(matrix, inputs)
    blocks = [
        [window.shifted(read(number, block), run) for block in range(window.rows // window.plane.stride)]
        for number, window in enumerate(all_windows)
    ]

    def fields(number: int, kind: Kind) -> list[jax.Array]:
        window = all_windows[number]
        places = (divmod(field, window.plane.fields) for field in range(window.fields))
        return [arithmetic.values(_field(blocks[number][block], window.plane, field), kind) for block, field in places]

    if KINDS[encoding.codes][0] <= 8:
        units = (_unit_words(blocks, matrix.code_planes, unit) for unit in range(inputs // UNIT))
        codes = [x for words in units for x in arithmetic.codes(words, encoding)]
    else:
        codes = fields(0, encoding.codes)
    factors = [fields(planes + number, factor.kind) for number, factor in enumerate(encoding.factors)]

    groups, pieces = math.lcm(*map(len, factors)), []  # Of inputs that share all their factors.
    for group in range(groups):
        own = jnp.concatenate(codes[group * len(codes) // groups : (group + 1) * len(codes) // groups])
        its_factors = [spread(each[group * len(each) // groups], own) for each in factors]
        pieces.append(arithmetic.weights(encoding, own, its_factors))
    return jnp.concatenate(pieces).astype(dtype)


def _field(words: jax.Array, plane: Plane, field: int) -> jax.Array:
    shift = plane.shift(field)
    words = words >> shift if shift else words
    return words & 2**plane.bits - 1 if shift + plane.bits < 32 else words


def _unit_words(blocks: list[list[jax.Array]], planes: tuple[Plane, ...], unit: int) -> jax.Array:
    """A unit's four fields, each in the low bits of a byte. The other bits may hold anything."""

    def low_in_bytes(number: int) -> jax.Array:
        block, layer = divmod(unit, planes[number].fields // 4)
        return blocks[number][block] >> layer * planes[number].bits if layer else blocks[number][block]

    words = low_in_bytes(0)
    return words & 15 * EACH_BYTE | (low_in_bytes(1) & 15 * EACH_BYTE) << 4 if len(planes) > 1 else words
