"""Packing on the host. The native packer and NumPy's give the same words."""

import ctypes

import numpy as np

from ... import native
from ...native import library
from . import layout
from .layout import CAPACITY, MANTISSA_BITS, QUARTER, RECORD_COLUMNS, RECORD_ROWS, STRIP, WINDOW

_MANY = 16  # Exceptions in a row, beyond which its base is worth a search.


def pack(bits: np.ndarray) -> np.ndarray | None:
    """From an expert's bits [3, F, H]."""
    packed = np.empty(layout.packed_shape(*bits.shape[1:]), layout.DTYPE)
    return packed if pack_into(bits, packed) else None


def pack_into(bits: np.ndarray, packed: np.ndarray) -> bool:
    """Whether the expert packs. If not, `packed` holds anything. Both arrays are contiguous."""
    _, width, hidden = bits.shape
    assert packed.shape == layout.packed_shape(width, hidden) and bits.flags.c_contiguous and packed.flags.c_contiguous
    if (functions := library.loaded()) is None or hidden % native.MULTIPLE:
        if (words := pack_in_numpy(bits)) is not None:
            packed[:] = words
        return words is not None
    sizes = map(ctypes.c_int64, (width, hidden, packed.shape[1]))
    return bool(functions.pagedmoe_pack(bits.ctypes, *sizes, packed.ctypes))


def pack_in_numpy(bits: np.ndarray) -> np.ndarray | None:
    """A strip at a time, so that NumPy works within a core's own cache."""
    _, width, hidden = bits.shape
    packed = np.zeros(layout.packed_shape(width, hidden), layout.DTYPE)
    for matrix, out in zip(bits, packed, strict=True):
        for index, strip in enumerate(matrix.reshape(-1, STRIP, hidden)):
            top, left = layout.record_start(index, width, hidden)
            words = out[layout.code_rows(index * STRIP) :][: layout.PACKED_STRIP]
            if not _pack_strip(strip, words, out[top : top + RECORD_ROWS, left : left + RECORD_COLUMNS]):
                return None
    return packed


def _pack_strip(strip: np.ndarray, words: np.ndarray, record: np.ndarray) -> bool:
    # The window ends at the row's largest exponent, since ever fewer weights have each smaller one.
    bases = np.maximum((strip & 0x7F80).max(1) >> MANTISSA_BITS, WINDOW - 1) - (WINDOW - 1)
    codes, rows, columns = _encode(strip, bases)
    if (crowded := np.flatnonzero(np.bincount(rows) > _MANY)).size:
        bases[crowded] = [_fullest_window(strip[row]) for row in crowded]
        codes, rows, columns = _encode(strip, bases)
    if len(rows) > CAPACITY:
        return False
    np.concatenate(layout.join_codes(list(codes.reshape(4, QUARTER, -1))), out=words)
    exceptions = np.zeros((3, CAPACITY), layout.DTYPE)
    exceptions[:, : len(rows)] = rows, columns, strip[rows, columns]
    record[layout.BASES, :STRIP] = bases << MANTISSA_BITS
    record[layout.COUNT, 0] = len(rows)
    record[layout.ROWS :] = exceptions.reshape(-1, RECORD_COLUMNS)
    return True


def _encode(strip: np.ndarray, bases: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The codes, and the rows and columns of the exceptions."""
    offsets = (bases << MANTISSA_BITS)[:, None]
    outside = (strip & 0x7FFF) - offsets >= WINDOW << MANTISSA_BITS  # An exponent below the base wraps around.
    rows, columns = np.divmod(np.flatnonzero(outside), strip.shape[1])
    codes = strip - offsets
    codes[rows, columns] = 0
    return codes, rows, columns


def _fullest_window(row: np.ndarray) -> int:
    counts = np.bincount(row >> MANTISSA_BITS & 0xFF, minlength=256)
    return int(np.convolve(counts, np.ones(WINDOW, int), "valid").argmax())
