"""The GPU kernel under every product of blocks of rows with their slots' matrices.

A thread block takes tile after tile of the result. Where it can, one pipeline runs *across* them, so that the next
tile's loads are in flight while this one is finished. A tile then leaves through the rows of the last stage it read.
"""

import dataclasses
import itertools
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
from ..formats.packed.layout import Packed
from ..formats.quantised import Quantised
from ..products import Term, sums_inputs
from ..work import Work
from .common import WGMMA_ROWS, Index, Ref, div, for_wgmma, listed_items, rem, smem_tile, span
from .compat import store
from .copying import Share, launch_on_slots
from .inline import load_row_numbers
from .pipeline import TEAM, Add, Load, Pipeline, Team, barriers, load_tiles, own_warpgroup, send_tiles, sum_products
from .tiling import TALL_ROWS, Tiling, choose_tiling, team_tiling, tile_rows

_PANEL = 8  # Items that run side by side, so that the blocks of one expert meet its weights in L2.
_MOST_CODED_STEPS = 16  # In a tile whose pipeline runs across. Each step must then find its tile again.

type _Loads = Callable[[jax.Array, jax.Array], list[Load]]  # Of a step, into a stage.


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
    shapes = [out.shape for out in outs]
    pieces = TEAM if shapes[0][1] == TALL_ROWS else 1
    warpgroups = 1 if isinstance(weights, Packed | Quantised | Coded) else pieces
    if pieces > 1:
        terms = [term._replace(picks=_in_pieces(term.picks)) for term in terms]
        outs = list(map(_in_pieces, outs))
    rows = tile_rows(chip, *outs[0].shape[1:])
    if warpgroups > 1:
        tiling = team_tiling(chip, weights, len(terms[0].matrices), transposed)
    else:
        tiling = choose_tiling(chip, weights, terms, outs[0], rows, transposed)
    parts = 1
    if transposed and sums_inputs(weights, terms[0], transposed):
        parts = weights.shape[3] // terms[0].rows.shape[-1]
    job = _Job(chip, terms, weights, outs, extras, finish, tiling, rows, pieces, warpgroups, parts)

    def body(*given: Any) -> None:
        _ThreadBlock(job, *given).run()

    operands = [(term.rows, term.picks) for term in terms], list(extras)
    results = launch_on_slots(body, name, job.thread_blocks, weights, work, operands, outs, job.scratch(), warpgroups)
    return list(map(jnp.reshape, results, shapes))


@dataclasses.dataclass(frozen=True)
class _Job:
    """All that is decided before a launch. The kernel reads only the shapes of its arrays."""

    chip: Chip
    terms: Sequence[Term]
    weights: Weights | Packed
    outs: Sequence[Any]
    extras: Sequence[jax.Array]
    finish: Callable[..., Sequence[jax.Array]]
    tiling: Tiling
    rows: int  # Of a tile.
    pieces: int  # Of a tall block. `outs` and the terms' picks have each as a block of its own.
    warpgroups: int
    parts: int  # Of a coded matrix's inputs.

    @property
    def block_rows(self) -> int:
        return self.outs[0].shape[1]

    @property
    def gathers(self) -> bool:
        return self.terms[0].picks is not None

    @property
    def steps(self) -> int:
        """For one term of a tile."""
        return self.terms[0].rows.shape[-1] // self.tiling.depth

    @property
    def sums_shape(self) -> tuple[int, int]:
        return self.rows, len(self.terms[0].matrices) * self.tiling.columns

    @property
    def column_tiles(self) -> int:
        return self.outs[0].shape[2] // self.tiling.columns

    @property
    def tiles(self) -> int:
        """If every block is in use."""
        return self.outs[0].shape[0] // self.warpgroups * self.column_tiles

    @property
    def thread_blocks(self) -> int:
        return min(self.tiles, self.chip.cores * (2 if self.warpgroups == 1 else 1))

    @property
    def across(self) -> bool:
        """Whether one pipeline runs across a thread block's tiles."""
        tiling, plain = self.tiling, not self.extras and [out.dtype for out in self.outs] == [jnp.bfloat16]
        fits_rows = plain and tiling.depth >= 32 and tiling.columns % tiling.depth == 0  # Four warps need eight each.
        gains = len(self.terms) == 1 and tiling.stages > 1 and self.tiles > self.thread_blocks
        # Decoding waits for instructions, so a long sum is better off with a new start than with more of those.
        loses = isinstance(self.weights, Coded) and self.steps > _MOST_CODED_STEPS
        return self.warpgroups > 1 or (fits_rows and gains and not loses)

    @property
    def edge_columns(self) -> int:
        """Of an *edge*: shared memory through which a result leaves, or an extra arrives."""
        return self.tiling.depth if self.across else self.tiling.columns

    @property
    def kinds(self) -> list[Any]:
        """Of weights' tiles. Terms take turns, so those of one kind share their scratch, and the others' overlap."""
        return list(dict.fromkeys(self.tiling.weights))

    def scratch(self) -> list[Any]:
        chip, tiling, swizzle_columns = self.chip, self.tiling, for_wgmma(self.chip, self.tiling.swizzle_columns)
        row_tiles = smem_tile(self.warpgroups, tiling.stages, self.rows, tiling.depth, swizzle_columns=swizzle_columns)
        stage_tiles = [[row_tiles, *kind.scratch(tiling.stages, swizzle_columns)] for kind in self.kinds]
        edge = smem_tile(self.rows, self.edge_columns, dtype=self.outs[0].dtype)
        return [
            plgpu.RefUnion(*stage_tiles, [edge] * max(len(self.extras), len(self.outs))),
            [barriers(chip, kind.loads_per_step + (not self.gathers), tiling.stages) for kind in self.kinds],
            barriers(chip, max(len(self.extras), 1)),
            Team.scratch(self.warpgroups, tiling.stages),
        ]


