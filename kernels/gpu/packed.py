"""Packed experts on their way to a GPU's matrix instructions. It is `WeightTile` for the format of `formats/packed`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..chips import Chip
from ..formats.packed import layout
from ..formats.packed.layout import DTYPE, PACKED_STRIP, QUARTER, RECORD_COLUMNS, RECORD_ROWS, STRIP
from . import scalars, threads
from .common import Index, Ref, div, rem, smem_tile, span
from .compat import store
from .inline import copy_layout, meet, shift_pairs
from .pipeline import Load, publish_tiles, send_back
from .weights import Place

_HALF = RECORD_ROWS // 2  # So few rows are copied with no swizzle, and a thread can then read single words.


class PackedTile(NamedTuple):
    """The same `rows` of the width and `columns` of the hidden axis in `stacked` matrices, one above the other.

    The stages hold their words. Each step decodes its own into one more tile, and then writes the exceptions there.
    """

    stacked: int
    rows: int  # Whole strips.
    columns: int
    width: int
    hidden: int
    along_rows: bool  # The steps stay in the same strips, whose records `begin` then reads once.

    @property
    def _strips(self) -> int:
        return self.stacked * self.rows // STRIP

    @property
    def loads_per_step(self) -> int:
        return self.stacked + 2 * self._strips * (not self.along_rows)

    @property
    def fixed_bytes(self) -> int:
        return 2 * self._strips * (STRIP * self.columns + self.along_rows * RECORD_ROWS * RECORD_COLUMNS)

    @property
    def stage_bytes(self) -> int:
        return 2 * self._strips * (PACKED_STRIP * self.columns + (not self.along_rows) * RECORD_ROWS * RECORD_COLUMNS)

    def scratch(self, stages: int, swizzle_columns: int | None = None) -> list[Any]:
        return [
            smem_tile(self._strips * STRIP, self.columns),
            smem_tile(stages, self._strips * PACKED_STRIP, self.columns, dtype=DTYPE),
            plgpu.SMEM((1 if self.along_rows else stages, self._strips, RECORD_ROWS, RECORD_COLUMNS), DTYPE),
        ]

    def begin(self, source: Ref, matrices: Sequence[Index], down: Index, scratch: Sequence[Ref]) -> None:
        for index, record in enumerate(self._records(source, matrices, down) if self.along_rows else ()):
            store(scratch[2].at[0, index], plgpu.load(record, layout=copy_layout(record), optimized=False))

    def loads(
        self, source: Ref, matrices: Sequence[Index], place: Place, scratch: Sequence[Ref], stage: Index
    ) -> list[Load]:
        height, columns = self.rows // STRIP * PACKED_STRIP, span(place[1], self.columns)
        return [
            Load(source.at[matrix, span(place[0], height), columns], scratch[1].at[stage, span(index, height)])
            for index, matrix in enumerate(matrices)
        ] + [
            Load(record.at[span(half, _HALF)], scratch[2].at[stage, index, span(half, _HALF)])
            for index, record in enumerate(() if self.along_rows else self._records(source, matrices, place[0]))
            for half in range(2)
        ]

    def keep(self, slots: Ref, matrices: Sequence[Index], place: Place, scratch: Sequence[Ref], stage: Index) -> None:
        send_back(self.loads(slots, matrices, place, scratch, stage)[: self.stacked])

        @pl.when(place[1] == 0)
        def _() -> None:
            records, tiles = self._records(slots, matrices, place[0]), scratch[2].at[0 if self.along_rows else stage]
            send_back([Load(record, tiles.at[index]) for index, record in enumerate(records)])

    def read(self, chip: Chip, scratch: Sequence[Ref], stage: Index, place: Place) -> Ref:
        tile, words, records = scratch
        records = [records.at[0 if self.along_rows else stage, strip] for strip in range(self._strips)]
        # A thread holds the same places in every quarter of a strip, so decoding needs no other thread's words.
        own, pieces = copy_layout(tile.at[:QUARTER]), []
        for strip, record in enumerate(records):
            thirds = [
                plgpu.load(words.at[stage, span(3 * strip + i, QUARTER)], layout=own, optimized=False) for i in range(3)
            ]
            for quarter, codes in enumerate(layout.split_codes(thirds, partial(shift_pairs, layout=own))):
                bases = plgpu.load(
                    record.at[layout.BASES, span(quarter, QUARTER)], layout=own.reduce(1), optimized=False
                )
                bits = codes + plgpu.layout_cast(lax.broadcast_in_dim(bases, codes.shape, (0,)), own)
                pieces.append(lax.bitcast_convert_type(bits, jnp.bfloat16))
        if chip.hopper:
            plgpu.wgmma_wait(0)  # The last step's product ran beside the decoding, and reads the tile.
        store(tile, jnp.concatenate(pieces))  # Pallas puts a barrier after this, so an exception's store comes later.
        for strip, record in enumerate(records):
            write = partial(self._write_exception, tile, record, strip * STRIP, place[1] * self.columns)
            threads.across_warpgroup(record[layout.COUNT, 0].astype(jnp.int32), write)
        publish_tiles(chip) if chip.hopper else meet()
        return tile

    def _records(self, source: Ref, matrices: Sequence[Index], down: Index) -> list[Ref]:
        strips, in_band = self.rows // STRIP, self.hidden // RECORD_COLUMNS
        bands = layout.code_rows(self.width) // RECORD_ROWS
        return [
            source.at[matrix, span(bands + div(strip, in_band), RECORD_ROWS), span(rem(strip, in_band), RECORD_COLUMNS)]
            for matrix in matrices
            for strip in (down * strips + own for own in range(strips))
        ]

    def _write_exception(self, tile: Ref, record: Ref, top: int, left: Index, index: jax.Array) -> None:
        def field(first_row: int) -> jax.Array:
            return record[first_row + div(index, RECORD_COLUMNS), rem(index, RECORD_COLUMNS)]

        column = field(layout.COLUMNS).astype(jnp.int32) - left

        @pl.when((column >= 0) & (column < self.columns))
        def _() -> None:
            value = scalars.bits_as(field(layout.VALUES), jnp.bfloat16)
            scalars.store_in_tile(tile, top + field(layout.ROWS).astype(jnp.int32), column, value)
