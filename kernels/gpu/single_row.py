"""The product of one token with coded matrices, without the matrix instructions.

Those would pad the row to 16 or 64, and every weight would go through shared memory, at a barrier for each step. Here
a thread loads words straight into its registers, and sums codes times inputs. Only a group's sum is scaled. A thread
block has a *strip* of the outputs, and its warpgroups share the inputs, so that an SM has many loads in flight.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..chips import Chip
from ..formats.coded import Coded, CodedMatrix
from ..formats.coded.tiles import run_groups, windows
from ..products import BlockMatmul, Term
from ..work import Work
from . import scalars
from .common import TILE_ROWS, Index, Ref, div, listed_items, rem, span
from .compat import store
from .copying import Share, launch_on_slots
from .decoding import GpuArithmetic
from .inline import copy_layout, meet, multiply_add
from .matmul import block_matmul
from .pipeline import barriers
from .weights import on_every_row

_SM_WARPGROUPS = 4  # Each thread can then have 128 registers.
_ROW_COST = 16  # Reading the inputs takes as many instructions as so many outputs do.

type _Words = list[list[jax.Array]]  # Of a run of one matrix: the blocks of each of its `windows`.


class Cut(NamedTuple):
    strip: int  # The outputs of a thread block.
    warpgroups: int
    run: int  # The inputs that a warpgroup takes at a time.

    @property
    def layout(self) -> Any:
        """Of [8, strip]. A thread has one input of every 8, for a few neighbouring outputs."""
        return copy_layout(jax.ShapeDtypeStruct((TILE_ROWS, self.strip), jnp.bfloat16))


def matmul_for(single: bool, weights: Any, chip: Chip) -> BlockMatmul:
    """For the experts' forward pass. It is `single` if only the first row of each block counts.

    Over a coherent link, `block_matmul` reads missing experts in place, and resident ones must get the same bits.
    """
    by_rows = single and isinstance(weights, Coded) and not chip.coherent
    return partial(row_matmul if by_rows else block_matmul, chip=chip)


def choose_cut(chip: Chip, blocks: int, outputs: int, inputs: int, matrices: int) -> Cut:
    """The strip that gives the busiest SM the fewest instructions, with warpgroups that all fit the GPU at once."""

    def on_one_sm(strip: int) -> int:
        return -(-blocks * outputs // (strip * chip.cores))

    strips = (strip for strip in (64, 32, 16) if outputs % strip == 0)
    strip, run = min(strips, key=lambda x: on_one_sm(x) * (matrices * x + _ROW_COST)), math.gcd(inputs, 64)
    return Cut(strip, max(min(_SM_WARPGROUPS // on_one_sm(strip), inputs // run), 1), run)


def row_matmul(
    name: str,
    terms: Sequence[Term],
    weights: Any,
    work: Work,
    outs: Sequence[jax.Array] | Sequence[jax.ShapeDtypeStruct],
    *,
    chip: Chip,
    transposed: bool,
    extras: Sequence[jax.Array] = (),
    finish: Callable[..., Sequence[jax.Array]] = lambda *products: products,
) -> list[jax.Array]:
    """A `BlockMatmul` of one term, summed over its matrices' inputs. It sets only the first row of a block."""
    ((rows, numbers, picks),), (blocks, _, outputs) = terms, outs[0].shape
    matrices = [weights.matrices[number] for number in numbers]
    cut = choose_cut(chip, blocks, outputs, rows.shape[-1], len(matrices))
    strips = outputs // cut.strip

    def body(share: Share, slots: Ref, operands: Any, *rest: Any) -> None:
        (rows, picks, extras), (*outs, sums, together), work = operands, rest, share.work
        (first, items), strip = listed_items(work.size), rem(share.own, strips)
        warpgroup = lax.axis_index("warpgroup") if cut.warpgroups > 1 else 0

        @pl.when(share.own < items * strips)
        def _() -> None:
            item = first + div(share.own, strips)
            block = item if work.blocks is None else work.blocks[item]
            row = rows.at[block, 0] if picks is None else rows.at[picks[block, 0]]
            words = slots.at[work.slots[item if work.slots.shape[0] > 1 else 0]]
            for index, total in enumerate(_Strip(matrices, words, strip, row, cut).sums(warpgroup)):
                store(sums.at[index, warpgroup], total)
            _meet_all(together, cut.warpgroups)

            @pl.when(warpgroup == 0)
            def _() -> None:
                place = block, 0, span(strip, cut.strip)
                given = [_load(extra.at[place], cut.layout.reduce(0)).astype(jnp.float32) for extra in extras]
                for out, value in zip(outs, finish(*_add_up(sums, cut.layout), *given), strict=True):
                    store(out.at[place], value.astype(out.dtype))

    sums = plgpu.SMEM((len(matrices), cut.warpgroups, TILE_ROWS, cut.strip), jnp.float32)
    operands, scratch = (rows, picks, list(extras)), (sums, barriers(chip, cut.warpgroups))
    return launch_on_slots(body, f"{name}_row", blocks * strips, weights, work, operands, outs, scratch, cut.warpgroups)


