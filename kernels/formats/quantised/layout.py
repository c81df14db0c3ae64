"""The quantised form of an expert: a code of 8 or 4 bits for a weight, and a word of 16 for each group of 32.

A matrix [F, H] becomes [rows, H] of uint16, so nothing moves between columns. A *group* is 32 rows of one column, and
F is padded with zeros to whole groups. In every model type, float32 too,

    weight = bfloat16((code - zero) * scale)

where the difference is exact in bfloat16, and the product in float32.

The codes come first, in n = 16 (int8) or 8 (int4) rows for each group. Field j of row r, counted from the low bits,
is the unsigned code of the group's row j * n + r. Then comes a row for each group, of words that hold 12 bits of the
scale above 4 bits k:

    int8    a bfloat16's exponent less 100 in 5 bits, and its mantissa. The zero is 68 + 8 * k.
    int4    its exponent, and 4 bits of its mantissa. The zero is 4 + k / 2.

Rows of zeros follow, up to a multiple of 8.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

DTYPE = np.dtype(np.uint16)
BITS = {"int8": 8, "int4": 4}

GROUP = 32
ROW_MULTIPLE = 8
LEAST_SCALE = 100 << 7  # The bits of 2 ** -27. No int8 scale can be less, and no int4 scale is.
# As bfloat16, with mantissas that count in halves, ones and twos. A code that is set into one needs no conversion.
BITS_OF_64, BITS_OF_128, BITS_OF_256 = 0x4280, 0x4300, 0x4380


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantised:
    """Quantised experts, which stand for [S, 3, `width`, H]."""

    array: jax.Array  # [S, *quantised_shape(width, H, bits)]
    width: int = dataclasses.field(metadata={"static": True})
    bits: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Once dequantised."""
        return self.array.shape[0], 3, self.width, self.array.shape[-1]

    def check(self) -> None:
        """Not done on construction, since JAX also builds this around things that are no arrays."""
        if self.array.shape[1:] != quantised_shape(*self.shape[2:], self.bits) or self.array.dtype != DTYPE:
            raise ValueError(
                f"{self.array.dtype}{self.array.shape} does not hold int{self.bits} experts of width {self.width}"
            )


def count_groups(width: int) -> int:
    return -(-width // GROUP)


def group_rows(bits: int) -> int:
    """Those that hold one group's codes."""
    return GROUP * bits // 16


def code_rows(width: int, bits: int) -> int:
    """Also the row at which the groups' words begin."""
    return count_groups(width) * group_rows(bits)


def quantised_shape(width: int, hidden: int, bits: int) -> tuple[int, int, int]:
    """Of one expert."""
    rows = code_rows(width, bits) + count_groups(width)
    return 3, -(-rows // ROW_MULTIPLE) * ROW_MULTIPLE, hidden


def split_codes(words: Any, bits: int) -> list[Any]:
    """The fields of unsigned words."""
    return [words >> shift & (2**bits - 1) for shift in range(0, 16, bits)]


def split_group_word(words: Any, bits: int) -> tuple[Any, Any]:
    """The bits of the scale as a bfloat16, and twice the zero, from unsigned words."""
    if bits == 8:
        return (words >> 4) + LEAST_SCALE, ((words & 15) << 4) + 136
    return words >> 4 << 3, (words & 15) + 8
