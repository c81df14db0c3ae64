"""The packed form of an expert: 12 bits for a weight, and a list of the few weights that need more.

A matrix [F, H] of bfloat16 becomes [3F/4 + a few, H] of uint16. It is cut into *strips* of 64 rows.

A weight's *code* is its own bits, less its row's *base* in the exponent. That leaves a 4-bit exponent and four spare
bits. The first 48 rows of a strip keep their places, and the codes of the last 16 go into their spare bits: a third of
row 48 + r into each of rows r, 16 + r and 32 + r. So decoding moves nothing between columns, or within 16 rows, which
is a TPU register; and it works as well on two words at once in 32 bits.

After the codes of all strips come their *records*, 8 x 128 words each (a TPU tile), side by side in *bands* of 8 rows:

    row 0      the 64 bases, each in the place of an exponent
    row 1      the number of *exceptions*: weights whose exponent is not within 16 of their base
    rows 2-7   two rows each of the exceptions' rows in the strip, their columns and their values, in row-major order

An exception's code is zero, and so is every unused word.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

DTYPE = np.dtype(np.uint16)

QUARTER = 16
STRIP, PACKED_STRIP = 4 * QUARTER, 3 * QUARTER

RECORD_ROWS, RECORD_COLUMNS = 8, 128
BASES, COUNT, ROWS, COLUMNS, VALUES = 0, 1, 2, 4, 6  # Rows of a record.
CAPACITY = 2 * RECORD_COLUMNS

MANTISSA_BITS = 7
WINDOW = 16  # Exponents that a code can have.
CODE = 0x87FF
SPARE = 0x7800


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Packed experts, which unpack to [S, 3, `width`, `hidden`]."""

    array: jax.Array  # [S, *packed_shape(width, hidden)]
    width: int = dataclasses.field(metadata={"static": True})
    hidden: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Once unpacked."""
        return self.array.shape[0], 3, self.width, self.hidden

    def check(self) -> None:
        """Not done on construction, since JAX also builds this around things that are no arrays."""
        if self.array.shape[1:] != packed_shape(self.width, self.hidden) or self.array.dtype != DTYPE:
            raise ValueError(
                f"{self.array.dtype}{self.array.shape} does not hold packed experts of {self.width} x {self.hidden}"
            )


def unsupported_shape(width: int, hidden: int) -> str | None:
    if width % STRIP:
        return f"packing needs an expert width that is a multiple of {STRIP}, not {width}"
    if not RECORD_COLUMNS <= hidden <= 2**16:
        return f"packing needs a hidden size from {RECORD_COLUMNS} to {2**16}, not {hidden}"
    return None


def code_rows(width: int) -> int:
    return width // STRIP * PACKED_STRIP


def packed_shape(width: int, hidden: int) -> tuple[int, int, int]:
    """Of one expert."""
    if reason := unsupported_shape(width, hidden):
        raise ValueError(reason)
    bands = -(-(width // STRIP) // (hidden // RECORD_COLUMNS))
    return 3, code_rows(width) + bands * RECORD_ROWS, hidden


def record_start(strip: Any, width: int, hidden: int) -> tuple[Any, Any]:
    """The row and the column of a packed matrix at which a strip's record begins."""
    in_band = hidden // RECORD_COLUMNS
    band = strip // in_band if isinstance(strip, int) else lax.div(strip, in_band)  # A kernel need not mend the sign.
    return code_rows(width) + band * RECORD_ROWS, (strip - band * in_band) * RECORD_COLUMNS


def _shift(word: Any, right: int) -> Any:
    return word >> right if right > 0 else word << -right


def split_codes(words: Sequence[Any], shift: Callable[[Any, int], Any] = _shift) -> list[Any]:
    """The codes of a strip's four quarters, from its three of unsigned words. A 32-bit word holds two of 16 bits."""
    first, second, third = words

    def bits(word: Any, mask: int) -> Any:
        return word & word.dtype.type(mask * 0x10001 if word.dtype.itemsize == 4 else mask)

    fourth = bits(shift(first, 11), 0xF) | bits(shift(second, 7), 0xF0)
    fourth |= bits(shift(third, 3), 0x700) | bits(shift(third, -1), 0x8000)
    return [*(bits(word, CODE) for word in words), fourth]


def join_codes(codes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The inverse of `split_codes`, for 16-bit words."""
    *kept, fourth = codes
    thirds = fourth << 11, fourth << 7, (fourth << 3) | (fourth >> 1 & 0x4000)
    return [code | third & SPARE for code, third in zip(kept, thirds, strict=True)]
