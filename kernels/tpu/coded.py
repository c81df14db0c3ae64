"""The TPU kernel under every product with coded matrices: a `BlockMatmul` for them alone.

A *step* takes a *strip* of a block's rows and a *group* of neighbouring panels, each with all its inputs. It decodes
the group into VMEM unless the last step had the same. A product that sums over the inputs gives a group's columns in
each step, and takes all strips before the next group. One that sums over the outputs takes a strip through all groups.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ..formats import Weights
from ..formats.coded import DTYPE, Coded, CodedMatrix
from ..formats.coded.tiles import Arithmetic, decode_run, unsupported_spans, windows
from ..products import Term, sums_inputs
from ..work import Work
from .common import (
    CORES,
    IN_HBM,
    LANES,
    SUBLANES,
    VMEM_BUDGET,
    Ref,
    compiler_params,
    matmul,
    round_up,
    unsupported_dtype,
)
from .stream import Stream, divisors

MOST_PANELS = 8  # In a group.

_RUN = 256  # The most inputs that one turn of the decoder's loop takes.
_MOST_ARRAYS = 7  # That any op streams: its terms, extras and results.


class _Tile(NamedTuple):
    rows: int
    outputs: int

    @property
    def panels(self) -> int:
        return pl.cdiv(self.outputs, LANES)


def unsupported_coded(matrices: Sequence[CodedMatrix], outputs: int, dtype: DTypeLike) -> str | None:
    """For products with all these matrices at once, which give or sum over so many `outputs`."""
    if _choose_tile(matrices, SUBLANES, _padded(outputs), dtype, _MOST_ARRAYS, _MOST_ARRAYS) is None:
        return f"a quantised matrix of {outputs} x {matrices[0].inputs} has no tile that divides it and fits in VMEM"
    return next(filter(None, map(unsupported_spans, matrices)), None) or unsupported_dtype(dtype)


def _padded(outputs: int) -> int:
    """A copy cannot start inside a register, so outputs that are no whole panels must be one tile, or grow."""
    if outputs % LANES == 0 or outputs <= MOST_PANELS * LANES:
        return outputs
    return round_up(outputs, pl.cdiv(MOST_PANELS, 2) * LANES)


def _widened(blocks: Any, columns: int) -> Any:
    if isinstance(blocks, jax.ShapeDtypeStruct):
        return blocks.update(shape=(*blocks.shape[:2], columns))
    return jnp.pad(blocks, ((0, 0), (0, 0), (0, columns - blocks.shape[2])))


def _choose_tile(
    matrices: Sequence[CodedMatrix], block: int, outputs: int, dtype: DTypeLike, by_input: int, by_output: int
) -> _Tile | None:
    """The most rows, and then the most panels, that fit beside so many arrays along each axis."""
    size, inputs = jnp.dtype(dtype).itemsize, round_up(matrices[0].inputs, LANES)
    # Two buffers of words, the decoded panel, and the copy of it that the compiler may keep.
    panel_bytes = sum(2 * LANES * (DTYPE.itemsize * matrix.panel_rows + size * inputs) for matrix in matrices)
    parts = [part for part in divisors(outputs, LANES) if part <= MOST_PANELS * LANES or outputs % LANES]
    for tile in (_Tile(rows, part) for rows in divisors(block, SUBLANES) for part in parts):
        row_values = by_input * inputs + by_output * tile.panels * LANES
        if tile.panels * panel_bytes + tile.rows * row_values * (2 * size + 4) <= VMEM_BUDGET:
            return tile
    return None


def block_matmul(
    name: str,
    terms: Sequence[Term],
    weights: Weights,
    work: Work,
    outs: Sequence[jax.Array] | Sequence[jax.ShapeDtypeStruct],
    *,
    transposed: bool,
    extras: Sequence[jax.Array] = (),
    finish: Callable[..., Sequence[jax.Array]] = lambda *products: products,
) -> list[jax.Array]:
    """It gathers no rows. The axis of the outputs may be padded past the last panel, with zeros in a term."""
    assert isinstance(weights, Coded) and all(term.picks is None for term in terms)
    rows, forward = [term.rows for term in terms], sums_inputs(weights, terms[0], transposed)
    matrices = [[weights.matrices[index] for index in term.matrices] for term in terms]
    (_, block, depth), columns, dtype = rows[0].shape, outs[0].shape[2], rows[0].dtype
    counts = len(terms), len(extras) + len(outs)
    # Where steps are summed, one's product is held beside the totals.
    outputs, counts = (_padded(columns), counts) if forward else (_padded(depth), (counts[1] + 1, counts[0]))
    if forward:
        outs, extras = ([_widened(each, outputs) for each in arrays] for arrays in (outs, extras))
    else:
        rows = [_widened(each, outputs) for each in rows]
    tile = _choose_tile([matrix for each in matrices for matrix in each], block, outputs, dtype, *counts)
    if tile is None:
        raise ValueError(f"no tile of {block} rows and weights {weights.shape} fits in VMEM")
    wanted, (depth, columns) = columns, (depth, tile.outputs) if forward else (tile.outputs, columns)

    def buffers(arrays: Sequence[Any], width: int) -> list[Any]:
        return [pltpu.VMEM((2, tile.rows, width), array.dtype) for array in arrays]

    kept = [] if isinstance(outs[0], jax.ShapeDtypeStruct) else list(outs)
    operands = rows, list(extras), weights.array, kept
    first_result = len(jax.tree.leaves((work, operands[:-1])))
    (results,) = pl.pallas_call(
        functools.partial(_kernel, matrices=matrices, tile=tile, forward=forward, finish=finish),
        out_shape=[[jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outs]],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(CORES,),
            in_specs=jax.tree.map(lambda _: IN_HBM, list(operands)),
            out_specs=[[IN_HBM] * len(outs)],
            scratch_shapes=[
                [buffers(rows, depth), buffers(extras, columns), buffers(outs, columns)],
                [[_Group.scratch(matrix, tile.panels, dtype) for matrix in each] for each in matrices],
                [] if forward else [pltpu.VMEM((tile.rows, columns), jnp.float32) for _ in matrices[0]],
                [pltpu.SemaphoreType.DMA((2,))] * 4,
            ],
        ),
        input_output_aliases={first_result + index: index for index in range(len(kept))},
        compiler_params=compiler_params("parallel"),
        name=f"pagedmoe_{name}",
    )(work._replace(size=jnp.reshape(work.size, 1)), *operands)
    return [result[..., :wanted] for result in results]


class _Group(NamedTuple):
    """Some panels of one matrix in VMEM."""

    words: Ref  # [2, panels, panel_rows, LANES]
    decoded: Ref  # [panels, inputs, LANES]

    @staticmethod
    def scratch(matrix: CodedMatrix, panels: int, dtype: DTypeLike) -> "_Group":
        words = pltpu.VMEM((2, panels, matrix.panel_rows, LANES), DTYPE)
        return _Group(words, pltpu.VMEM((panels, matrix.inputs, LANES), dtype))

    def decode(self, matrix: CodedMatrix, buffer: jax.Array) -> None:
        inputs = math.gcd(matrix.inputs, _RUN)
        runs, all_windows = matrix.inputs // inputs, windows(matrix, inputs)

        @pl.loop(0, self.decoded.shape[0] * runs)
        def _run(index: Any) -> None:
            panel, run = lax.div(index, runs), lax.rem(index, runs)

            def read(window: int, block: int) -> jax.Array:
                block, stride = all_windows[window].first_block(run) + block, all_windows[window].plane.stride
                return self.words[buffer, panel, _piece(block, stride)]

            weights = decode_run(matrix, inputs, run, read, _spread, self.decoded.dtype, Arithmetic())
            self.decoded[panel, _piece(run, inputs)] = weights

    def matrix(self, outputs: int) -> jax.Array:
        """[inputs, outputs]"""
        return jnp.concatenate([self.decoded[panel] for panel in range(self.decoded.shape[0])], 1)[:, :outputs]


def _piece(index: Any, size: int) -> Any:
    return pl.ds(index * size if isinstance(index, int) else pl.multiple_of(index * size, size), size)


def _spread(row: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(row, like.shape, (0, 1))


def _kernel(
    work: Work,
    rows: Sequence[Ref],
    extras: Sequence[Ref],
    weights: Ref,
    _: Sequence[Ref],
    outs: Sequence[Ref],
    buffers: Sequence[Sequence[Ref]],
    groups: Sequence[Sequence[_Group]],
    totals: Sequence[Ref],
    semaphores: Sequence[Ref],
    *,
    matrices: Sequence[Sequence[CodedMatrix]],
    tile: _Tile,
    forward: bool,
    finish: Callable[..., Sequence[jax.Array]],
) -> None:
    """A *result* is a tile of the `outs`, which `sums` steps in a row add up."""
    group_count, block_strips = (outs if forward else rows)[0].shape[2] // tile.outputs, rows[0].shape[1] // tile.rows
    strips, sums = work.size[0] * block_strips, 1 if forward else group_count
    first, end = (lax.div(strips * (group_count // sums) * (pl.program_id(0) + i), CORES) for i in range(2))
    pairs = [pair for each in zip(matrices, groups, strict=True) for pair in zip(*each, strict=True)]

    def locate(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its strip and its group."""
        if forward:
            return lax.rem(step, jnp.maximum(strips, 1)), lax.div(step, jnp.maximum(strips, 1))
        return lax.div(step, group_count), lax.rem(step, group_count)

    def view(array: Ref, step: jax.Array, by_output: bool) -> Ref:
        strip, group = locate(step)
        down = _piece(lax.rem(strip, block_strips), tile.rows) if block_strips > 1 else slice(None)
        across = _piece(group, tile.outputs) if by_output and group_count > 1 else slice(None)
        return array.at[work.blocks[lax.div(strip, block_strips)], down, across]

    def result_view(array: Ref, result: jax.Array) -> Ref:
        return view(array, result * sums, forward)

    def weights_of(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        strip, group = locate(jnp.clip(step, 0, jnp.maximum(end * sums - 1, 0)))
        return work.slots[lax.div(strip, block_strips)], group

    def with_new_weights(step: jax.Array, action: Callable[[], None]) -> None:
        (slot, group), (last_slot, last_group) = weights_of(step), weights_of(step - 1)
        pl.when((step < end * sums) & ((step == first * sums) | (slot != last_slot) | (group != last_group)))(action)

    def for_each_copy(step: jax.Array, act: Callable[[Any], None]) -> None:
        slot, group = weights_of(step)

        @pl.loop(0, tile.panels)
        def _panel(index: Any) -> None:
            for matrix, held in pairs:
                panel = jnp.minimum(group * tile.panels + index, matrix.panel_count - 1)  # Padding repeats the last.
                top = pl.multiple_of(matrix.first_row + panel * matrix.panel_rows, matrix.panels.stride)
                source = weights.at[slot, 0, pl.ds(top, matrix.panel_rows)]
                act(pltpu.make_async_copy(source, held.words.at[step & 1, index], semaphores[3].at[step & 1]))

    def prefetch(step: jax.Array) -> None:
        with_new_weights(step, lambda: for_each_copy(step, lambda copy: copy.start()))
        rows_in.prefetch(step, step & 1)

    rows_view = functools.partial(view, by_output=not forward)
    rows_in = Stream(rows, buffers[0], semaphores[0], rows_view, first * sums, end * sums)
    extras_in = Stream(extras, buffers[1], semaphores[1], result_view, first, end)
    results = Stream(outs, buffers[2], semaphores[2], result_view, first, end)

    def multiply(step: jax.Array) -> list[jax.Array]:
        def decode() -> None:
            for_each_copy(step, lambda copy: copy.wait())
            for matrix, held in pairs:
                held.decode(matrix, step & 1)

        prefetch(step + 1)
        with_new_weights(step, decode)
        rows_in.await_read(step, step & 1)
        products = [
            [matmul(x[step & 1], held.matrix(tile.outputs), "nn" if forward else "nt") for held in each]
            for x, each in zip(buffers[0], groups, strict=True)
        ]
        return [functools.reduce(jnp.add, each) for each in zip(*products, strict=True)]

    def summed(result: jax.Array) -> list[jax.Array]:
        for total in totals:
            total[...] = jnp.zeros(total.shape, total.dtype)

        @pl.loop(result * sums, (result + 1) * sums)
        def _step(step: Any) -> None:
            for total, product in zip(totals, multiply(step), strict=True):
                total[...] += product

        return [total[...] for total in totals]

    prefetch(first * sums)
    extras_in.prefetch(first, first & 1)

    @pl.loop(first, end)
    def _result(result: Any) -> None:
        extras_in.prefetch(result + 1, (result + 1) & 1)
        results.await_write(result - 2)
        extras_in.await_read(result, result & 1)
        products = multiply(result) if sums == 1 else summed(result)
        results.store(result, finish(*products, *(x[result & 1].astype(jnp.float32) for x in buffers[1])))
        results.write(result)

    pl.loop(-2, 0)(lambda back: results.await_write(end + back))
