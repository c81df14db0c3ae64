"""Brings tiles of quantised experts into a TPU's VMEM and dequantises them there. `formats/quantised` has the format.

A register holds two rows in each 32-bit word, and both are worked on at once. A code needs no conversion: set into the
mantissa of a power of two, it is already a bfloat16, from which a subtraction leaves `code - zero` exactly.

Every block dequantises its tile on the way into the matrix unit, where the vector unit works beside the products. A
pass of its own, once for each expert, would overlap nothing: it pays only from about three blocks of 256 rows on.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ..formats.quantised import layout
from ..formats.quantised.layout import BITS_OF_64, BITS_OF_128, BITS_OF_256, GROUP, ROW_MULTIPLE, Quantised
from .common import Ref, round_up

_BOTH = 0x10001  # Times a 16-bit value, puts it in both rows of a word.


class Words(NamedTuple):
    """Scratch for two tiles as they are stored."""

    codes: Ref  # [2, 3, rows, H]
    groups: Ref  # [2, 3, rows, H], the aligned rows around those of the tile's groups.

    @staticmethod
    def scratch(weights: Quantised, tile_width: int) -> "Words":
        _, matrices, width, hidden = weights.shape
        groups = layout.count_groups(tile_width)
        skipped = max(first % ROW_MULTIPLE for first in range(0, layout.count_groups(width), groups))
        heights = layout.code_rows(tile_width, weights.bits), round_up(skipped + groups, ROW_MULTIPLE)
        return Words(*(pltpu.VMEM((2, matrices, rows, hidden), layout.DTYPE) for rows in heights))


class QuantisedStream(NamedTuple):
    """Numbered tiles [3, part of F, H] of the experts, passing through two buffers. Those before `end` exist."""

    array: Ref  # [S, *quantised_shape] in HBM.
    width: int
    bits: int
    tile_width: int
    words: Words
    semaphores: Ref
    locate: Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # From a tile's number to its slot and its part.
    end: jax.Array

    def prefetch(self, index: jax.Array, buffer: Any) -> None:
        @pl.when(index < self.end)
        def _start() -> None:
            for copy in self._copies(index, buffer):
                copy.start()

    def await_read(self, index: jax.Array, buffer: Any) -> None:
        for copy in self._copies(index, buffer):
            copy.wait()

    def matrices(self, index: jax.Array, buffer: Any) -> Iterator[jax.Array]:
        """Each bfloat16 [part of F, H], of a tile that has arrived."""
        dequantise, held = _from_int8 if self.bits == 8 else _from_int4, self.words.groups.shape[2]
        first, top = self._group_rows(index)
        for matrix in range(self.array.shape[1]):
            group_words = self.words.groups[buffer, matrix].astype(jnp.uint32)
            if self.tile_width < self.width:
                group_words = pltpu.roll(group_words, lax.rem(top - first + held, held), 0)
            pairs = pltpu.bitcast(self.words.codes[buffer, matrix], jnp.uint32)
            yield dequantise(pairs, group_words[: layout.count_groups(self.tile_width)])[: self.tile_width]

    def _group_rows(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where the words of the tile's groups begin, and where their copy does."""
        first = layout.code_rows(self.width, self.bits) + self.locate(index)[1] * layout.count_groups(self.tile_width)
        return first, jnp.minimum(first & -ROW_MULTIPLE, self.array.shape[2] - self.words.groups.shape[2])

    def _copies(self, index: jax.Array, buffer: Any) -> list[Any]:
        slot, part = self.locate(index)
        tops = part * self.words.codes.shape[2], self._group_rows(index)[1]
        return [
            pltpu.make_async_copy(
                self.array.at[slot, :, pl.ds(pl.multiple_of(top, ROW_MULTIPLE), buffers.shape[2])],
                buffers.at[buffer],
                self.semaphores.at[buffer],
            )
            for top, buffers in zip(tops, self.words, strict=True)
        ]


def _from_int8(pairs: jax.Array, group_words: jax.Array) -> jax.Array:
    """A mantissa holds a code's low 7 bits. Its top bit decides whether 128 or 256 is taken to leave code - 128."""
    pairs = pairs.reshape(len(group_words), -1, pairs.shape[1])
    codes = jnp.concatenate([pairs, pairs >> 8], 1).reshape(-1, pairs.shape[2])
    low, offset = codes & 0x7F * _BOTH | BITS_OF_128 * _BOTH, codes & 0x80 * _BOTH ^ BITS_OF_256 * _BOTH
    scale, twice_zero = layout.split_group_word(group_words, 8)
    above_128 = lax.bitcast_convert_type((twice_zero.astype(jnp.int32) - 256).astype(jnp.float32) / 2, jnp.uint32) >> 16
    return (_as_bfloat16(low) - _as_bfloat16(offset) - _for_each_row(above_128)) * _for_each_row(scale)


def _from_int4(pairs: jax.Array, group_words: jax.Array) -> jax.Array:
    """A group's words fill half a register, so both halves get them, and each takes a field of its own."""
    half = layout.group_rows(4) // 2
    doubled = jnp.concatenate([words for words in jnp.split(pairs, len(group_words)) for _ in range(2)])
    doubled = doubled.reshape(len(group_words), 2 * half, -1)
    shifts = (lax.broadcasted_iota(jnp.int32, doubled.shape, 1) & half).astype(jnp.uint32)
    twice_codes = jnp.concatenate([doubled << 1 >> shifts, doubled >> shifts + 7], 1).reshape(-1, pairs.shape[1])
    scale, twice_zero = layout.split_group_word(group_words, 4)
    codes = _as_bfloat16(twice_codes & 0x1E * _BOTH | BITS_OF_64 * _BOTH)
    return (codes - _for_each_row(twice_zero | BITS_OF_64)) * _for_each_row(scale)


def _for_each_row(bits: jax.Array) -> jax.Array:
    """bfloat16 [32 * groups, H], from the bits [groups, H] of each group's value."""
    rows = jnp.split(bits | bits << 16, len(bits))  # One broadcast of them all would cost a relayout.
    return _as_bfloat16(
        jnp.concatenate([lax.broadcast_in_dim(row, (GROUP // 2, row.shape[1]), (0, 1)) for row in rows])
    )


def _as_bfloat16(pairs: jax.Array) -> jax.Array:
    return pltpu.bitcast(pairs, jnp.bfloat16)
