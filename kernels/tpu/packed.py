"""Brings tiles of packed experts into a TPU's VMEM and decodes them there. `formats/packed` has the format.

A strip's 48 packed rows land at the top of the 64 that they become, so a tile can be decoded in place. A register holds
two rows in each 32-bit word, and both are decoded at once. The scalar unit then goes through the few exceptions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ..formats.packed import layout
from ..formats.packed.layout import MANTISSA_BITS, PACKED_STRIP, QUARTER, RECORD_COLUMNS, RECORD_ROWS, STRIP
from .common import LANES, SUBLANES, Ref

MOST_STRIPS = 64  # In a tile of each matrix. Their records then take three quarters of the 1 MiB of SMEM.


class Records(NamedTuple):
    """Scratch for the records of a tile's strips, on their way to the scalar unit, which reads only 32-bit words."""

    arrived: Ref  # [2, strips, 3, 8, 128], for either buffer of weights.
    widened: Ref  # [strips, 3, 8, 128]
    scalars: Ref  # The same in SMEM.
    semaphore: Ref

    @staticmethod
    def scratch(tile_width: int) -> "Records":
        shape = tile_width // STRIP, 3, RECORD_ROWS, RECORD_COLUMNS
        widened, scalars = (memory(shape, jnp.int32) for memory in (pltpu.VMEM, pltpu.SMEM))
        return Records(pltpu.VMEM((2, *shape), layout.DTYPE), widened, scalars, pltpu.SemaphoreType.DMA)


class PackedStream(NamedTuple):
    """Numbered tiles [3, part of F, H] of packed experts, which pass through two buffers. Those before `end` exist."""

    array: Ref  # [S, *packed_shape] in HBM.
    width: int
    buffers: Ref  # [2, 3, part of F, H] of uint16.
    records: Records
    semaphores: Ref
    locate: Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # From a tile's number to its slot and its part.
    end: jax.Array

    def prefetch(self, index: jax.Array, buffer: Any) -> None:
        pl.when(index < self.end)(lambda: self._for_copies(index, buffer, lambda copy: copy.start()))

    def await_read(self, index: jax.Array, buffer: Any, out: Ref | None = None) -> None:
        """Leaves the tile's weights in `out`, or else their bits in the buffer."""
        self._for_copies(index, buffer, lambda copy: copy.wait())
        words, records = self.buffers.at[buffer], self.records
        weights: Ref = words if out is None else out
        strips = records.widened.shape[0]

        records.widened[...] = records.arrived[buffer].astype(jnp.int32)
        to_scalars = pltpu.make_async_copy(records.widened, records.scalars, records.semaphore)
        to_scalars.start()

        @pl.loop(0, strips)
        def _decode(strip: jax.Array) -> None:
            for matrix in range(3):
                _decode_strip(words.at[matrix], records.widened.at[strip, matrix], strip, weights.at[matrix])

        to_scalars.wait()

        @pl.loop(0, strips)
        def _patch(strip: jax.Array) -> None:
            for matrix in range(3):
                _patch_strip(records.scalars, strip, matrix, weights)

    def _for_copies(self, index: jax.Array, buffer: Any, action: Callable[[Any], None]) -> None:
        strips, (slot, part) = self.records.widened.shape[0], self.locate(index)

        @pl.loop(0, strips)
        def _(strip: jax.Array) -> None:
            number = part * strips + strip
            top, left = layout.record_start(number, self.width, self.array.shape[3])
            words = self.array.at[slot, :, _aligned(number * PACKED_STRIP, PACKED_STRIP, QUARTER)]
            record = self.array.at[slot, :, _aligned(top, RECORD_ROWS), _aligned(left, RECORD_COLUMNS)]
            places = self.buffers.at[buffer, :, _aligned(strip * STRIP, PACKED_STRIP, STRIP)]
            action(pltpu.make_async_copy(words, places, self.semaphores.at[buffer]))
            action(pltpu.make_async_copy(record, self.records.arrived.at[buffer, strip], self.semaphores.at[buffer]))


def _aligned(start: jax.Array, size: int, multiple: int | None = None) -> Any:
    return pl.ds(pl.multiple_of(start, multiple or size), size)


def _decode_strip(words: Ref, record: Ref, strip: jax.Array, out: Ref) -> None:
    pairs = pltpu.bitcast(words[_aligned(strip * STRIP, PACKED_STRIP, STRIP)], jnp.uint32)
    codes = jnp.concatenate(layout.split_codes(jnp.split(pairs, PACKED_STRIP // QUARTER)))
    out[_aligned(strip * STRIP, STRIP)] = pltpu.bitcast(codes + _paired_bases(record), out.dtype)


def _paired_bases(record: Ref) -> jax.Array:
    """[32, 1], two rows' bases in a word. A sum over the lanes moves them to the rows; it is exact in float32."""
    exponents = (record[layout.BASES : layout.BASES + 1] >> MANTISSA_BITS).astype(jnp.float32)
    pair, row = (lax.broadcasted_iota(jnp.int32, (STRIP // 2, RECORD_COLUMNS), axis) for axis in range(2))
    scales = jnp.where(row == 2 * pair, 1.0, jnp.where(row == 2 * pair + 1, 65536.0, 0.0))
    return ((exponents * scales).sum(1, keepdims=True).astype(jnp.int32) << MANTISSA_BITS).astype(jnp.uint32)


def _patch_strip(records: Ref, strip: jax.Array, matrix: int, out: Ref) -> None:
    pair, lane = (lax.broadcasted_iota(jnp.int32, (SUBLANES // 2, LANES), axis) for axis in range(2))

    @pl.loop(0, records[strip, matrix, layout.COUNT, 0])
    def _(index: jax.Array) -> None:
        row, column, value = (
            records[strip, matrix, field + lax.div(index, RECORD_COLUMNS), index & (RECORD_COLUMNS - 1)]
            for field in (layout.ROWS, layout.COLUMNS, layout.VALUES)
        )
        register = matrix, _aligned(strip * STRIP + (row & -SUBLANES), SUBLANES), _aligned(column & -LANES, LANES)
        old, shift = pltpu.bitcast(out[register], jnp.int32), (row & 1) * 16
        here = (pair == (row & (SUBLANES - 1)) >> 1) & (lane == column & (LANES - 1))
        out[register] = pltpu.bitcast(jnp.where(here, old & ~(0xFFFF << shift) | value << shift, old), out.dtype)
