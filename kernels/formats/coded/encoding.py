"""What the bits of a quantised matrix [outputs, inputs] mean. One formula holds every released scheme:

    weight = (code - zero) * scales[0] * scales[1] + offsets[0] * offsets[1]

A *factor* is a number that a run of one output's inputs share. There are up to two scales and two offsets. The zero is
a constant, or a factor if there is no offset. The scales are multiplied first, and all arithmetic is float32.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

type Kind = Literal["u4", "u5", "u6", "u8", "i8", "e2m1", "e4m3", "e8m0", "f16", "bf16", "f32"]

# Of each kind of number, its bits and the type that holds one on the host.
KINDS: dict[Kind, tuple[int, np.dtype]] = {
    "u4": (4, np.dtype(np.uint8)),
    "u5": (5, np.dtype(np.uint8)),
    "u6": (6, np.dtype(np.uint8)),
    "u8": (8, np.dtype(np.uint8)),
    "i8": (8, np.dtype(np.int8)),
    "e2m1": (4, np.dtype(ml_dtypes.float4_e2m1fn)),
    "e4m3": (8, np.dtype(ml_dtypes.float8_e4m3fn)),
    "e8m0": (8, np.dtype(ml_dtypes.float8_e8m0fnu)),
    "f16": (16, np.dtype(np.float16)),
    "bf16": (16, np.dtype(ml_dtypes.bfloat16)),
    "f32": (32, np.dtype(np.float32)),
}

UNIT = 32  # A matrix has a multiple of this many inputs.
LEAST_SPAN = 16


class Factor(NamedTuple):
    kind: Kind
    span: int = 0  # The inputs that share one: a multiple of `LEAST_SPAN`, or 0 for all. The last run may be shorter.

    def count(self, inputs: int) -> int:
        return -(-inputs // self.span) if self.span else 1


@dataclasses.dataclass(frozen=True)
class Encoding:
    """`codes` is an unsigned kind, e2m1 or e4m3; or bf16 or f32 for a plain matrix that shares an array with others."""

    name: str = dataclasses.field(compare=False)  # As users know it, such as Q4_K or NVFP4.
    codes: Kind
    zero: int | Factor = 0
    scales: tuple[Factor, ...] = ()
    offsets: tuple[Factor, ...] = ()

    @property
    def factors(self) -> tuple[Factor, ...]:
        """In the order in which they are stored."""
        return *([self.zero] if isinstance(self.zero, Factor) else []), *self.scales, *self.offsets

    def bits(self, inputs: int) -> float:
        """For each weight."""
        return KINDS[self.codes][0] + sum(KINDS[each.kind][0] * each.count(inputs) for each in self.factors) / inputs

    def cut(self, inputs: int) -> "Encoding":
        """For parts of so many inputs each. A factor whose run a cut would cross is repeated for shorter runs."""

        def shorter(factor: Factor) -> Factor:
            return factor._replace(span=factor.span and math.gcd(factor.span, inputs))

        return dataclasses.replace(
            self,
            zero=shorter(self.zero) if isinstance(self.zero, Factor) else self.zero,
            scales=tuple(map(shorter, self.scales)),
            offsets=tuple(map(shorter, self.offsets)),
        )


def plain(dtype: np.dtype) -> Encoding:
    """Of a matrix in the model's type."""
    return Encoding(dtype.name, "f32" if dtype.itemsize == 4 else "bf16")
