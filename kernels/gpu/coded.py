"""Coded matrices on their way to a GPU's matrix instructions. It is `WeightTile` for the format of `formats/coded`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..chips import Chip
from ..formats.coded import DTYPE, CodedMatrix
from ..formats.coded.tiles import Window, decode_run, windows
from .common import TILE_ROWS, Index, Ref, div, rem, smem_tile, span
from .decoding import GpuArithmetic
from .inline import copy_layout
from .pipeline import Load, send_back
from .weights import on_every_row, replace_tile


class CodedTile(NamedTuple):
    """The same `inputs` (down) and `outputs` (across) of some of a slot's `matrices`, side by side.

    The stages hold their words, in *strips* of `strip` outputs. Each step decodes its own into one more tile.
    """

    matrices: tuple[CodedMatrix, ...]
    inputs: int
    outputs: int
    strip: int  # No wider than a panel, or than the tile's swizzle.

    @property
    def _strips(self) -> list[tuple[CodedMatrix, int]]:
        return [(matrix, strip) for matrix in self.matrices for strip in range(self.outputs // self.strip)]

    @property
    def _windows(self) -> list[Window]:
        return [window for matrix, _ in self._strips for window in windows(matrix, self.inputs)]

    @property
    def loads_per_step(self) -> int:
        return len(self._windows)

    @property
    def fixed_bytes(self) -> int:
        return 2 * len(self.matrices) * self.inputs * self.outputs

    @property
    def stage_bytes(self) -> int:
        return DTYPE.itemsize * self.strip * sum(window.rows for window in self._windows)

    def scratch(self, stages: int, swizzle_columns: int | None = None) -> list[Any]:
        return [
            smem_tile(self.inputs, len(self.matrices) * self.outputs, swizzle_columns=swizzle_columns),
            [
                [plgpu.SMEM((stages, window.rows, self.strip), DTYPE) for window in windows(matrix, self.inputs)]
                for matrix, _ in self._strips
            ],
        ]

    def begin(self, source: Ref, slot: Index, down: Index, scratch: Sequence[Any]) -> None:
        """The steps share nothing."""

    def loads(
        self, source: Ref, slot: Index, place: tuple[jax.Array, Index], scratch: Sequence[Any], stage: Index
    ) -> list[Load]:
        """For the tile at `place`, counted in tiles down and across, of a slot of `source` [S, rows, columns]."""
        loads = []
        for (matrix, strip), buffers in zip(self._strips, scratch[1], strict=True):
            strip, in_panel = place[1] * (self.outputs // self.strip) + strip, matrix.panels.columns // self.strip
            panel, columns = div(strip, in_panel), span(rem(strip, in_panel), self.strip)
            for window, buffer in zip(windows(matrix, self.inputs), buffers, strict=True):
                stride = window.plane.stride  # As the last factor, it shows the alignment.
                block = (
                    matrix.first_row // stride + panel * (matrix.panel_rows // stride) + window.first_block(place[0])
                )
                loads.append(Load(source.at[slot, pl.ds(block * stride, window.rows), columns], buffer.at[stage]))
        return loads

    def keep(
        self, slots: Ref, slot: Index, place: tuple[jax.Array, Index], scratch: Sequence[Any], stage: Index
    ) -> None:
        """Steps that share a block of scales each write it."""
        send_back(self.loads(slots, slot, place, scratch, stage))

    def read(self, chip: Chip, scratch: Sequence[Any], stage: Index, place: tuple[jax.Array, Index]) -> Ref:
        """The bfloat16 tile, once the stage's loads have landed. It is good until the next call."""
        tile, words = scratch
        # A thread holds the same places in every 8 rows, so a field of its words is its part of 8 rows of weights.
        layout = copy_layout(tile.at[:TILE_ROWS, : self.strip])

        def read_block(matrix: CodedMatrix, buffers: Sequence[Ref], window: int, block: int) -> jax.Array:
            if window >= len(matrix.code_planes):
                return plgpu.load(buffers[window].at[stage, block], layout=layout.reduce(0), optimized=False)
            return plgpu.load(buffers[window].at[stage, span(block, TILE_ROWS)], layout=layout, optimized=False)

        spread, strips = partial(on_every_row, layout=layout), []
        for (matrix, _), buffers in zip(self._strips, words, strict=True):
            read = partial(read_block, matrix, buffers)
            strips.append(decode_run(matrix, self.inputs, place[0], read, spread, tile.dtype, GpuArithmetic(layout)))
        return replace_tile(chip, tile, jnp.concatenate(strips, 1))
