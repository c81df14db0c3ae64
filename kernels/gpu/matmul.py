"""The GPU kernel under every product of blocks of rows with their experts' matrices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..chips import Chip
from ..formats import Weights
from ..formats.quantised import Quantised
from ..work import Work
from .common import WGMMA_ROWS, Ref, count_stages, div, for_wgmma, launch, rem, smem_tile, span, update
from .inline import load_row_numbers
from .pipeline import Add, Load, Pipeline, barriers, load_tiles, send_tiles, sum_products
from .weights import WeightTile, as_matrices

MULTIPLE = 16  # Of every matrix dimension: the depth of one matrix instruction, and the narrowest swizzle.

_PANEL = 8  # Items that run side by side, so that the blocks of one expert meet its weights in L2.
_SMALL_TILE = 32 * 1024  # With no more weights than this, halving a tile costs more in start-up than another SM gains.


class Term(NamedTuple):
    """Rows [B, M, depth], and which of its slot's matrices each block is multiplied by."""

    rows: jax.Array
    matrices: tuple[int, ...]
    # If given, `rows` is [N, depth] instead, and this [B, M] picks from it. N stands for zeros, which are not read.
    picks: jax.Array | None = None


class _Tiling(NamedTuple):
    columns: int  # Of each product.
    depth: int  # Of one step.
    swizzle_columns: int
    stages: int
    weights: WeightTile


def tile_rows(chip: Chip, block_rows: int, columns: int) -> int:
    """A short block may fill only the top of its tile. What the other rows hold reaches only their own results."""
    # The four warps of `mma.sync` can lie side by side on a short block, if each gets eight columns.
    return max(block_rows, WGMMA_ROWS) if chip.hopper or columns % 32 else block_rows


