"""The GPU kernel under every product of blocks of rows with their slots' matrices.

A thread block takes tile after tile of the result. Where it can, one pipeline runs *across* them, so that the next
tile's loads are in flight while this one is finished. A tile then leaves through the rows of the last stage it read.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..chips import Chip
from ..formats import Weights
from ..formats.coded import Coded
from ..formats.packed.layout import STRIP, Packed
from ..formats.quantised import Quantised
from ..products import Term, sums_inputs
from ..work import Work
from .coded import CodedTile
from .common import (
    WGMMA_ROWS,
    Index,
    Ref,
    count_stages,
    div,
    for_wgmma,
    listed_items,
    rem,
    smem_tile,
    span,
)
from .compat import store
from .copying import Share, launch_on_slots
from .inline import load_row_numbers
from .packed import PackedTile
from .pipeline import TEAM, Add, Load, Pipeline, Team, barriers, load_tiles, own_warpgroup, send_tiles, sum_products
from .weights import WeightTile

MULTIPLE = 16  # Of every matrix dimension: the depth of one matrix instruction, and the narrowest swizzle.

TALL_ROWS, TALL_COLUMNS = TEAM * WGMMA_ROWS, 256  # Of the tile that a `Team` sums, from plain weights.

_PANEL = 8  # Items that run side by side, so that the blocks of one expert meet its weights in L2.
_SMALL_TILE = 32 * 1024  # With no more weights than this, halving a tile costs more in start-up than another SM gains.


class _Tiling(NamedTuple):
    columns: int  # Of each product.
    depth: int  # Of one step.
    swizzle_columns: int
    stages: int
    turned: bool  # Whether a tile of weights is [columns, depth].
    weights: list[WeightTile | CodedTile | PackedTile]  # Of each term.


class _Tile(NamedTuple):
    item: jax.Array
    block: jax.Array
    column: jax.Array


def tile_rows(chip: Chip, block_rows: int, columns: int) -> int:
    """A short block may fill only the top of its tile. What the other rows hold reaches only their own results."""
    # The four warps of `mma.sync` can lie side by side on a short block, if each gets eight columns.
    return max(block_rows, WGMMA_ROWS) if chip.hopper or columns % 32 else block_rows


def _choose_tiling(
    chip: Chip, weights: Weights | Packed, terms: Sequence[Term], out: Any, rows: int, transposed: bool
) -> _Tiling:
    """The widest tile that leaves work for every SM, and as many stages as let two thread blocks share one."""
    depth, products, coded = terms[0].rows.shape[-1], len(terms[0].matrices), isinstance(weights, Coded)
    blocks, _, columns = out.shape
    turned = not sums_inputs(weights, terms[0], transposed) if coded else transposed
    tile = math.gcd(columns, 128 // products)  # With 128 rows, the accumulator takes 128 registers of each thread.
    if rows * tile * out.dtype.itemsize > chip.tile_bytes(2):
        tile //= 2
    narrowest = 32 if turned and not coded else 64  # Every row of a load stays 128 bytes long, or is a panel's.
    # One thread block dequantises while another on its SM multiplies.
    wanted = chip.cores * (2 if isinstance(weights, Quantised | Coded) else 1)
    while tile > narrowest and blocks * (columns // tile) < wanted and products * tile * depth > _SMALL_TILE:
        tile //= 2
    lines = rows + products * tile
    if chip.hopper:
        step = math.gcd(depth, 128 if lines <= 128 or (depth == 128 and not coded) else 64)
    else:  # Operands pass through registers too.
        step = math.gcd(depth, 64 if rows < 64 else 32)
    if isinstance(weights, Packed):  # Tiles hold whole strips, and enough columns to be worth reading their records.
        tile, step = max(tile, STRIP if turned else 2 * STRIP), max(step, STRIP)
    shape, swizzle_columns = (tile, step) if turned else (step, tile), math.gcd(step, 64, 64 if turned else tile)
    if isinstance(weights, Coded):
        strip = for_wgmma(chip, swizzle_columns) or math.gcd(shape[1], 64)
        parts = [CodedTile(tuple(weights.matrices[i] for i in term.matrices), *shape, strip) for term in terms]
    elif isinstance(weights, Packed):
        parts = [PackedTile(products, *shape, weights.width, weights.hidden, turned)] * len(terms)
    else:
        parts = [WeightTile.of(weights, products, *shape)] * len(terms)
    most = min(depth // step, 8)
    stages = min(count_stages(chip, part.fixed_bytes, 2 * rows * step + part.stage_bytes, most) for part in parts)
    return _Tiling(tile, step, swizzle_columns, stages, turned, list(parts))


def _team_tiling(chip: Chip, weights: Any, products: int, transposed: bool) -> _Tiling:
    columns, step = TALL_COLUMNS // products, 64
    part = WeightTile.of(weights, products, *((columns, step) if transposed else (step, columns)))
    stages = count_stages(chip, 0, 2 * TALL_ROWS * step + part.stage_bytes)
    return _Tiling(columns, step, step, stages, transposed, [part])


def block_matmul(
    name: str,
    terms: Sequence[Term],
    weights: Weights | Packed,
    work: Work,
    outs: Sequence[jax.Array] | Sequence[jax.ShapeDtypeStruct],
    *,
    chip: Chip,
    transposed: bool,
    extras: Sequence[jax.Array] = (),
    finish: Callable[..., Sequence[jax.Array]] = lambda *products: products,
) -> list[jax.Array]:
    """A `BlockMatmul`, in which one thread block sums each tile of a product.

    Rows may have one nth of a coded matrix's inputs. Block b then meets part `b % n` of them. A block of
    `TALL_ROWS`, which must be gathered, is in three pieces. A team takes those together, unless it must decode.
    """
    shapes, depth = [out.shape for out in outs], terms[0].rows.shape[-1]
    pieces = TEAM if shapes[0][1] == TALL_ROWS else 1
    warpgroups = 1 if isinstance(weights, Packed | Quantised | Coded) else pieces
    if pieces > 1:
        terms = [term._replace(picks=_in_pieces(term.picks)) for term in terms]
        outs = list(map(_in_pieces, outs))
    blocks, block_rows, columns = outs[0].shape
    products, per_slot, gathers = len(terms[0].matrices), weights.shape[1], terms[0].picks is not None
    rows = tile_rows(chip, block_rows, columns)
    if warpgroups > 1:
        tiling = _team_tiling(chip, weights, products, transposed)
    else:
        tiling = _choose_tiling(chip, weights, terms, outs[0], rows, transposed)
    column_tiles, steps = columns // tiling.columns, depth // tiling.depth
    tiles = blocks // warpgroups * column_tiles
    thread_blocks = min(tiles, chip.cores * (2 if warpgroups == 1 else 1))
    plain = not extras and [out.dtype for out in outs] == [jnp.bfloat16]
    fits_rows = plain and tiling.depth >= 32 and tiling.columns % tiling.depth == 0  # Four warps need eight each.
    across = warpgroups > 1 or (fits_rows and len(terms) == 1 and tiling.stages > 1 and tiles > thread_blocks)
    edge_columns, sums_shape = tiling.depth if across else tiling.columns, (rows, products * tiling.columns)
    parts = weights.shape[3] // depth if transposed and sums_inputs(weights, terms[0], transposed) else 1
    # Terms take turns, so those that need the same scratch share it and the others' overlap.
    kinds = list(dict.fromkeys(tiling.weights))

    def body(share: Share, slots_ref: Ref, operands: Any, *rest: Ref) -> None:
        (term_refs, extra_refs), (own, among, work_refs, in_place) = operands, share
        weights_ref, origins = in_place or (slots_ref, work_refs.slots)
        *out_refs, (*stage_tiles, edge_tiles), stage_barriers, extras_barrier, team = rest
        warpgroup, turns = own_warpgroup(team), pieces // warpgroups
        first_item, size = listed_items(work_refs.size)
        size *= turns
        count = div(size * column_tiles + among - 1 - own, among)

        def locate(number: Index) -> _Tile:
            """This thread block's tile of that number."""
            tile = own + number * among
            first = div(tile, _PANEL * column_tiles) * _PANEL
            within, items = tile - first * column_tiles, jnp.minimum(size - first, _PANEL)
            turn = first + rem(within, items)
            item = first_item + div(turn, turns)
            return _Tile(item, work_refs.blocks[item] * pieces + rem(turn, turns) + warpgroup, div(within, items))

        def scratch_of(term: int) -> tuple[Any, Ref, Any]:
            row_tiles, *weight_tiles = stage_tiles[kinds.index(part := tiling.weights[term])]
            return part, row_tiles.at[warpgroup], weight_tiles

        def matrices(term: int, slot: jax.Array) -> Any:
            return slot if isinstance(weights, Coded) else [slot * per_slot + m for m in terms[term].matrices]

        def place(tile: _Tile, step: jax.Array) -> tuple[jax.Array, jax.Array]:
            step = step + rem(tile.block, parts) * steps if parts > 1 else step
            return (tile.column, step) if tiling.turned else (step, tile.column)

        def loads_of(term: int, tile: _Tile) -> Callable[[jax.Array, jax.Array], list[Load]]:
            (rows_ref, picks), (part, row_tiles, weight_tiles) = term_refs[term], scratch_of(term)
            if gathers:
                picks = load_row_numbers(picks.at[tile.block], row_tiles.at[0, :block_rows])
            else:
                rows_ref = rows_ref.at[tile.block]
            source = matrices(term, origins[tile.item])
            return lambda step, stage: [
                Load(rows_ref.at[:, span(step, tiling.depth)], row_tiles.at[stage, :block_rows], picks),
                *part.loads(weights_ref, source, place(tile, step), weight_tiles, stage),
            ]

        def start(term: int, length: Index, loads: Callable[[jax.Array, jax.Array], list[Load]]) -> Pipeline:
            # Pallas keeps TMA from host memory.
            landed = None if in_place else stage_barriers[kinds.index(tiling.weights[term])]
            pipeline = Pipeline(length, tiling.stages, landed, loads, gathers, True, team, lends=across)
            pipeline.start()
            return pipeline

        def multiply(add: Add, total: Any, term: int, tile: _Tile, pipeline: Pipeline, first_step: Index) -> Any:
            part, row_tiles, weight_tiles = scratch_of(term)

            def compute(step: jax.Array, stage: jax.Array, total: Any) -> Any:
                if in_place:
                    plgpu.commit_smem()  # For TMA and `wgmma` to see what `cp.async` brought.
                    home = matrices(term, work_refs.slots[tile.item])
                    part.keep(slots_ref, home, place(tile, step), weight_tiles, stage)
                matrix = part.read(chip, weight_tiles, stage, place(tile, step))
                total = add(total, row_tiles.at[stage], matrix.transpose((1, 0)) if tiling.turned else matrix)
                if in_place and chip.hopper:  # A pipeline with no barriers has no lag.
                    plgpu.wgmma_wait(0)
                return total

            part.begin(weights_ref, matrices(term, origins[tile.item]), tile.column, weight_tiles)
            return pipeline.fold(compute, total, first_step, steps)

        def send(tile: _Tile, sums: jax.Array, edges: Sequence[Ref]) -> None:
            for part in range(passes := tiling.columns // edge_columns):
                own_columns = span(tile.column * passes + part, edge_columns)
                if extras:
                    pairs = zip(extra_refs, edges, strict=False)
                    loads = [Load(x.at[tile.block, :, own_columns], edge.at[:block_rows]) for x, edge in pairs]
                    load_tiles(loads, extras_barrier)
                starts = range(part * edge_columns, products * tiling.columns, tiling.columns)
                _finish_in(edges, sums, starts, len(extras), finish)
                send_tiles(chip, edges[: len(outs)], [out.at[tile.block, :, own_columns] for out in out_refs])

        def run_alone(number: jax.Array) -> None:
            tile = locate(number)

            def sum_terms(add: Add, total: Any) -> Any:
                for term in range(len(terms)):
                    total = multiply(add, total, term, tile, start(term, steps, loads_of(term, tile)), 0)
                return total

            send(tile, sum_products(chip, sums_shape, sum_terms), edge_tiles)

        def run_across(pipeline: Pipeline, number: jax.Array) -> None:
            fold = partial(multiply, term=0, tile=locate(number), pipeline=pipeline, first_step=number * steps)
            sums, last = sum_products(chip, sums_shape, fold), (number + 1) * steps - 1
            # To locate it again takes fewer registers than to remember it.
            send(locate(div(last, steps)), sums, [scratch_of(0)[1].at[rem(last, tiling.stages)]])
            pipeline.resume(last)

        def loads_across(step: jax.Array, stage: jax.Array) -> list[Load]:
            return loads_of(0, locate(div(step, steps)))(rem(step, steps), stage)

        pl.loop(0, count)(partial(run_across, start(0, count * steps, loads_across)) if across else run_alone)

    swizzle_columns = for_wgmma(chip, tiling.swizzle_columns)
    row_tiles = smem_tile(warpgroups, tiling.stages, rows, tiling.depth, swizzle_columns=swizzle_columns)
    stage_tiles = [[row_tiles, *part.scratch(tiling.stages, swizzle_columns)] for part in kinds]
    edge_tile = smem_tile(rows, edge_columns, dtype=outs[0].dtype)
    scratch = [
        plgpu.RefUnion(*stage_tiles, [edge_tile] * max(len(extras), len(outs))),
        [barriers(chip, part.loads_per_step + (not gathers), tiling.stages) for part in kinds],
        barriers(chip, max(len(extras), 1)),
        Team.scratch(warpgroups, tiling.stages),
    ]
    operands = [(term.rows, term.picks) for term in terms], list(extras)
    outs = launch_on_slots(body, name, thread_blocks, weights, work, operands, outs, scratch, warpgroups)
    return list(map(jnp.reshape, outs, shapes))


def _finish_in(
    edges: Sequence[Ref], sums: jax.Array, starts: range, extras: int, finish: Callable[..., Sequence[jax.Array]]
) -> None:
    """Sets `edges` to `finish` of the columns of `sums` from each of `starts` on, and of the first `extras` edges."""
    rows, columns = edges[0].shape
    for top, left in itertools.product(range(0, rows, WGMMA_ROWS), range(0, columns, width := min(columns, 128))):
        slab = np.s_[top : min(top + WGMMA_ROWS, rows), left : left + width]  # All at once would spill.
        values = [sums[slab[0], start + left : start + left + width] for start in starts]
        values += [edge[slab].astype(jnp.float32) for edge in edges[:extras]]
        for value, edge in zip(finish(*values), edges, strict=False):
            if edge.dtype == jnp.float32:  # Mosaic finds no way to store it that avoids every bank conflict.
                store(edge.at[slab], value)
            else:
                edge[slab] = value.astype(edge.dtype)


def _in_pieces(blocks: Any) -> Any:
    shape = blocks.shape[0] * TEAM, WGMMA_ROWS, *blocks.shape[2:]
    return blocks.update(shape=shape) if isinstance(blocks, jax.ShapeDtypeStruct) else blocks.reshape(shape)
