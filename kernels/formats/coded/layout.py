"""Where the bits of coded matrices are in device memory. It is never stored, so each platform has its own.

A matrix [outputs, inputs] is cut into *panels* of a few outputs, the last one padded with zeros. A panel is some rows
of 32-bit words with a column for each output, so decoding moves nothing between columns. Panels follow each other, and
so do the matrices of an expert: gate [F, H], up [F, H] and down [H, F].

A panel's rows are *planes*: one for each factor, then the codes. Codes of 5 or 6 bits have a second plane for the bits
above their fourth. A plane packs its numbers as *fields* of its words, in *blocks* of `stride` rows:

    field f of row r in block b is number (b * fields + f) * stride + r

Factors have a stride of 1. Fields of 8 bits or more count from the low bits. Narrower ones take the bytes in turn:
field f is in byte f % 4, from bit f // 4 * bits on, so a shift and a mask leave four of them as bytes. Unused fields
are zero.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from .encoding import KINDS, Encoding

DTYPE = np.dtype(np.uint32)

_ROW_MULTIPLE = 32  # Of a slot, so that a copy of it divides into large pieces.


class Panels(NamedTuple):
    columns: int
    stride: int  # Of the codes. Their planes begin at a multiple of it.


# A CPU's dot instruction sums the four bytes of a word, which must then share their factors. An accelerator's register
# holds eight rows, so a field of it is eight neighbouring inputs.
PANELS = {"cpu": Panels(32, 1), "gpu": Panels(64, 8), "tpu": Panels(128, 8)}


class Plane(NamedTuple):
    first_row: int  # In its panel.
    bits: int
    length: int  # How many numbers it holds for each output.
    stride: int

    @property
    def fields(self) -> int:
        return 32 // self.bits

    @property
    def rows(self) -> int:
        return -(-self.length // (self.fields * self.stride)) * self.stride

    @property
    def end_row(self) -> int:
        return self.first_row + self.rows

    def shift[N](self, field: N) -> N:
        """Where a field begins in its word."""
        return field * self.bits if self.bits >= 8 else (field & 3) * 8 + (field >> 2) * self.bits  # pyright: ignore


@dataclasses.dataclass(frozen=True)
class CodedMatrix:
    encoding: Encoding
    outputs: int
    inputs: int
    panels: Panels
    first_row: int = 0  # In its slot.

    @functools.cached_property
    def factor_planes(self) -> tuple[Plane, ...]:
        planes: list[Plane] = []
        for factor in self.encoding.factors:
            first = planes[-1].end_row if planes else 0
            planes.append(Plane(first, KINDS[factor.kind][0], factor.count(self.inputs), 1))
        return tuple(planes)

    @functools.cached_property
    def code_planes(self) -> tuple[Plane, ...]:
        bits, stride = KINDS[self.encoding.codes][0], self.panels.stride
        first = -(-max((plane.end_row for plane in self.factor_planes), default=0) // stride) * stride
        if bits not in (5, 6):
            return (Plane(first, bits, self.inputs, stride),)
        low = Plane(first, 4, self.inputs, stride)
        return low, Plane(low.end_row, bits - 4, self.inputs, stride)

    @property
    def panel_rows(self) -> int:
        return self.code_planes[-1].end_row

    @property
    def panel_count(self) -> int:
        return -(-self.outputs // self.panels.columns)

    @property
    def end_row(self) -> int:
        return self.first_row + self.panel_count * self.panel_rows


type Slot = tuple[CodedMatrix, ...]  # The matrices that one row of an array holds: an expert's three, or one dense one.


def lay_out(matrices: Sequence[tuple[Encoding, int, int]], panels: Panels) -> Slot:
    """From each one's encoding, outputs and inputs."""
    placed: list[CodedMatrix] = []
    for encoding, outputs, inputs in matrices:
        placed.append(CodedMatrix(encoding.cut(inputs), outputs, inputs, panels, placed[-1].end_row if placed else 0))
    return tuple(placed)


def slot_shape(slots: Sequence[Slot]) -> tuple[int, int, int]:
    """That holds any of `slots`. It has a leading 1, since the pool and the slots hold arrays of three axes."""
    rows = max(slot[-1].end_row for slot in slots)
    return 1, -(-rows // _ROW_MULTIPLE) * _ROW_MULTIPLE, slots[0][0].panels.columns


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Coded:
    """Slots of `array`, read as `matrices`. Slots that a call does not use may hold other encodings."""

    array: jax.Array  # [S, *slot_shape]
    matrices: Slot = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of the plain array that it stands for, in which an expert's down is transposed."""
        return self.array.shape[0], len(self.matrices), self.matrices[0].outputs, self.matrices[0].inputs

    def check(self) -> None:
        """Not done on construction, since JAX also builds this around things that are no arrays."""
        _, rows, columns = self.array.shape[1:]
        last = self.matrices[-1]
        if rows < last.end_row or columns != last.panels.columns or self.array.dtype != DTYPE:
            raise ValueError(f"{self.array.dtype}{self.array.shape} does not hold {self.matrices}")
