"""Tells the native kernels the layout of coded matrices."""

import math
from collections.abc import Sequence

import numpy as np

from .encoding import KINDS, UNIT, Factor
from .layout import CodedMatrix

_MOST_FACTORS = 4


def describe(matrices: Sequence[CodedMatrix]) -> np.ndarray:
    """A `CodedLayout` of `native/codes.h` for each, end to end."""
    return np.array([number for matrix in matrices for number in _layout(matrix)], np.int32)


def _layout(matrix: CodedMatrix) -> list[int]:
    encoding, kinds = matrix.encoding, list(KINDS)
    numbers = [matrix.first_row, matrix.panel_rows, matrix.outputs, matrix.inputs, kinds.index(encoding.codes)]
    numbers += [matrix.code_planes[0].first_row, matrix.code_planes[-1].first_row]
    numbers += [0, 1] if isinstance(encoding.zero, Factor) else [encoding.zero, 0]
    numbers += [len(encoding.scales), len(encoding.offsets), math.gcd(UNIT, *(each.span for each in encoding.factors))]
    for factor, plane in zip(encoding.factors, matrix.factor_planes, strict=True):
        numbers += [kinds.index(factor.kind), factor.span or matrix.inputs, plane.first_row]
    return numbers + [0] * 3 * (_MOST_FACTORS - len(encoding.factors))
