"""An expert's matrices on their way to a GPU's matrix instructions, a tile at a time.

bfloat16 weights are multiplied in the pipeline's stage that they land in. Quantised ones pass through the stages as
words, and each step dequantises its own into one more tile. So the products, and their bits, are those of the
dequantised weights.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..chips import Chip
from ..formats import Weights
from ..formats.quantised import DTYPE, GROUP, Quantised
from ..formats.quantised.layout import BITS_OF_64, BITS_OF_128, BITS_OF_256, LEAST_SCALE, code_rows, group_rows
from .common import TILE_ROWS, Index, Ref, div, rem, smem_tile, span
from .compat import store
from .inline import copy_layout, shift_pairs
from .pipeline import Load, publish_tiles, send_back

type Place = tuple[Index, Index]  # Of a tile in its matrix, counted in tiles down and across.

QUANTISED_COLUMNS = 64  # The least in a tile: TMA puts a row of scales only at a multiple of 128 bytes.


class WeightTile(NamedTuple):
    """The same `rows` of the width and `columns` of the hidden axis in `stacked` matrices, one above the other."""

    stacked: int
    rows: int  # Whole groups, or half of one.
    columns: int
    width: int = 0
    bits: int | None = None  # If quantised.

    @classmethod
    def of(cls, weights: Weights, stacked: int, rows: int, columns: int) -> "WeightTile":
        return cls(stacked, rows, columns, weights.shape[2], weights.bits if isinstance(weights, Quantised) else None)

    @property
    def _groups(self) -> int:
        return -(-self.rows // GROUP)

    @property
    def loads_per_step(self) -> int:
        return self.stacked * (2 if self.bits else 1)

    @property
    def fixed_bytes(self) -> int:
        return 2 * self.stacked * self.rows * self.columns if self.bits else 0

    @property
    def stage_bytes(self) -> int:
        return (
            2 * self.stacked * (self._groups * (group_rows(self.bits) + 1) if self.bits else self.rows) * self.columns
        )

    def scratch(self, stages: int, swizzle_columns: int | None = None) -> list[Any]:
        shape = self.stacked * self.rows, self.columns
        if not self.bits:
            return [smem_tile(stages, *shape, swizzle_columns=swizzle_columns)]
        return [
            smem_tile(*shape, swizzle_columns=swizzle_columns),
            smem_tile(stages, self.stacked, self._groups * group_rows(self.bits), self.columns, dtype=DTYPE),
            plgpu.SMEM((stages, self.stacked, self._groups, self.columns), DTYPE),
        ]

    def begin(self, source: Ref, matrices: Sequence[Index], down: Index, scratch: Sequence[Ref]) -> None:
        """Reads what all the steps of one product share."""

    def loads(
        self, source: Ref, matrices: Sequence[Index], place: Place, scratch: Sequence[Ref], stage: Index
    ) -> list[Load]:
        """For the tile at `place` of these `matrices` of `source`."""
        down, columns = place[0], span(place[1], self.columns)
        if not self.bits:
            return [
                Load(source.at[matrix, span(down, self.rows), columns], scratch[0].at[stage, span(index, self.rows)])
                for index, matrix in enumerate(matrices)
            ]
        down = down if self.rows >= GROUP else div(down, 2)
        codes = span(down, self._groups * group_rows(self.bits))
        scales = pl.ds(code_rows(self.width, self.bits) + down * self._groups, self._groups)
        return [
            Load(source.at[matrix, rows, columns], tiles.at[stage, index])
            for index, matrix in enumerate(matrices)
            for rows, tiles in zip((codes, scales), scratch[1:], strict=True)
        ]

    def keep(self, slots: Ref, matrices: Sequence[Index], place: Place, scratch: Sequence[Ref], stage: Index) -> None:
        """Writes what has landed to these `matrices` of `slots`. The tiles of a matrix write each part of it once."""
        loads = self.loads(slots, matrices, place, scratch, stage)
        pl.when(not self.bits or self.rows >= GROUP or rem(place[0], 2) == 0)(lambda: send_back(loads))

    def read(self, chip: Chip, scratch: Sequence[Ref], stage: Index, place: Place = (0, 0)) -> Ref:
        """The bfloat16 tile, once the stage's loads have landed. It is good until the next call."""
        if not self.bits:
            return scratch[0].at[stage]
        tile, codes, scales = scratch
        # A thread holds the same places in every 8 rows, so a field of its words is its part of 8 rows of weights.
        layout, height, pieces = copy_layout(tile.at[:TILE_ROWS]), group_rows(self.bits), []
        for index in range(self.stacked):
            for group in range(self._groups):
                words = plgpu.load(codes.at[stage, index, span(group, height)], layout=layout, optimized=False)
                if self.rows < GROUP:
                    words >>= (8 * rem(place[0], 2)).astype(DTYPE)
                scale = plgpu.load(scales.at[stage, index, group], layout=layout.reduce(0), optimized=False)
                fields = min(self.rows, GROUP) // height
                pieces += (_int8 if self.bits == 8 else _int4)(words, scale, fields, layout)
        return replace_tile(chip, tile, jnp.concatenate(pieces))


def replace_tile(chip: Chip, tile: Ref, values: jax.Array) -> Ref:
    if chip.hopper:
        plgpu.wgmma_wait(0)  # The last step's product ran beside the decoding of `values`, and reads the tile.
    store(tile, values)
    publish_tiles(chip)
    return tile


# Both put a code's bits into the mantissa of a constant, since converting integers takes the slowest unit of an SM.
# The difference is then exact and the product is rounded once, two weights to an instruction.


def _int4(words: jax.Array, group_words: jax.Array, fields: int, layout: Any) -> list[jax.Array]:
    scale = on_every_row(_as_bfloat16(shift_pairs(group_words, 1, layout.reduce(0)) & 0x7FF8), words, layout)
    zero = on_every_row(_as_bfloat16(group_words & 15 | BITS_OF_64) + 4, words, layout)
    codes = (shift_pairs(words, 4 * field - 1, layout) & 0x1E | BITS_OF_64 for field in range(fields))
    return [(_as_bfloat16(code) - zero) * scale for code in codes]


def _int8(words: jax.Array, group_words: jax.Array, fields: int, layout: Any) -> list[jax.Array]:
    """A mantissa holds only 7 bits, so the eighth chooses whether to take 128 or 256 from 128 plus those."""
    row = layout.reduce(0)
    # There is no instruction to add pairs of integers, so an `or` adds 96 to the exponent and a product the rest.
    scale = _as_bfloat16(shift_pairs(group_words, 4, row) & 0xFFF | 96 << 7) * 2 ** ((LEAST_SCALE >> 7) - 96)
    zero = _as_bfloat16(shift_pairs(group_words, -3, row) & 0x78 | BITS_OF_128) + (68 - 256)  # Less 128, as codes are.
    scale, zero = (on_every_row(each, words, layout) for each in (scale, zero))
    codes = (shift_pairs(words, 8, layout) if field else words for field in range(fields))
    return [
        (_as_bfloat16(code & 0x7F | BITS_OF_128) - _as_bfloat16((code & 0x80) ^ BITS_OF_256) - zero) * scale
        for code in codes
    ]


def _as_bfloat16(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.bfloat16)


def on_every_row(row: jax.Array, like: jax.Array, layout: Any) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(row, like.shape, (1,)), layout)
