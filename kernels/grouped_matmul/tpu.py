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
from ..tpu.stream import divisors
from ..work import Work

_MOST_RANK = 2048  # In a tile of a gradient. An expert's own matrix can have seven times that.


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
    # beyond the edge reaches only rows and columns that are cut off.
    height = _tile(rank, pl.cdiv(rank, _MOST_RANK))
    column_bytes = 3 * (block * rows.dtype.itemsize + height * 4)
    width = _tile(wide, round_up(pl.cdiv(wide * column_bytes, VMEM_BUDGET // 2), CORES))
    shape = experts, round_up(rank, height), round_up(wide, width)
    gradient = jnp.zeros(shape, jnp.float32)  # An expert with no block stays zero.
    gradient = pl.pallas_call(
        _outer_kernel,
        out_shape=jax.ShapeDtypeStruct(gradient.shape, gradient.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(wide, width), pl.cdiv(rank, height), _used_blocks(block_experts, experts).size),
            in_specs=[
                pl.BlockSpec((None, block, height), lambda _, row, index, owners: (index, 0, row)),
                pl.BlockSpec((None, block, width), lambda column, _, index, owners: (index, 0, column)),
                IN_HBM,
            ],
            out_specs=pl.BlockSpec(
                (None, height, width), lambda column, row, index, owners: (owners[index], row, column)
            ),
        ),
        input_output_aliases={3: 0},
        compiler_params=compiler_params("parallel", "arbitrary", "arbitrary"),
        name="pagedmoe_lora_outer",
    )(block_experts, low, rows, gradient)
    return gradient[:, :rank, :wide]


def _tile(size: int, count: int) -> int:
    """For at least `count` tiles. Equal ones, unless that takes over twice as many, spare a copy of the gradient."""
    most = min(round_up(pl.cdiv(size, count), LANES), size)
    return next((tile for tile in divisors(size, LANES) if most <= 2 * tile <= 2 * most), most)


def _used_blocks(block_experts: jax.Array, experts: int) -> Work:
    blocks = jnp.arange(len(block_experts), dtype=jnp.int32)
    return Work(blocks, block_experts, (block_experts < experts).sum(dtype=jnp.int32))


def _outer_kernel(owners: Ref, low: Ref, rows: Ref, _: Ref, gradient: Ref) -> None:
    index = pl.program_id(2)

    @pl.when((index == 0) | (owners[index] != owners[jnp.maximum(index - 1, 0)]))
    def _start() -> None:
        gradient[...] = jnp.zeros(gradient.shape, gradient.dtype)

    gradient[...] += matmul(low[...], rows[...], "tn")
