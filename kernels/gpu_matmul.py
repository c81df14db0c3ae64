"""The Hopper kernel under every product of blocks of rows with their experts' matrices."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .expert_ffn.work import Work
from .gpu_common import HALF_SMEM, SMS, WGMMA_ROWS, Ref, div, launch, pipeline, rem, send_tiles, smem_tile, span, update

MULTIPLE = 16  # Of every matrix dimension: the depth of one wgmma, and the narrowest swizzle.

_PANEL = 8  # Items that run side by side, so that the blocks of one expert meet its weights in L2.
_SMALL_TILE = 32 * 1024  # With no more weights than this, halving a tile costs more in start-up than another SM gains.


class Term(NamedTuple):
    """Rows [B, M, depth], and which of its slot's matrices each block is multiplied by."""

    rows: jax.Array
    matrices: tuple[int, ...]


class _Tiling(NamedTuple):
    columns: int  # Of each product.
    depth: int  # Of one step.
    swizzle_columns: int
    stages: int


def _choose_tiling(blocks: int, rows: int, depth: int, columns: int, products: int, transposed: bool) -> _Tiling:
    """The widest tile that leaves work for every SM, and as many stages as let two thread blocks share one."""
    tile = math.gcd(columns, 128 // products)  # With 128 rows, the accumulator takes 128 registers of each thread.
    narrowest = 32 if transposed else 64  # Every row of a load stays 128 bytes long.
    while tile > narrowest and blocks * (columns // tile) < SMS and products * tile * depth > _SMALL_TILE:
        tile //= 2
    lines = rows + products * tile
    step = math.gcd(depth, 128 if lines <= 128 or depth == 128 else 64)
    stages = min(HALF_SMEM // (2 * lines * step), depth // step, 8)
    return _Tiling(tile, step, math.gcd(step, 64, 64 if transposed else tile), stages)


def block_matmul(
    name: str,
    terms: Sequence[Term],
    weights: jax.Array,
    work: Work,
    outs: Sequence[jax.Array] | Sequence[jax.ShapeDtypeStruct],
    *,
    transposed: bool,
    extras: Sequence[jax.Array] = (),
    finish: Callable[..., Sequence[jax.Array]] = lambda *products: products,
) -> list[jax.Array]:
    """Sets each block of `outs` that `work` lists to `finish(*products, *extras)`, taken elementwise in float32.

    Product i is the sum over the terms of their rows times their matrix i. One thread block sums it in a fixed order,
    so its bits do not depend on the rest of the work.

    Args:
      name: Of the kernel.
      terms: All of one shape. Several matrices in a term need `transposed`.
      weights: [S, matrices, depth, columns].
      work: The blocks, and their slots.
      outs: Each [B, M, columns]. Arrays are updated in place; shapes give new arrays, unwritten in other blocks.
      transposed: Whether `weights` is [S, matrices, columns, depth] instead.
      extras: Each [B, M, columns].
      finish: Returns one value for each of `outs`.
    """
    blocks, block_rows, depth = terms[0].rows.shape
    columns, products, per_slot = outs[0].shape[2], len(terms[0].matrices), weights.shape[1]
    # A block shorter than a wgmma fills the top of its tile. What the other rows hold reaches only their own results.
    rows = max(block_rows, WGMMA_ROWS)
    tiling = _choose_tiling(blocks, rows, depth, columns, products, transposed)
    column_tiles = columns // tiling.columns
    thread_blocks = min(blocks * column_tiles, 2 * SMS)

    def body(row_refs: list[Ref], weights_ref: Ref, extra_refs: list[Ref], work_refs: Work, *rest: Ref) -> None:
        *out_refs, ((row_tiles, weight_tiles), edge_tiles), barriers, extras_barrier = rest

        def multiply(accumulator: Ref, rows_ref: Ref, matrices: list[jax.Array], column_span: Ref) -> None:
            def loads(step: jax.Array, stage: jax.Array) -> list[tuple[Ref, Ref]]:
                depth_span = span(step, tiling.depth)
                copies = [(rows_ref.at[:, depth_span], row_tiles.at[stage, :block_rows])]
                for index, matrix in enumerate(matrices):
                    if transposed:
                        stacked = weight_tiles.at[stage, span(index, tiling.columns)]
                        copies.append((weights_ref.at[matrix, column_span, depth_span], stacked))
                    else:
                        copies.append((weights_ref.at[matrix, depth_span, column_span], weight_tiles.at[stage]))
                return copies

            def compute(step: jax.Array, stage: jax.Array, _: None) -> None:
                matrix = weight_tiles.at[stage]
                plgpu.wgmma(accumulator, row_tiles.at[stage], matrix.transpose((1, 0)) if transposed else matrix)
                plgpu.wgmma_wait(1)

            pipeline(depth // tiling.depth, barriers, loads, compute, None, lag=1)
            plgpu.wgmma_wait(0)  # The next term, or the epilogue, overwrites the stages.

        size = work_refs.size[0]

        @pl.loop(lax.axis_index("block"), size * column_tiles, step=thread_blocks)
        def _(tile: jax.Array) -> None:
            first = div(tile, _PANEL * column_tiles) * _PANEL
            within, items = tile - first * column_tiles, jnp.minimum(size - first, _PANEL)
            item, column_span = first + rem(within, items), span(div(within, items), tiling.columns)
            block, slot = work_refs.blocks[item], work_refs.slots[item]

            def sum_terms(accumulator: Ref) -> jax.Array:
                for term, rows_ref in zip(terms, row_refs, strict=True):
                    multiply(accumulator, rows_ref.at[block], [slot * per_slot + m for m in term.matrices], column_span)
                return accumulator[...]

            sums = pl.run_scoped(sum_terms, plgpu.ACC((rows, products * tiling.columns), jnp.float32))
            if extras:
                for extra, edge in zip(extra_refs, edge_tiles, strict=False):
                    plgpu.copy_gmem_to_smem(extra.at[block, :, column_span], edge.at[:block_rows], extras_barrier)
                plgpu.barrier_wait(extras_barrier)
            for top in range(0, rows, WGMMA_ROWS):  # All rows at once would spill registers.
                slab = slice(top, top + WGMMA_ROWS)
                values = [sums[slab, i * tiling.columns : (i + 1) * tiling.columns] for i in range(products)]
                values += [edge[slab].astype(jnp.float32) for edge in edge_tiles[: len(extras)]]
                for value, edge in zip(finish(*values), edge_tiles, strict=False):
                    edge[slab] = value.astype(edge.dtype)
            send_tiles(edge_tiles[: len(outs)], [out.at[block, :, column_span] for out in out_refs])

    weight_shape = (products * tiling.columns, tiling.depth) if transposed else (tiling.depth, tiling.columns)
    stage_tiles = [
        smem_tile(tiling.stages, *shape, swizzle_columns=tiling.swizzle_columns)
        for shape in [(rows, tiling.depth), weight_shape]
    ]
    edge_tile = smem_tile(rows, tiling.columns, swizzle_columns=min(tiling.columns, 64))
    scratch = [
        plgpu.RefUnion(stage_tiles, [edge_tile] * max(len(extras), len(outs))),
        plgpu.Barrier(num_arrivals=1 + products, num_barriers=tiling.stages),
        plgpu.Barrier(num_arrivals=max(len(extras), 1)),
    ]
    # A tiled TMA copy has room for one leading axis. Its coordinates are per axis, so no flat index can overflow.
    operands = [term.rows for term in terms], lax.collapse(weights, 0, 2), list(extras)
    operands += (work._replace(size=work.size.reshape(1)),)
    if isinstance(outs[0], jax.ShapeDtypeStruct):
        return list(launch(body, name, {"block": thread_blocks}, outs, scratch)(*operands))
    return update(launch(body, name, {"block": thread_blocks}, scratch=scratch), operands, outs)
