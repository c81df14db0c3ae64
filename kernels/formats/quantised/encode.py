"""Quantising on the host. Each group gets the word with the least squared error among a dozen or so.

The native search and NumPy's give the same words, so every machine makes the same model.
"""

import ctypes
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from ... import native
from ...native import library
from . import layout
from .layout import GROUP

VERSION = 1  # Of the layout and the search. A change of either changes the model that adapters were trained on.

_LARGEST = 0x4480  # The bits of 1,024, which the largest int8 scale covers.

# How many steps of the scale are tried across a group's span. Coarser ones win where the weights happen to lie on
# their grid, and finer ones where clipping the extremes costs less than it gains.
_STEPS = {8: np.linspace(256, 232, 18, dtype=np.float32), 4: np.linspace(14.4, 16.8, 5, dtype=np.float32)}


def quantise(expert: np.ndarray, bits: int) -> np.ndarray | None:
    """The words of an expert, from bfloat16 [3, F, H]. None if a weight is NaN, infinite or 1,024 or more in size."""
    if expert.dtype != jnp.bfloat16 or expert.ndim != 3 or len(expert) != 3:
        raise ValueError(f"an expert to quantise is bfloat16 [3, F, H], not {expert.dtype}{expert.shape}")
    _, width, hidden = expert.shape
    words, functions = np.zeros(layout.quantised_shape(width, hidden, bits), layout.DTYPE), library.loaded()
    for matrix, out in zip(expert.view(np.uint16), words, strict=True):
        if matrix.view(np.int16).max() >= _LARGEST or matrix.max() >= 0x8000 | _LARGEST:
            return None
        matrix = np.pad(matrix, ((0, -width % GROUP), (0, 0))) if width % GROUP else np.ascontiguousarray(matrix)
        if functions is None or hidden % native.MULTIPLE:
            quantise_in_numpy(matrix, bits, out)
            continue
        steps, sizes = _STEPS[bits], map(ctypes.c_int64, (*matrix.shape, bits))
        functions.pagedmoe_quantise(matrix.ctypes, *sizes, steps.ctypes, ctypes.c_int64(len(steps)), out.ctypes)
    return words


def quantise_in_numpy(matrix: np.ndarray, bits: int, out: np.ndarray) -> None:
    """From the bits of a matrix. A group at a time, so that NumPy works within a core's own cache."""
    rows, first_word = layout.group_rows(bits), layout.code_rows(len(matrix), bits)
    for index, group in enumerate(matrix.reshape(-1, GROUP, matrix.shape[1])):
        values, tried = _floats(group), []
        for words in _candidates(values.min(0), values.max(0), bits):
            errors = _kept(_coded(values, words, bits)[1] - values, 0xFFFFF000)  # Their squares are then exact.
            tried.append((words, (errors * errors).sum(0)))
        words, errors = map(np.array, zip(*tried, strict=True))
        out[first_word + index] = best = np.take_along_axis(words, errors.argmin(0)[None], 0)[0]
        fields = _coded(values, best, bits)[0].astype(layout.DTYPE).reshape(-1, rows, len(best))
        out[index * rows :][:rows] = sum(field << bits * place for place, field in enumerate(fields))


def _candidates(low: np.ndarray, high: np.ndarray, bits: int) -> Iterator[np.ndarray]:
    """The words to try for groups with these extremes."""
    most, (first, last) = np.float32(2**bits - 1), np.array([68, 188] if bits == 8 else [4, 11.5], np.float32)
    # The zero goes only from `first` to `last`, so a lopsided group needs more than its range.
    span = np.max([high - low, high * (most / (most - first)), low * (-most / last)], 0)
    last_bit = 1 << 16 if bits == 8 else 1 << 19
    for steps in _STEPS[bits]:
        scale = _kept((span / steps).view(np.uint32) + last_bit // 2, 2**32 - last_bit)
        scale = np.maximum(scale, _floats(np.array(layout.LEAST_SCALE))).view(np.uint32)
        centred = (most - 2 * first - (high + low) / scale.view(np.float32)) * (7.5 / (last - first))  # As k.
        word = (scale >> 16) - layout.LEAST_SCALE << 4 if bits == 8 else scale >> 15
        for side in (0,) if bits == 8 else (-0.5, 0.5):
            yield word | np.rint(np.clip(centred + side, 0, 15)).astype(np.uint32)


def _coded(values: np.ndarray, words: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The nearest codes, and the weights that they stand for."""
    scale, twice_zero = layout.split_group_word(words, bits)
    scale, zero = _floats(scale), np.float32(twice_zero) / 2
    codes = np.rint(np.clip((values + zero * scale) * (1 / scale), 0, 2**bits - 1))
    exact = (codes - zero) * scale
    large = exact * 65536  # Adding it rounds to bfloat16, far faster than a conversion does.
    return codes, large + exact - large


def _floats(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _kept(values: np.ndarray, mask: int) -> np.ndarray:
    return (values.view(np.uint32) & mask).view(np.float32)