class _Tile(NamedTuple):
    item: jax.Array
    block: jax.Array
    column: jax.Array


class _ThreadBlock:
    """One's share of a `_Job`, inside the kernel."""

    def __init__(self, job: _Job, share: Share, slots: Ref, operands: Any, *rest: Ref) -> None:
        self.job, self.tiling, self.share, self.slots = job, job.tiling, share, slots
        self.terms, self.extras = operands
        self.source, self.origins = share.in_place or (slots, share.work.slots)
        *self.outs, (*self.stage_tiles, self.edges), self.stage_barriers, self.extras_barrier, self.team = rest
        self.warpgroup, self.turns = own_warpgroup(self.team), job.pieces // job.warpgroups
        self.first_item, items = listed_items(share.work.size)
        self.all_turns = items * self.turns

    def run(self) -> None:
        job, own, among = self.job, self.share.own, self.share.among
        count = div(self.all_turns * job.column_tiles + among - 1 - own, among)
        if job.across:
            pl.loop(0, count)(partial(self._run_across, self._start(0, count * job.steps, self._loads_across)))
        else:
            pl.loop(0, count)(self._run_alone)

    def _run_alone(self, number: jax.Array) -> None:
        job, tile = self.job, self._locate(number)

        def sum_terms(add: Add, total: Any) -> Any:
            for term in range(len(job.terms)):
                total = self._multiply(add, total, term, tile, self._start(term, job.steps, self._loads(term, tile)), 0)
            return total

        self._send(tile, sum_products(job.chip, job.sums_shape, sum_terms), self.edges)

    def _run_across(self, pipeline: Pipeline, number: jax.Array) -> None:
        job, steps = self.job, self.job.steps
        fold = partial(self._multiply, term=0, tile=self._locate(number), pipeline=pipeline, first_step=number * steps)
        sums, last = sum_products(job.chip, job.sums_shape, fold), (number + 1) * steps - 1
        # To locate it again takes fewer registers than to remember it.
        self._send(self._locate(div(last, steps)), sums, [self._scratch(0)[1].at[rem(last, self.tiling.stages)]])
        pipeline.resume(last)

    def _locate(self, number: Index) -> _Tile:
        """This thread block's tile of that number."""
        tile, column_tiles = self.share.own + number * self.share.among, self.job.column_tiles
        first = div(tile, _PANEL * column_tiles) * _PANEL
        within, items = tile - first * column_tiles, jnp.minimum(self.all_turns - first, _PANEL)
        turn = first + rem(within, items)
        item = self.first_item + div(turn, self.turns)
        listed = item if (blocks := self.share.work.blocks) is None else blocks[item]
        block = listed * self.job.pieces + rem(turn, self.turns) + self.warpgroup
        return _Tile(item, block, div(within, items))

    def _scratch(self, term: int) -> tuple[Any, Ref, Any]:
        """Its kind of weights' tile, and the stages of its rows and of those."""
        row_tiles, *weight_tiles = self.stage_tiles[self.job.kinds.index(kind := self.tiling.weights[term])]
        return kind, row_tiles.at[self.warpgroup], weight_tiles

    def _matrices(self, term: int, slots: Ref, tile: _Tile) -> Any:
        weights, matrices = self.job.weights, self.job.terms[term].matrices
        slot = slots[tile.item if slots.shape[0] > 1 else 0]
        return slot if isinstance(weights, Coded) else [slot * weights.shape[1] + matrix for matrix in matrices]

    def _place(self, tile: _Tile, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Of a step's weights, in tiles of their matrix."""
        job = self.job
        step = step + rem(tile.block, job.parts) * job.steps if job.parts > 1 else step
        return (tile.column, step) if self.tiling.turned else (step, tile.column)

    def _loads(self, term: int, tile: _Tile) -> _Loads:
        (rows, picks), real = self.terms[term], self.job.block_rows
        kind, row_tiles, weight_tiles = self._scratch(term)
        if self.job.gathers:
            picks = load_row_numbers(picks.at[tile.block], row_tiles.at[0, :real])
        else:
            rows = rows.at[tile.block]
        matrices = self._matrices(term, self.origins, tile)
        return lambda step, stage: [
            Load(rows.at[:, span(step, self.tiling.depth)], row_tiles.at[stage, :real], picks),
            *kind.loads(self.source, matrices, self._place(tile, step), weight_tiles, stage),
        ]

    def _loads_across(self, step: jax.Array, stage: jax.Array) -> list[Load]:
        steps = self.job.steps
        return self._loads(0, self._locate(div(step, steps)))(rem(step, steps), stage)

    def _start(self, term: int, length: Index, loads: _Loads) -> Pipeline:
        job = self.job
        # Pallas keeps TMA from host memory.
        landed = None if self.share.in_place else self.stage_barriers[job.kinds.index(self.tiling.weights[term])]
        pipeline = Pipeline(length, self.tiling.stages, landed, loads, job.gathers, True, self.team, lends=job.across)
        pipeline.start()
        return pipeline

    def _multiply(self, add: Add, total: Any, term: int, tile: _Tile, pipeline: Pipeline, first_step: Index) -> Any:
        (kind, row_tiles, weight_tiles), chip, in_place = self._scratch(term), self.job.chip, self.share.in_place

        def compute(step: jax.Array, stage: jax.Array, total: Any) -> Any:
            if in_place:
                plgpu.commit_smem()  # For TMA and `wgmma` to see what `cp.async` brought.
                home = self._matrices(term, self.share.work.slots, tile)
                kind.keep(self.slots, home, self._place(tile, step), weight_tiles, stage)
            matrix = kind.read(chip, weight_tiles, stage, self._place(tile, step))
            total = add(total, row_tiles.at[stage], matrix.transpose((1, 0)) if self.tiling.turned else matrix)
            if in_place and chip.hopper:  # A pipeline with no barriers has no lag.
                plgpu.wgmma_wait(0)
            return total

        kind.begin(self.source, self._matrices(term, self.origins, tile), tile.column, weight_tiles)
        return pipeline.fold(compute, total, first_step, self.job.steps)

    def _send(self, tile: _Tile, sums: jax.Array, edges: Sequence[Ref]) -> None:
        job, columns = self.job, self.tiling.columns
        for part in range(passes := columns // job.edge_columns):
            own = span(tile.column * passes + part, job.edge_columns)
            if self.extras:
                pairs = zip(self.extras, edges, strict=False)
                loads = [Load(x.at[tile.block, :, own], edge.at[: job.block_rows]) for x, edge in pairs]
                load_tiles(loads, self.extras_barrier)
            starts = range(part * job.edge_columns, sums.shape[1], columns)
            _finish_in(edges, sums, starts, len(self.extras), job.finish)
            send_tiles(job.chip, edges[: len(self.outs)], [out.at[tile.block, :, own] for out in self.outs])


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
