"""GPU kernels in which each thread works on scalars of its own, for index arithmetic and other small jobs.

Pallas treats 128 threads as one, and has no sort, gather or scatter. But it lowers scalar code to the same instructions
for each thread, so a scalar that starts from the thread's number is that thread's own.

A kernel is a series of *phases*, with a barrier after each. No item of a phase may touch what another item writes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from . import scalars
from .common import Index, Ref, div, rem

LANES, WARPGROUP = 32, 128
RUN = 8  # The bfloat16 values in the widest load.

_MOST_UNROLLED = 16


def fold[Carry](count: int, step: Callable[[jax.Array, Carry], Carry], start: Carry) -> Carry:
    """A loop of one thread. It is unrolled, so that several loads are in flight."""
    unroll = max(turns for turns in range(1, _MOST_UNROLLED + 1) if count % turns == 0)
    return lax.fori_loop(0, count, step, start, unroll=unroll)


def count_if(count: int, holds: Callable[[jax.Array], jax.Array]) -> jax.Array:
    return fold(count, lambda index, found: found + holds(index).astype(jnp.int32), jnp.int32(0))


def rank(index: jax.Array, count: int, key: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The place of item `index` in a stable sort by `key`."""
    own = key(index)
    return count_if(count, lambda other: ((its := key(other)) < own) | ((its == own) & (other < index)))


def across_warpgroup(count: jax.Array, visit: Callable[[jax.Array], None]) -> None:
    """Shares items among the threads of an ordinary kernel. No barrier follows."""
    pl.loop(scalars.thread_number(), count, step=WARPGROUP)(visit)


@dataclasses.dataclass(frozen=True)
class Block:
    """The threads of one block of the grid. All must reach each phase, so a condition around one must be shared."""

    index: jax.Array
    threads: int

    def each(self, count: int, visit: Callable[[jax.Array], None]) -> None:
        """A phase of `visit(i)` for each i below `count`."""
        _in_turns(scalars.thread_number(), self.threads, count, visit)
        scalars.meet_all()

    def each_pair(self, rows: int, columns: int, visit: Callable[[jax.Array, jax.Array], None]) -> None:
        self.each(rows * columns, lambda item: visit(div(item, columns), rem(item, columns)))

    def each_sum(self, rows: int, length: int, term: Callable[..., Any], finish: Callable[..., None]) -> None:
        """A phase of `finish(row, the sum of term(row, i) for i below length)`. A term may be a tuple of numbers."""
        thread = scalars.thread_number()

        def sum_row(row: jax.Array) -> None:
            total = _warp_sum(length, lambda index: term(row, index))
            pl.when(rem(thread, LANES) == 0)(lambda: finish(row, total))

        _in_turns(div(thread, LANES), self.threads // LANES, rows, sum_row)
        scalars.meet_all()

    def total(self, length: int, term: Callable[[jax.Array], Any]) -> Any:
        """A phase that gives every thread the sum of `term(i)` for i below `length`."""
        total = _warp_sum(length, term)
        scalars.meet_all()
        return total

    def read_run(self, row: Ref, run: Index) -> list[jax.Array]:
        """As float32, the `run`th `RUN` values of a row of bfloat16."""
        return scalars.load_wide(row, jnp.int32(run * RUN))


def _in_turns(own: jax.Array, workers: int, count: int, visit: Callable[[jax.Array], None]) -> None:
    def take_turn(turn: jax.Array) -> None:
        item = turn * workers + own
        pl.when(item < count)(lambda: visit(item)) if count % workers else visit(item)

    turns = -(-count // workers)
    pl.loop(0, turns, unroll=2 - turns % 2)(take_turn)


def _warp_sum(length: int, term: Callable[[jax.Array], Any]) -> Any:
    """Neighbouring lanes take neighbouring terms. All end with the same bits."""
    lane, turns = rem(scalars.thread_number(), LANES), -(-length // LANES)

    def take(turn: Index) -> Any:
        index = turn * LANES + lane
        if length % LANES == 0:
            return term(index)
        return jax.tree.map(lambda x: jnp.where(index < length, x, 0), term(jnp.minimum(index, length - 1)))

    total = take(0)
    if turns > 1:
        total = fold(turns - 1, lambda turn, total: jax.tree.map(jnp.add, total, take(turn + 1)), total)
    return sum_lanes(total, LANES)


def sum_lanes(total: Any, lanes: int) -> Any:
    """Over each run of so many `lanes`, a power of two. All end with the same bits. A whole warp must ask at once."""
    for distance in (lanes >> shift for shift in range(1, lanes.bit_length())):
        total = jax.tree.map(lambda x, distance=distance: x + scalars.from_other_lane(x, distance), total)
    return total


def run(
    body: Callable[..., None],
    name: str,
    inputs: Any,
    *,
    updated: Any = (),
    outputs: Any = (),
    shared: Any = (),
    blocks: int = 1,
    threads: int = 4 * WARPGROUP,
) -> tuple[Any, Any]:
    """The `updated` arrays and the `outputs`, after `body(block, inputs, updated, outputs, shared)` on references.

    The last two are trees of shapes, and `shared` is in each block's shared memory. A scalar comes as a vector of one.
    """
    shapes, results = jax.tree.flatten(outputs)

    def on_block(inputs: Any, updated: Any, *rest: Any) -> None:
        body(Block(lax.axis_index("block"), threads), inputs, updated, results.unflatten(rest[:-1]), rest[-1])

    kernel = plgpu.kernel(
        on_block,
        out_type=shapes,
        scratch_types=[jax.tree.map(lambda x: plgpu.SMEM(x.shape, x.dtype), shared)],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=threads // WARPGROUP,
        thread_name="warpgroup",
        kernel_name=f"pagedmoe_{name}",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )
    refs = jax.tree.map(jax.new_ref, updated)
    made = kernel(jax.tree.map(jnp.atleast_1d, inputs), refs)
    return jax.tree.map(jax.freeze, refs), results.unflatten(made or ())


def integers(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
