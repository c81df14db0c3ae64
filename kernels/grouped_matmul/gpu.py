"""LoRA's low-rank products on a GPU. XLA pads the rank with zeros to a size that the matrix unit takes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..chips import H100, Chip
from ..gpu.common import (
    TILE_ROWS,
    WGMMA_ROWS,
    Ref,
    count_stages,
    for_wgmma,
    launch,
    round_up,
    smem_tile,
    span,
    unsupported_dtype,
)
from ..gpu.matmul import block_matmul
from ..gpu.pipeline import Add, Load, Pipeline, barriers, send_tiles, sum_products
from ..gpu.tiling import MULTIPLE
from ..products import Term
from ..work import Work


def unsupported(rank: int, wide: int, dtype: DTypeLike) -> str | None:
    if wide % MULTIPLE:
        return f"a LoRA factor's width {wide} must be a multiple of {MULTIPLE}"
    return unsupported_dtype(dtype)


def _pad_rank(array: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jnp.pad(array, [(0, -size % multiple if i == axis else 0) for i, size in enumerate(array.shape)])


def _multiply(
    name: str, rows: jax.Array, factor: jax.Array, block_experts: jax.Array, chip: Chip, transposed: bool
) -> jax.Array:
    used = (block_experts < len(factor)).sum(dtype=jnp.int32)  # They come first.
    work = Work(None, block_experts, used)
    out = jax.ShapeDtypeStruct((*rows.shape[:2], factor.shape[1 if transposed else 2]), rows.dtype)
    return block_matmul(name, [Term(rows, (0,))], factor[:, None], work, [out], chip=chip, transposed=transposed)[0]


def shrink(rows: jax.Array, factor: jax.Array, block_experts: jax.Array, chip: Chip = H100) -> jax.Array:
    padded = _multiply("lora_shrink", rows, _pad_rank(factor, 1, MULTIPLE), block_experts, chip, transposed=True)
    return padded[..., : factor.shape[1]]


def expand(low: jax.Array, factor: jax.Array, block_experts: jax.Array, chip: Chip = H100) -> jax.Array:
    low, factor = _pad_rank(low, 2, MULTIPLE), _pad_rank(factor, 1, MULTIPLE)
    return _multiply("lora_expand", low, factor, block_experts, chip, transposed=False)


def outer(low: jax.Array, rows: jax.Array, block_experts: jax.Array, experts: int, chip: Chip = H100) -> jax.Array:
    """A thread block owns one tile of one expert's gradient, and adds that expert's blocks to it in order."""
    (_, block_rows, wide), rank = rows.shape, low.shape[2]
    # The rank is the product's row axis.
    low = _pad_rank(low, 2, WGMMA_ROWS)
    stored_rank = min(round_up(rank, TILE_ROWS), WGMMA_ROWS)
    columns, depth = math.gcd(wide, 128), min(block_rows, 64 if chip.hopper else 32)
    block_steps = block_rows // depth
    starts = (block_experts < jnp.arange(experts + 1)[:, None]).sum(1, dtype=jnp.int32) * block_steps

    def body(low_ref: Ref, rows_ref: Ref, starts_ref: Ref, out_ref: Ref, *scratch: Ref) -> None:
        low_tiles, row_tiles, out_tile, stage_barriers = scratch
        expert, rank_tile = lax.axis_index("expert"), lax.axis_index("rank")
        column_span, start = span(lax.axis_index("columns"), columns), starts_ref[expert]

        def loads(step: jax.Array, stage: jax.Array) -> list[Load]:
            depth_span = span(start + step, depth)
            return [
                Load(low_ref.at[depth_span, span(rank_tile, WGMMA_ROWS)], low_tiles.at[stage]),
                Load(rows_ref.at[depth_span, column_span], row_tiles.at[stage]),
            ]

        def sum_blocks(add: Add, total: Any) -> Any:
            def compute(_: jax.Array, stage: jax.Array, total: Any) -> Any:
                return add(total, low_tiles.at[stage].transpose((1, 0)), row_tiles.at[stage])

            pipeline = Pipeline(starts_ref[expert + 1] - start, stages, stage_barriers, loads, lag=True)
            pipeline.start()
            return pipeline.fold(compute, total, 0, pipeline.steps)

        out_tile[...] = sum_products(chip, (WGMMA_ROWS, columns), sum_blocks)
        send_tiles(chip, [out_tile], [out_ref.at[expert, span(rank_tile, stored_rank), column_span]])

    rank_tiles = low.shape[2] // WGMMA_ROWS
    stages = count_stages(chip, 4 * WGMMA_ROWS * columns, 2 * depth * (WGMMA_ROWS + columns))
    scratch = [
        *(
            smem_tile(stages, depth, width, swizzle_columns=for_wgmma(chip, min(depth, columns)))
            for width in (WGMMA_ROWS, columns)
        ),
        smem_tile(WGMMA_ROWS, columns, dtype=jnp.float32),
        barriers(chip, 2, stages),
    ]
    grid = {"expert": experts, "rank": rank_tiles, "columns": wide // columns}
    out_type = jax.ShapeDtypeStruct((experts, rank_tiles * stored_rank, wide), jnp.float32)
    kernel = launch(body, "lora_outer", grid, out_type, scratch)
    return kernel(lax.collapse(low, 0, 2), lax.collapse(rows, 0, 2), starts)[:, :rank]
