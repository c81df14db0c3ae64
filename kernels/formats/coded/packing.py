"""Packs a matrix from the host's form into the words of `layout.py`."""

import numpy as np

from .encoded import Encoded, bits_of
from .layout import DTYPE, CodedMatrix, Plane


def pack(encoded: Encoded, matrix: CodedMatrix, words: np.ndarray) -> None:
    """Fills `words` [rows, columns] with the panels of `encoded`: all of `matrix`, or some of its outputs."""
    assert encoded.encoding == matrix.encoding and encoded.codes.shape[1] == matrix.inputs
    codes, panels = bits_of(encoded.codes), words.reshape(-1, matrix.panel_rows, matrix.panels.columns)
    halves = [codes] if len(matrix.code_planes) == 1 else [codes & 15, codes >> 4]
    panels[:, : matrix.code_planes[0].first_row] = 0
    for plane, numbers in zip(matrix.factor_planes + matrix.code_planes, [*encoded.factors, *halves], strict=True):
        by_output = _words(bits_of(numbers), plane, len(panels) * panels.shape[2])
        panels[:, plane.first_row : plane.end_row] = by_output.reshape(len(panels), -1, plane.rows).swapaxes(1, 2)


def _words(numbers: np.ndarray, plane: Plane, outputs: int) -> np.ndarray:
    """[outputs, rows]"""
    missing = (0, outputs - len(numbers)), (0, plane.rows * plane.fields - plane.length)
    numbers = np.ascontiguousarray(np.pad(numbers, missing) if np.any(missing) else numbers)
    lanes = 4 // numbers.itemsize
    layers = numbers.view(DTYPE).reshape(outputs, -1, plane.fields // lanes, plane.stride)
    words = layers[:, :, 0]
    for layer in range(1, layers.shape[2]):  # Four bytes at a time.
        words = words | layers[:, :, layer] << layer * plane.bits
    if plane.stride > 1:
        by_lane = np.ascontiguousarray(words).view(numbers.dtype).reshape(outputs, -1, lanes, plane.stride)
        words = np.stack([by_lane[:, :, lane] for lane in range(lanes)], -1).view(DTYPE)
    return words.reshape(outputs, plane.rows)
