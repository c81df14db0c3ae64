"""The GPU's two kernels that select: one scores a query's groups, and the other lists the rows of the best.

A score is never negative, so scores are in the order of their bits as integers. The lowest of the best is found a few
bits at a time, by counting, and nothing is sorted.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ..chips import Chip
from ..gpu import scalars, threads
from ..gpu.common import Index, Ref, div, rem, round_up
from ..gpu.floats import load_e4m3
from ..gpu.threads import LANES, WARPGROUP, Block, floats, integers
from .rows import Queries, Rows, Sizes

_SHARE = 16  # The values of a key that one lane takes: whole loads, of an fp8 key too.
INDEX_SIZES = tuple(_SHARE << shift for shift in range(LANES.bit_length()))
MOST_INDEX_HEADS = 8  # A lane keeps its share of each in registers.

_AT_ONCE = 4  # The keys that a lane loads before it uses one.
_RUN = 4  # The scores in the widest load.
_BITS = 3  # That one count settles.
_LISTERS = 2 * WARPGROUP


def _turn(sizes: Sizes) -> int:
    """The groups that a block of threads scores together."""
    return WARPGROUP * _SHARE // sizes.index_size * _AT_ONCE


def most_groups(rows: Rows, sizes: Sizes) -> int:
    """The scores that a query has room for."""
    return round_up(rows.pages.shape[1] * rows.page_tokens // sizes.group + 1, _turn(sizes))


def _row_of(rows: Rows, owner: jax.Array, position: jax.Array) -> jax.Array:
    return rows.pages[owner, div(position, rows.page_tokens)] + rem(position, rows.page_tokens)


def _score_groups(queries: Queries, rows: Rows, sizes: Sizes, chip: Chip) -> jax.Array:
    """[T, groups], with -1 for the rest of a last turn. A query that reads all of its groups gets none."""
    tokens, groups = len(queries.index_heads), most_groups(rows, sizes)
    sharers, turn = sizes.index_size // _SHARE, _turn(sizes)
    splits = min(pl.cdiv(4 * chip.cores, tokens), groups // turn)

    def body(block: Block, given: Any, _: Any, scores: Ref, __: Any) -> None:
        (queries, rows), token, thread = given, div(block.index, splits), scalars.thread_number()
        lane, owner = rem(thread, sharers), queries.owners[token]
        whole = div(queries.positions[token] + 1, sizes.group)

        def read_share(row: Ref, first: int) -> list[jax.Array]:
            load, step = load_e4m3 if row.dtype.itemsize == 1 else scalars.load_wide, 16 // row.dtype.itemsize
            return [x for at in range(first, first + _SHARE, step) for x in load(row, lane * _SHARE + at)]

        def read_key(group: jax.Array) -> list[jax.Array]:
            last = jnp.minimum(group + 1, whole) * sizes.group - 1
            return read_share(rows.values.at[_row_of(rows, owner, last)], sizes.of_index.start)

        def take_turn(heads: list[list[jax.Array]], first: jax.Array) -> None:
            own = [first + div(thread, sharers) * _AT_ONCE + number for number in range(_AT_ONCE)]
            for group, key in zip(own, list(map(read_key, own)), strict=True):
                products = threads.sum_lanes([_product(head, key) for head in heads], sharers)
                score = sum(jnp.where(x > 0, x, 0) for x in products)  # A NaN counts for nothing.
                store = functools.partial(scores.__setitem__, (token, group), jnp.where(group < whole, score, -1))
                pl.when(lane == 0)(store)

        @pl.when(whole > sizes.budget)
        def _() -> None:
            heads = [read_share(queries.index_heads.at[token, head], 0) for head in range(sizes.index_heads)]
            pl.loop(rem(block.index, splits) * turn, whole, step=splits * turn)(functools.partial(take_turn, heads))

    given, out = (queries._replace(heads=None), rows), floats(tokens, groups)
    return threads.run(body, "index_scores", given, outputs=out, blocks=tokens * splits, threads=WARPGROUP)[1]


def _product(a: list[jax.Array], b: list[jax.Array]) -> jax.Array:
    total = a[0] * b[0]
    for pair in zip(a[1:], b[1:], strict=True):
        total = scalars.multiply_add(*pair, total)
    return total


def count_keys(position: jax.Array, sizes: Sizes) -> jax.Array:
    """That a query reads."""
    return jnp.minimum(position + 1, sizes.budget * sizes.group + rem(position + 1, sizes.group))


def list_rows(queries: Queries, rows: Rows, sizes: Sizes, length: int, chip: Chip) -> jax.Array:
    """[T, length] the rows that each query reads, in order. Its own fills the list after `count_keys`."""

    def body(block: Block, given: Any, _: Any, listed: Ref, shared: Any) -> None:
        (scores, owners, positions, rows), (best, counts), token = given, shared, block.index
        whole = div(positions[token] + 1, sizes.group)

        def write(place: jax.Array) -> None:
            rank = div(place, sizes.group)
            is_chosen = (whole > sizes.budget) & (rank < sizes.budget)
            skipped = jnp.maximum(whole - sizes.budget, 0)
            group = lax.cond(is_chosen, lambda: best[rank], lambda: rank + skipped)
            position = jnp.minimum(group * sizes.group + rem(place, sizes.group), positions[token])
            listed[token, place] = _row_of(rows, owners[token], position)

        pl.when(whole > sizes.budget)(_Contest(block, scores.at[token], whole, counts, best).run)
        block.each(length, write)

    given = _score_groups(queries, rows, sizes, chip), queries.owners, queries.positions, rows
    shared, tokens = (integers(sizes.budget), integers(2**_BITS - 1, _LISTERS)), len(queries.index_heads)
    out = integers(tokens, length)
    return threads.run(body, "index_rows", given, outputs=out, shared=shared, blocks=tokens, threads=_LISTERS)[1]


class _Contest:
    """Fills `best` with the groups of the highest `scores`, ascending. Of equal scores, the first groups win."""

    def __init__(self, block: Block, scores: Ref, groups: jax.Array, counts: Ref, best: Ref) -> None:
        self._block, self._scores, self._counts, self._best = block, scores, counts, best
        self._runs, self._budget, self._thread = div(groups + _RUN - 1, _RUN), best.shape[0], scalars.thread_number()

    def run(self) -> None:
        digits = pl.cdiv(31, _BITS)
        least = lax.fori_loop(0, digits, lambda turn, x: self._next_digit(x, (digits - 1 - turn) * _BITS), jnp.int32(0))
        # Each thread now takes neighbouring groups, so that those before its own are those of the threads before it.
        share = div(self._runs + _LISTERS - 1, _LISTERS)
        own = self._thread * share, jnp.minimum((self._thread + 1) * share, self._runs), 1
        for row, count in enumerate(self._count(own, lambda bits: [bits > least, bits == least], 2)):
            self._counts[row, self._thread] = count
        spare = self._budget - self._total(lambda thread: self._counts[0, thread], _LISTERS)

        def add_earlier(thread: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            return [x + jnp.where(thread < self._thread, self._counts[row, thread], 0) for row, x in enumerate(sums)]

        def place(group: jax.Array, bits: jax.Array, before: list[jax.Array]) -> list[jax.Array]:
            (higher, equal), wins = before, (bits > least) | ((bits == least) & (before[1] < spare))
            pl.when(wins)(lambda: self._best.__setitem__(higher + jnp.minimum(equal, spare), group))
            return [higher + jnp.int32(bits > least), equal + jnp.int32(bits == least)]

        self._fold(own, place, threads.fold(_LISTERS, add_earlier, [jnp.int32(0)] * 2))
        scalars.meet_all()

    def _next_digit(self, least: jax.Array, shift: jax.Array) -> jax.Array:
        """`least` has the higher bits of the lowest score that wins."""
        digits, warp = range(1, 2**_BITS), div(self._thread, LANES)

        def reached(bits: jax.Array) -> list[jax.Array]:
            return [(bits - least) >> shift >= digit for digit in digits]

        counts = threads.sum_lanes(self._count((self._thread, self._runs, _LISTERS), reached, len(digits)), LANES)

        @pl.when(rem(self._thread, LANES) == 0)
        def _() -> None:
            for row, count in enumerate(counts):
                self._counts[row, warp] = count

        totals = self._total(lambda warp: [self._counts[row, warp] for row in range(len(digits))], _LISTERS // LANES)
        return least + (sum(jnp.int32(total >= self._budget) for total in totals) << shift)

    def _total(self, term: Callable[[jax.Array], Any], length: int) -> Any:
        """Of what the threads have just written."""
        scalars.meet_all()
        return self._block.total(length, term)

    def _count(self, runs: tuple[Index, Index, int], tests: Callable[[jax.Array], list[jax.Array]], count: int) -> Any:
        def add(_: jax.Array, bits: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            return [x + jnp.int32(holds) for x, holds in zip(sums, tests(bits), strict=True)]

        return self._fold(runs, add, [jnp.int32(0)] * count)

    def _fold(self, runs: tuple[Index, Index, int], take: Callable[..., Any], start: Any) -> Any:
        """Of `take(group, its score's bits, carry)` over a range of runs. Past the last group, the bits are -1."""
        first, end, step = runs

        def take_run(turn: jax.Array, carry: Any) -> Any:
            group = (first + turn * step) * _RUN
            for at, score in enumerate(scalars.load_wide(self._scores, group)):
                carry = take(group + at, jnp.maximum(scalars.bits_as(score, jnp.int32), -1), carry)
            return carry

        return lax.fori_loop(0, div(jnp.maximum(end - first, 0) + step - 1, step), take_run, start)
