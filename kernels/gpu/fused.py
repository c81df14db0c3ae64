"""The whole expert FFN as one persistent GPU kernel, with nothing in device memory between its products.

A thread block takes a block of rows at a time. It gathers the tokens while the expert's gate and up stream past, keeps
what they give in shared memory, and then streams down past that. So it needs about as many blocks of rows as there are
SMs, and an expert narrow enough for shared memory.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..chips import Chip
from ..formats import Weights
from ..formats.packed.layout import Packed
from ..work import Work
from .common import Ref, count_stages, div, listed_items, rem, smem_tile, span
from .copying import Share, launch_on_slots
from .inline import load_row_numbers
from .packed import PackedTile
from .pipeline import Add, Load, Pipeline, barriers, publish_tiles, send_tiles, sum_products
from .tiling import tile_rows
from .weights import WeightTile

STEP = 64  # The depth of a step, and the columns of a tile of gate or up.


def count_fused_stages(chip: Chip, block_rows: int, width: int, hidden: int) -> int:
    """Fewer than two if the kernel cannot run this shape."""
    if width % STEP or hidden % STEP or block_rows > 64:  # More rows would spill registers.
        return 0
    pairs = WeightTile(2, STEP, STEP, width), PackedTile(2, STEP, STEP, width, hidden, True)  # A plan serves both.
    return min(_count_stages(chip, tile_rows(chip, block_rows, STEP), pair) for pair in pairs)


def _count_stages(chip: Chip, rows: int, pair: WeightTile | PackedTile) -> int:
    return count_stages(chip, 2 * rows * pair.width + pair.fixed_bytes, 2 * rows * STEP + pair.stage_bytes, most=8)


def fused_matmuls(
    x: jax.Array,
    row_tokens: jax.Array,
    weights: Weights | Packed,
    work: Work,
    out: jax.Array,
    *,
    to_inner: Callable[[jax.Array, jax.Array], jax.Array],
    chip: Chip,
) -> jax.Array:
    """Sets the blocks of `out` that `work` lists to `to_inner(gate, up) @ down` of the tokens in `row_tokens`."""
    (blocks, block_rows, hidden), width = out.shape, weights.shape[2]
    width_steps, hidden_steps, columns = width // STEP, hidden // STEP, math.gcd(hidden, 2 * STEP)
    if isinstance(weights, Packed):
        pair, panel = PackedTile(2, STEP, STEP, width, hidden, True), PackedTile(1, STEP, columns, width, hidden, False)
    else:
        pair, panel = WeightTile.of(weights, 2, STEP, STEP), WeightTile.of(weights, 1, STEP, columns)
    rows = tile_rows(chip, block_rows, STEP)
    # Two stages of int8 take only their scales' 1 KiB more than two of bfloat16, and `Chip.tile_bytes` leaves that.
    stages = max(_count_stages(chip, rows, pair), 2)
    thread_blocks = min(blocks, 2 * chip.cores)

    def body(share: Share, weights_ref: Ref, operands: Any, out_ref: Ref, *scratch: Ref) -> None:
        (x_ref, tokens_ref), work_refs = operands, share.work
        inner, ((row_tiles, *pair_tiles), (edge, *down_tiles)), pair_barriers, down_barriers = scratch

        def gate_and_up(block: jax.Array, gate: jax.Array) -> None:
            tokens = load_row_numbers(tokens_ref.at[block], row_tiles.at[0, :block_rows])

            def loads(step: jax.Array, stage: jax.Array) -> list[Load]:
                place = div(step, hidden_steps), rem(step, hidden_steps)
                return [
                    Load(x_ref.at[:, span(place[1], STEP)], row_tiles.at[stage, :block_rows], tokens),
                    *pair.loads(weights_ref, [gate, gate + 1], place, pair_tiles, stage),
                ]

            def begin(part: jax.Array) -> None:
                pair.begin(weights_ref, [gate, gate + 1], part, pair_tiles)

            def operands(part: jax.Array, step: jax.Array, stage: jax.Array) -> tuple[Ref, Ref]:
                return row_tiles.at[stage], pair.read(chip, pair_tiles, stage, (part, step)).transpose((1, 0))

            def keep(part: jax.Array, sums: jax.Array) -> None:
                inner[part] = to_inner(sums[:, :STEP], sums[:, STEP:]).astype(inner.dtype)

            pipeline = Pipeline(width_steps * hidden_steps, stages, pair_barriers, loads, gathers=True, lag=True)
            _for_each_product(chip, pipeline, width_steps, (rows, 2 * STEP), operands, keep, begin)

        def down(block: jax.Array, matrix: jax.Array) -> None:
            def loads(step: jax.Array, stage: jax.Array) -> list[Load]:
                place = rem(step, width_steps), div(step, width_steps)
                return panel.loads(weights_ref, [matrix], place, down_tiles, stage)

            def operands(part: jax.Array, step: jax.Array, stage: jax.Array) -> tuple[Ref, Ref]:
                return inner.at[step], panel.read(chip, down_tiles, stage, (step, part))

            def send(part: jax.Array, sums: jax.Array) -> None:
                edge[...] = sums.astype(edge.dtype)
                send_tiles(chip, [edge], [out_ref.at[block, :, span(part, columns)]])

            pipeline = Pipeline(hidden // columns * width_steps, stages, down_barriers, loads, lag=True)
            _for_each_product(chip, pipeline, hidden // columns, (rows, columns), operands, send)

        first, count = listed_items(work_refs.size)

        @pl.loop(first + share.own, first + count, step=share.among)
        def _(item: jax.Array) -> None:
            block, first_matrix = work_refs.blocks[item], 3 * work_refs.slots[item]
            gate_and_up(block, first_matrix)
            publish_tiles(chip)
            down(block, first_matrix + 2)

    scratch = [
        smem_tile(width_steps, rows, STEP),
        plgpu.RefUnion(
            [smem_tile(stages, rows, STEP), *pair.scratch(stages)],
            [smem_tile(rows, columns), *panel.scratch(stages)],
        ),
        barriers(chip, pair.loads_per_step, stages),
        barriers(chip, panel.loads_per_step, stages),
    ]
    return launch_on_slots(body, "expert_ffn_fused", thread_blocks, weights, work, (x, row_tokens), [out], scratch)[0]


def _for_each_product(
    chip: Chip,
    pipeline: Pipeline,
    products: int,
    shape: tuple[int, int],
    operands: Callable[[jax.Array, jax.Array, jax.Array], tuple[Ref, Ref]],
    finish: Callable[[jax.Array, jax.Array], None],
    begin: Callable[[jax.Array], None] = lambda product: None,
) -> None:
    """One pipeline feeds the products in turn, so the next one's loads are in flight while this one is finished."""
    steps = pipeline.steps // products
    pipeline.start()

    @pl.loop(0, products)
    def _(product: jax.Array) -> None:
        def fold(add: Add, total: Any) -> Any:
            return pipeline.fold(
                lambda step, stage, total: add(total, *operands(product, step, stage)), total, product * steps, steps
            )

        begin(product)
        finish(product, sum_products(chip, shape, fold))
