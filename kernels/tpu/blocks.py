"""Streams blocks of rows and their experts' weights through a TPU's VMEM, for every kernel that takes a `Work` list.

Pallas's own pipeline does not serve here. It leaves the second core of a v5p idle when the length of the grid is known
only at run time, and it looks one step ahead, so the next expert would start to load only at this one's last block.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ..formats import Weights
from ..formats.packed.layout import Packed
from ..formats.quantised import GROUP, Quantised
from ..work import Work
from .common import CORES, IN_HBM, LANES, SUBLANES, VMEM_BUDGET, Ref, compiler_params, round_up, unsupported_dtype
from .gather import Picks, RowStream, heights, to_words
from .packed import PackedStream, Records
from .quantised import QuantisedStream, Words
from .stream import Stream, divisors


class Blocks(NamedTuple):
    """Arrays of rows, by their last axis."""

    hidden: Sequence[Any] = ()  # Each [B, M, H].
    width: Sequence[Any] = ()  # Each [B, M, F].


class Counts(NamedTuple):
    """How many arrays a kernel streams, inputs and results together."""

    hidden: int
    width: int
    matrices: int  # In an expert.
    quantised: bool = False


class Tile(NamedTuple):
    rows: int
    width: int


# From a tile of each input and of the weights [matrices, width, H], to a tile of each result. Results along the hidden
# axis are summed in float32 over the tiles of the width.
type Compute = Callable[[Blocks, Ref], Blocks]


def unsupported_blocks(counts: Counts, width: int, hidden: int, dtype: DTypeLike) -> str | None:
    if counts.quantised and hidden % LANES:
        return f"quantised experts on a TPU need a hidden size that is a multiple of {LANES}, not {hidden}"
    if choose_tile(counts, SUBLANES, width, hidden, dtype) is None:
        tile = "tile of whole groups" if counts.quantised else "tile"
        return f"matrices of {width} x {hidden} have no {tile} that divides them and fits in VMEM"
    return unsupported_dtype(dtype)


def choose_tile(counts: Counts, block: int, width: int, hidden: int, dtype: DTypeLike) -> Tile | None:
    """The most rows, and then the most width, that fit. Cutting the width off a multiple of 128 is the last resort.

    Quantised weights get the tiles of plain ones, and so the same order of sums, unless that would cut a group. The
    room that they save is for what the compiler keeps of a dequantised tile.
    """
    size, lanes = jnp.dtype(dtype).itemsize, round_up(hidden, LANES)
    for multiple, fewest_rows in ((LANES, min(block, LANES)), (GROUP if counts.quantised else SUBLANES, 1)):
        for rows in (rows for rows in divisors(block, SUBLANES) if rows >= fewest_rows):
            for part in divisors(width, multiple):
                row_values = counts.hidden * lanes + counts.width * round_up(part, LANES)
                buffers = 2 * (rows * row_values + counts.matrices * part * lanes) * size
                in_float32 = rows * (lanes + counts.matrices * part) * 4
                if buffers + in_float32 <= VMEM_BUDGET:
                    return Tile(rows, part)
    return None


def map_blocks(
    compute: Compute,
    inputs: Blocks,
    weights: Weights | Packed,
    work: Work,
    results: Blocks,
    name: str,
    *,
    keep: bool = True,
    row_tokens: jax.Array | None = None,
) -> Blocks:
    """Computes the blocks of `work` with `weights` [S, matrices, F, H].

    With `keep`, `results` are updated in place. Without, they only give shapes, and other blocks are left undefined.
    `Packed` weights come in the same tiles as others, decoded, but typed as uint16. `Quantised` ones come
    dequantised, in the type of the results.

    With `row_tokens` [B, M], the one input is the tokens [T, H] instead, which the kernel gathers. It then computes and
    writes little more than the real rows of each block, which must fit in VMEM whole.
    """
    (stored,), example = jax.tree.leaves(weights), jax.tree.leaves(results)[0]
    (_, matrices, width, hidden), block, dtype = weights.shape, example.shape[1], example.dtype
    bits = weights.bits if isinstance(weights, Quantised) else None
    arrays = len(inputs.hidden) + len(results.hidden), len(inputs.width) + len(results.width)
    tile = choose_tile(Counts(*arrays, matrices, bits is not None), block, width, hidden, dtype)
    if tile is None:
        raise ValueError(f"no tile of {block} rows and weights {weights.shape} fits in VMEM")
    parts = width // tile.width

    if parts > 1 and tile.width % LANES:
        # A copy cannot start in the middle of a register, so each part gets an axis. XLA moves the rows to do that.
        inputs, results = (
            side._replace(width=[x.reshape(-1, block, parts, tile.width).swapaxes(1, 2) for x in side.width])
            for side in (inputs, results)
        )

    def buffers(side: Blocks, *count: int, dtype: DTypeLike = dtype) -> Blocks:
        return Blocks(
            [pltpu.VMEM((*count, tile.rows, hidden), dtype) for _ in side.hidden],
            [pltpu.VMEM((*count, tile.rows, tile.width), dtype) for _ in side.width],
        )

    if isinstance(weights, Quantised):
        weight_buffers = Words.scratch(weights, tile.width)
    else:
        weight_buffers = pltpu.VMEM((2, matrices, tile.width, hidden), stored.dtype)
    picks, input_buffers = None, buffers(inputs, 2)
    if row_tokens is not None:
        (x,) = inputs.hidden
        picks = Picks(row_tokens.reshape(-1), (row_tokens < len(x)).sum(1, dtype=jnp.int32))
        inputs, input_buffers = Blocks([to_words(x)]), Blocks([pltpu.VMEM((2, block, hidden // 2), jnp.uint32)])
    kept = results if keep else Blocks()
    first_result = len(jax.tree.leaves((work, picks, inputs, weights)))
    results = pl.pallas_call(
        functools.partial(_kernel, compute=compute, tile=tile, width=width, bits=bits),
        out_shape=[jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(CORES,),
            in_specs=jax.tree.map(lambda _: IN_HBM, [inputs, stored, kept]),
            out_specs=jax.tree.map(lambda _: IN_HBM, [results]),
            scratch_shapes=[
                input_buffers,
                weight_buffers,
                Records.scratch(tile.width) if isinstance(weights, Packed) else None,
                buffers(results, 2),
                buffers(results, dtype=jnp.float32).hidden if parts > 1 else [],
                [pltpu.SemaphoreType.DMA((2,))] * 5,
            ],
        ),
        input_output_aliases={first_result + index: index for index in range(len(jax.tree.leaves(kept)))},
        compiler_params=compiler_params("parallel"),
        name=name,
    )(work._replace(size=jnp.reshape(work.size, 1)), picks, inputs, stored, kept)[0]
    return results._replace(
        width=[x.swapaxes(1, 2).reshape(-1, block, width) if x.ndim == 4 else x for x in results.width]
    )


class _Places(NamedTuple):
    """A *strip* is a tile of the rows of one item. A *step* computes one strip with one part of the width."""

    work: Work
    tile: Tile
    strips: int  # In a block.
    parts: int

    def hidden(self, array: Ref, strip: jax.Array) -> Ref:
        return array.at[self._rows(strip)]

    def width(self, array: Ref, step: jax.Array) -> Ref:
        rows = self._rows(lax.div(step, self.parts))
        if len(array.shape) == 4:
            return array.at[rows[0], lax.rem(step, self.parts), rows[1]]
        return array.at[*rows, _piece(step, self.parts, self.tile.width)]

    def weights(self, array: Ref, step: jax.Array) -> Ref:
        return array.at[self._slot(step), :, _piece(step, self.parts, self.tile.width)]

    def slot_and_part(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._slot(step), lax.rem(step, self.parts)

    def next_weights(self, step: jax.Array, end: jax.Array) -> jax.Array:
        """The first later step with other weights. An expert that fits in VMEM whole stays for all its blocks."""
        if self.parts > 1:
            return step + 1
        own = self._slot(step)
        return lax.while_loop(lambda i: (i < end) & (self._slot(jnp.minimum(i, end - 1)) == own), lambda i: i + 1, step)

    def _slot(self, step: jax.Array) -> jax.Array:
        return self.work.slots[lax.div(step, self.strips * self.parts)]

    def _rows(self, strip: jax.Array) -> tuple[jax.Array, Any]:
        return self.work.blocks[lax.div(strip, self.strips)], _piece(strip, self.strips, self.tile.rows)


def _piece(index: jax.Array, count: int, size: int) -> Any:
    return slice(None) if count == 1 else pl.ds(pl.multiple_of(lax.rem(index, count) * size, size), size)


def _kernel(
    work: Work,
    picks: Picks | None,
    inputs: Blocks,
    weights: Ref,
    _: Blocks,
    results: Blocks,
    input_buffers: Blocks,
    weight_buffers: Ref,
    records: Records | None,
    result_buffers: Blocks,
    totals: Sequence[Ref],
    semaphores: Sequence[Ref],
    *,
    compute: Compute,
    tile: Tile,
    width: int,
    bits: int | None,
) -> None:
    block = jax.tree.leaves(results)[0].shape[-2]
    at = _Places(work, tile, block // tile.rows, width // tile.width)
    parts = at.parts
    first, end = (lax.div(work.size[0] * at.strips * (pl.program_id(0) + i), CORES) for i in range(2))
    steps = first * parts, end * parts
    hidden_in = Stream(inputs.hidden, input_buffers.hidden, semaphores[0], at.hidden, first, end)
    hidden_out = Stream(results.hidden, result_buffers.hidden, semaphores[1], at.hidden, first, end)
    if picks is not None:
        hidden_in = RowStream(inputs.hidden[0], input_buffers.hidden[0], semaphores[0], picks, work.blocks, end)
        hidden_out = hidden_out._replace(real_rows=hidden_in.real_rows)
    width_in = Stream(inputs.width, input_buffers.width, semaphores[2], at.width, *steps)
    width_out = Stream(results.width, result_buffers.width, semaphores[3], at.width, *steps)
    loading = semaphores[4], at.slot_and_part, steps[1]
    if bits is not None:
        weights_in = QuantisedStream(weights, width, bits, tile.width, weight_buffers, *loading)
    elif records is not None:
        weights_in = PackedStream(weights, width, weight_buffers, records, *loading)
    else:
        weights_in = Stream([weights], [weight_buffers], semaphores[4], at.weights, *steps)

    def run_step(step: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        held, expiry = state  # The buffer with the last step's weights, and the step that needs others.
        strip, part = lax.div(step, parts), lax.rem(step, parts)

        @pl.when(parts == 1 or part == 0)
        def _open_strip() -> None:
            hidden_in.prefetch(strip + 1, (strip + 1) & 1)
            hidden_in.await_read(strip, strip & 1)
            hidden_out.await_write(strip - 2)
            for total in totals:
                total[...] = jnp.zeros(total.shape, total.dtype)

        def swap_weights() -> tuple[jax.Array, jax.Array]:
            following = at.next_weights(step, end)
            weights_in.prefetch(following, held)
            weights_in.await_read(step, 1 - held)
            return 1 - held, following

        width_in.prefetch(step + 1, (step + 1) & 1)
        state = lax.cond(step == expiry, swap_weights, lambda: state)
        width_in.await_read(step, step & 1)
        width_out.await_write(step - 2)

        def compute_rows(height: int) -> None:
            if isinstance(hidden_in, RowStream):
                tiles = Blocks([hidden_in.rows(strip & 1, height)])
            else:
                tiles = Blocks([x[strip & 1] for x in input_buffers.hidden], [x[step & 1] for x in input_buffers.width])
            if isinstance(weights_in, QuantisedStream):
                expert = [matrix.astype(tiles.hidden[0].dtype) for matrix in weights_in.matrices(step, state[0])]
            else:
                expert = weight_buffers.at[state[0]]
            computed = compute(tiles, expert)
            width_out.store(step, computed.width)
            if parts == 1:
                hidden_out.store(strip, computed.hidden)
            for total, value in zip(totals, computed.hidden, strict=False):
                total[:height] += value

        if isinstance(hidden_in, RowStream):
            choices, count = heights(block), hidden_in.real_rows(strip)
            for shorter, height in zip([0, *choices], choices, strict=False):
                pl.when((shorter < count) & (count <= height))(functools.partial(compute_rows, height))
        else:
            compute_rows(tile.rows)
        width_out.write(step)

        @pl.when(parts == 1 or part == parts - 1)
        def _close_strip() -> None:
            if parts > 1:
                hidden_out.store(strip, [total[...] for total in totals])
            hidden_out.write(strip)

        return state

    hidden_in.prefetch(first, first & 1)
    width_in.prefetch(steps[0], steps[0] & 1)
    weights_in.prefetch(steps[0], 0)
    lax.fori_loop(*steps, run_step, (jnp.int32(1), steps[0]))

    @pl.loop(-2, 0)
    def _drain(back: Any) -> None:
        hidden_out.await_write(end + back)
        width_out.await_write(steps[1] + back)