def _choose_tiling(
    chip: Chip, weights: Weights, blocks: int, rows: int, depth: int, columns: int, products: int, transposed: bool
) -> _Tiling:
    """The widest tile that leaves work for every SM, and as many stages as let two thread blocks share one."""
    tile = math.gcd(columns, 128 // products)  # With 128 rows, the accumulator takes 128 registers of each thread.
    narrowest = 32 if transposed else 64  # Every row of a load stays 128 bytes long.
    # One thread block dequantises while another on its SM multiplies.
    wanted = chip.cores * (2 if isinstance(weights, Quantised) else 1)
    while tile > narrowest and blocks * (columns // tile) < wanted and products * tile * depth > _SMALL_TILE:
        tile //= 2
    lines = rows + products * tile
    if chip.hopper:
        step = math.gcd(depth, 128 if lines <= 128 or depth == 128 else 64)
    else:  # Operands pass through registers too.
        step = math.gcd(depth, 64 if rows < 64 else 32)
    part = WeightTile.of(weights, products, *((tile, step) if transposed else (step, tile)))
    stages = count_stages(chip, part.fixed_bytes, 2 * rows * step + part.stage_bytes, min(depth // step, 8))
    return _Tiling(tile, step, math.gcd(step, 64, 64 if transposed else tile), stages, part)


def block_matmul(
    name: str,
    terms: Sequence[Term],
    weights: Weights,
    work: Work,
    outs: Sequence[jax.Array] | Sequence[jax.ShapeDtypeStruct],
    *,
    chip: Chip,
    transposed: bool,
    extras: Sequence[jax.Array] = (),
    finish: Callable[..., Sequence[jax.Array]] = lambda *products: products,
) -> list[jax.Array]:
    """Sets each block of `outs` that `work` lists to `finish(*products, *extras)`, taken elementwise in float32.

    Product i is the sum over the terms of their rows times their matrix i. One thread block sums it in a fixed order,
    so its bits do not depend on the rest of the work.

    Args:
      name: Of the kernel.
      terms: All of one shape and kind. Several matrices in a term need `transposed`.
      weights: [S, matrices, depth, columns].
      work: The blocks, and their slots.
      outs: Each [B, M, columns]. Arrays are updated in place; shapes give new arrays, unwritten in other blocks.
      chip: What it is built for.
      transposed: Whether `weights` is [S, matrices, columns, depth] instead.
      extras: Each [B, M, columns].
      finish: Returns one value for each of `outs`.
    """
    (blocks, block_rows, columns), depth = outs[0].shape, terms[0].rows.shape[-1]
    products, per_slot, gathers = len(terms[0].matrices), weights.shape[1], terms[0].picks is not None
    rows = tile_rows(chip, block_rows, columns)
    tiling = _choose_tiling(chip, weights, blocks, rows, depth, columns, products, transposed)
    column_tiles, steps = columns // tiling.columns, depth // tiling.depth
    thread_blocks = min(blocks * column_tiles, 2 * chip.cores)

    def body(term_refs: list[Any], weights_ref: Ref, extra_refs: list[Ref], work_refs: Work, *rest: Ref) -> None:
        *out_refs, ((row_tiles, *weight_tiles), edge_tiles), stage_barriers, extras_barrier = rest

        def multiply(add: Add, total: Any, term_ref: Any, block: Any, matrices: list[Any], column: jax.Array) -> Any:
            rows_ref, picks = term_ref
            if gathers:
                picks = load_row_numbers(picks.at[block], row_tiles.at[0, :block_rows])
            else:
                rows_ref = rows_ref.at[block]

            def place(step: jax.Array) -> tuple[jax.Array, jax.Array]:
                return (column, step) if transposed else (step, column)

            def loads(step: jax.Array, stage: jax.Array) -> list[Load]:
                return [
                    Load(rows_ref.at[:, span(step, tiling.depth)], row_tiles.at[stage, :block_rows], picks),
                    *tiling.weights.loads(weights_ref, matrices, place(step), weight_tiles, stage),
                ]

            def compute(step: jax.Array, stage: jax.Array, total: Any) -> Any:
                matrix = tiling.weights.read(chip, weight_tiles, stage, down=place(step)[0])
                return add(total, row_tiles.at[stage], matrix.transpose((1, 0)) if transposed else matrix)

            pipeline = Pipeline(steps, tiling.stages, stage_barriers, loads, gathers, lag=True)
            pipeline.start()
            return pipeline.fold(compute, total, 0, steps)

        size = work_refs.size[0]

        @pl.loop(lax.axis_index("block"), size * column_tiles, step=thread_blocks)
        def _(tile: jax.Array) -> None:
            first = div(tile, _PANEL * column_tiles) * _PANEL
            within, items = tile - first * column_tiles, jnp.minimum(size - first, _PANEL)
            item, column = first + rem(within, items), div(within, items)
            block, slot, column_span = work_refs.blocks[item], work_refs.slots[item], span(column, tiling.columns)

            def sum_terms(add: Add, total: Any) -> Any:
                for term, ref in zip(terms, term_refs, strict=True):
                    total = multiply(add, total, ref, block, [slot * per_slot + m for m in term.matrices], column)
                return total

            sums = sum_products(chip, (rows, products * tiling.columns), sum_terms)
            if extras:
                pairs = zip(extra_refs, edge_tiles, strict=False)
                load_tiles(
                    [Load(x.at[block, :, column_span], edge.at[:block_rows]) for x, edge in pairs], extras_barrier
                )
            for top in range(0, rows, WGMMA_ROWS):  # All rows at once would spill registers.
                slab = slice(top, min(top + WGMMA_ROWS, rows))
                values = [sums[slab, i * tiling.columns : (i + 1) * tiling.columns] for i in range(products)]
                values += [edge[slab].astype(jnp.float32) for edge in edge_tiles[: len(extras)]]
                for value, edge in zip(finish(*values), edge_tiles, strict=False):
                    edge[slab] = value.astype(edge.dtype)
            send_tiles(chip, edge_tiles[: len(outs)], [out.at[block, :, column_span] for out in out_refs])

    swizzle_columns = for_wgmma(chip, tiling.swizzle_columns)
    stage_tiles = [
        smem_tile(tiling.stages, rows, tiling.depth, swizzle_columns=swizzle_columns),
        *tiling.weights.scratch(tiling.stages, swizzle_columns),
    ]
    edge_tile = smem_tile(rows, tiling.columns)
    scratch = [
        plgpu.RefUnion(stage_tiles, [edge_tile] * max(len(extras), len(outs))),
        barriers(chip, tiling.weights.loads_per_step + (not gathers), tiling.stages),
        barriers(chip, max(len(extras), 1)),
    ]
    operands = [(term.rows, term.picks) for term in terms], as_matrices(weights), list(extras)
    operands += (work._replace(size=work.size.reshape(1)),)
    if isinstance(outs[0], jax.ShapeDtypeStruct):
        return list(launch(body, name, {"block": thread_blocks}, outs, scratch)(*operands))
    return update(launch(body, name, {"block": thread_blocks}, scratch=scratch), operands, outs)