class _Strip(NamedTuple):
    """Strip `number` of each of the `matrices` in a slot's `words`, and the `row` that meets them."""

    matrices: Sequence[CodedMatrix]
    words: Ref
    number: jax.Array
    row: Ref
    cut: Cut

    def sums(self, warpgroup: Index) -> list[jax.Array]:
        """For each matrix [8, strip], over this warpgroup's runs."""
        cut = self.cut
        turns = div(self.row.shape[0] // cut.run + cut.warpgroups - 1 - warpgroup, cut.warpgroups)

        def run_at(turn: Index) -> jax.Array:
            return jnp.minimum(turn, turns - 1) * cut.warpgroups + warpgroup

        def read(turn: Index) -> list[_Words]:
            return [self._read(matrix, run_at(turn)) for matrix in self.matrices]

        def take(turn: jax.Array, carry: tuple[list[jax.Array], list[_Words]]) -> Any:
            """The next run's loads are in flight meanwhile."""
            following, add = read(turn + 1), partial(self._add, run_at(turn), self._inputs(run_at(turn)))
            return list(map(add, self.matrices, *carry)), following

        zeros = plgpu.layout_cast(jnp.zeros((TILE_ROWS, cut.strip), jnp.float32), cut.layout)
        return lax.fori_loop(0, turns, take, ([zeros] * len(self.matrices), read(0)))[0]

    def _read(self, matrix: CodedMatrix, run: jax.Array) -> _Words:
        in_panel, layout, found = matrix.panels.columns // self.cut.strip, self.cut.layout, []
        top = matrix.first_row + div(self.number, in_panel) * matrix.panel_rows
        columns = span(rem(self.number, in_panel), self.cut.strip)
        for number, window in enumerate(windows(matrix, self.cut.run)):
            stride = window.plane.stride
            starts = (top + window.first_block(run) * stride + row for row in range(0, window.rows, stride))
            if number < len(matrix.code_planes):
                found.append([_load(self.words.at[pl.ds(start, stride), columns], layout) for start in starts])
            else:
                found.append([_load(self.words.at[start, columns], layout.reduce(0)) for start in starts])
        return found

    def _inputs(self, run: jax.Array) -> list[jax.Array]:
        """Each 8 of them [8, strip]. With a load for each, a third of the instructions would compute addresses."""
        cut = self.cut
        row = _load(self.row.at[span(run, cut.run)], cut.layout.reduce(1)).astype(jnp.float32)
        across = plgpu.layout_cast(lax.broadcast_in_dim(row, (cut.run, cut.strip), (0,)), cut.layout)
        return [across[top : top + TILE_ROWS] for top in range(0, cut.run, TILE_ROWS)]

    def _add(
        self, run: jax.Array, inputs: list[jax.Array], matrix: CodedMatrix, total: jax.Array, words: _Words
    ) -> jax.Array:
        layout = self.cut.layout
        arithmetic, add = GpuArithmetic(layout), partial(multiply_add, layout=layout)

        def spread(*factors: Any) -> Any:
            product = functools.reduce(operator.mul, factors)
            return on_every_row(product, inputs[0], layout) if isinstance(product, jax.Array) else product

        groups = run_groups(matrix, self.cut.run, run, lambda window, block: words[window][block], arithmetic)
        for number, (codes, factors) in enumerate(groups):
            zero, scales, offsets = arithmetic.line(matrix.encoding, factors)
            own = inputs[number * len(codes) :][: len(codes)]
            together, terms = functools.reduce(operator.add, own), list(zip(codes, own, strict=True))
            part = jnp.multiply(*terms.pop()) if zero is None else together * spread(-zero)
            for code, x in terms:
                part = add(code, x, part)
            total = add(part, spread(*scales), total) if scales else total + part
            total = add(together, spread(*offsets), total) if offsets else total
        return total


def _load(place: Ref, layout: Any) -> jax.Array:
    return plgpu.load(place, layout=layout, optimized=False)


def _meet_all(together: Ref | None, warpgroups: int) -> None:
    """`together` is from `barriers`."""
    if warpgroups == 1:
        meet()
    elif together is None:
        scalars.meet_all()
    else:
        plgpu.barrier_arrive(together.at[0])
        plgpu.barrier_wait(together.at[0])


def _add_up(sums: Ref, layout: Any) -> list[jax.Array]:
    """Each matrix's row, from `sums` [matrices, warpgroups, 8, strip]."""

    def total(parts: Ref, layout: Any) -> jax.Array:
        return functools.reduce(operator.add, (_load(parts.at[part], layout) for part in range(parts.shape[0])))

    matrices = [sums.at[matrix] for matrix in range(sums.shape[0])]
    for own in matrices:
        store(own.at[0], total(own, layout))
    meet()
    return [total(own.at[0], layout.reduce(0)) for own in matrices]
