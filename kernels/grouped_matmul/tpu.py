"""LoRA's low-rank products as TPU kernels. They skip unused blocks and gather no factor.

To `map_blocks`, a factor is an expert of one matrix whose width is the rank.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ..tpu.blocks import Blocks, Counts, map_blocks, unsupported_blocks
from ..tpu.common import CORES, IN_HBM, LANES, VMEM_BUDGET, Ref, compiler_params, matmul, round_up
from ..work import Work


def unsupported(rank: int, wide: int, dtype: DTypeLike) -> str | None:
    return unsupported_blocks(Counts(hidden=1, width=1, matrices=1), rank, wide, dtype)


def shrink(rows: jax.Array, factor: jax.Array, block_experts: jax.Array) -> jax.Array:
    def compute(tiles: Blocks, factor: Ref) -> Blocks:
        return Blocks(width=[matmul(tiles.hidden[0], factor[0], "nt")])

    low = Blocks(width=[jnp.empty((*rows.shape[:2], factor.shape[1]), rows.dtype)])
    work = _used_blocks(block_experts, len(factor))
    low = map_blocks(compute, Blocks([rows]), factor[:, None], work, low, "pagedmoe_lora_shrink", keep=False)
    return low.width[0]


def expand(low: jax.Array, factor: jax.Array, block_experts: jax.Array) -> jax.Array:
    def compute(tiles: Blocks, factor: Ref) -> Blocks:
        return Blocks([matmul(tiles.width[0], factor[0])])

    rows = Blocks([jnp.empty((*low.shape[:2], factor.shape[2]), low.dtype)])
    work = _used_blocks(block_experts, len(factor))
    rows = map_blocks(compute, Blocks(width=[low]), factor[:, None], work, rows, "pagedmoe_lora_expand", keep=False)
    return rows.hidden[0]


def outer(low: jax.Array, rows: jax.Array, block_experts: jax.Array, experts: int) -> jax.Array:
    _, block, rank = low.shape
    wide = rows.shape[2]
    # Cores split the columns, so that each sum is taken by one core, in order of block. Whatever a last tile holds
    # beyond the edge reaches only columns that are cut off.
    column_bytes = 3 * (block * rows.dtype.itemsize + rank * 4)
    tiles = round_up(pl.cdiv(wide * column_bytes, VMEM_BUDGET // 2), CORES)
    tile = min(round_up(pl.cdiv(wide, tiles), LANES), wide)
    gradient = jnp.zeros((experts, rank, round_up(wide, tile)), jnp.float32)  # An expert with no block stays zero.
    gradient = pl.pallas_call(
        _outer_kernel,
        out_shape=jax.ShapeDtypeStruct(gradient.shape, gradient.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(wide, tile), _used_blocks(block_experts, experts).size),
            in_specs=[
                pl.BlockSpec((None, block, rank), lambda _, index, owners: (index, 0, 0)),
                pl.BlockSpec((None, block, tile), lambda column, index, owners: (index, 0, column)),
                IN_HBM,
            ],
            out_specs=pl.BlockSpec((None, rank, tile), lambda column, index, owners: (owners[index], 0, column)),
        ),
        input_output_aliases={3: 0},
        compiler_params=compiler_params("parallel", "arbitrary"),
        name="pagedmoe_lora_outer",
    )(block_experts, low, rows, gradient)
    return gradient[..., :wide]


def _used_blocks(block_experts: jax.Array, experts: int) -> Work:
    blocks = jnp.arange(len(block_experts), dtype=jnp.int32)
    return Work(blocks, block_experts, (block_experts < experts).sum(dtype=jnp.int32))


def _outer_kernel(owners: Ref, low: Ref, rows: Ref, _: Ref, gradient: Ref) -> None:
    index = pl.program_id(1)

    @pl.when((index == 0) | (owners[index] != owners[jnp.maximum(index - 1, 0)]))
    def _start() -> None:
        gradient[...] = jnp.zeros(gradient.shape, gradient.dtype)

    gradient[...] += matmul(low[...], rows[...], "tn")
