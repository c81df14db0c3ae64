"""The forward pass of attention on Hopper, for one tile of 64 query rows: what serving and training share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from .gpu_common import (
    TILE_ROWS,
    WGMMA_ROWS,
    Index,
    Ref,
    count_stages,
    div,
    pipeline,
    smem_tile,
    span,
    unsupported_dtype,
)
from .online_softmax import MASKED

LOG2_E = math.log2(math.e)  # The hardware's exponential has base 2.
BY_ROW = plgpu.Layout.WGMMA.reduce(1)
BY_COLUMN = plgpu.Layout.WGMMA.reduce(0)

_HEAD_SIZES = (64, 128, 192, 256, 384, 512)


def unsupported(heads: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> str | None:
    if head_size not in _HEAD_SIZES:
        return f"head size {head_size} is not one of {', '.join(map(str, _HEAD_SIZES))}"
    return unsupported_dtype(dtype)


class Tiling(NamedTuple):
    """A head too wide for a warpgroup's registers is cut into parts, each of which computes the scores again."""

    head_size: int
    parts: int
    chunk: int  # Keys in one step.

    @classmethod
    def of(cls, head_size: int) -> Self:
        return cls(head_size, 1, 64) if head_size <= 256 else cls(head_size, 2, 32)

    @property
    def part_size(self) -> int:
        return self.head_size // self.parts

    def scratch(self) -> list[Any]:
        """For `attend`. The first is the tile of queries, which is free for the result afterwards."""
        stages = count_stages(2 * WGMMA_ROWS * self.head_size, 2 * self.chunk * (self.head_size + self.part_size))
        return [
            smem_tile(WGMMA_ROWS, self.head_size),
            smem_tile(stages, self.chunk, self.head_size),
            smem_tile(stages, self.chunk, self.part_size, swizzle_columns=self.chunk),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        ]


def spread(vector: jax.Array, like: jax.Array, axis: int = 0) -> jax.Array:
    """Broadcasts a vector that runs along `axis`. Mosaic has no layout for the [rows, 1] that NumPy's way needs."""
    return lax.broadcast_in_dim(vector, like.shape, [axis])


def indices(like: jax.Array, axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, like.shape, axis, layout=plgpu.Layout.WGMMA)


def times_transposed(a: Ref, b: Ref) -> jax.Array:
    """`a @ b.T` of two tiles in shared memory. It waits for every wgmma in flight."""

    def multiply(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, a, b.transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32))


def add_product(total: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
    """`total + a @ b`, with `a` rounded to the type of the tile `b`. It waits for every wgmma in flight."""
    rounded = a.astype(b.dtype)
    start: Any = plgpu.ACC.init(total)
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, rounded, b))(start)


def zeros(columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)


def store_rows(
    values: Sequence[jax.Array], tiles: Sequence[Ref], destinations: Sequence[Ref], rows: Index = WGMMA_ROWS
) -> None:
    """Sends the top `rows` of each value, rounded up to 8, through the left of a spent tile to global memory.

    It copies 8 rows at a time, as only those are contiguous in part of a tile's width.
    """
    tiles = [tile.at[:, : value.shape[1]] for value, tile in zip(values, tiles, strict=False)]
    for value, tile in zip(values, tiles, strict=True):
        tile[...] = value.astype(tile.dtype)
    plgpu.commit_smem()

    @pl.loop(0, div(rows + TILE_ROWS - 1, TILE_ROWS))
    def _(piece: jax.Array) -> None:
        for tile, destination in zip(tiles, destinations, strict=True):
            plgpu.copy_smem_to_gmem(tile.at[span(piece, TILE_ROWS)], destination.at[span(piece, TILE_ROWS)])

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def attend(
    queries: Ref,
    steps: Index,
    chunk: Callable[[jax.Array], tuple[Ref, Ref]],
    mask: Callable[[jax.Array, jax.Array], jax.Array],
    scratch: tuple[Ref, ...],
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 result [64, part size] and the log-sum-exp of the scaled scores [64].

    A row that sees no key gets a finite result and a hugely negative log-sum-exp.

    Args:
      queries: [64, D] in global memory.
      steps: How many chunks of keys there are.
      chunk: From a step to its keys and its part of the values, in global memory.
      mask: From a step and its scores to those scores, with `MASKED` for hidden keys.
      scratch: As `Tiling.scratch` describes.
      scale: Multiplies the scores.
    """
    query_tile, key_tiles, value_tiles, query_barrier, barriers = scratch
    plgpu.copy_gmem_to_smem(queries, query_tile, query_barrier)

    def loads(step: jax.Array, stage: jax.Array) -> list[tuple[Ref, Ref]]:
        keys, values = chunk(step)
        return [(keys, key_tiles.at[stage]), (values, value_tiles.at[stage])]

    def add_chunk(step: jax.Array, stage: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        old_peak, denominator, numerator = state
        scores = mask(step, times_transposed(query_tile, key_tiles.at[stage]) * (scale * LOG2_E))
        peak = jnp.maximum(old_peak, scores.max(1))
        weights, decay = jnp.exp2(scores - spread(peak, scores)), jnp.exp2(old_peak - peak)
        denominator = denominator * decay + weights.sum(1)
        return peak, denominator, add_product(numerator * spread(decay, numerator), weights, value_tiles.at[stage])

    # A denominator of 1 is erased by the first real score's decay, and spares a tile with no step a division by zero.
    peak, one = (plgpu.layout_cast(jnp.full(WGMMA_ROWS, value, jnp.float32), BY_ROW) for value in (MASKED, 1))
    start = peak, one, zeros(value_tiles.shape[2])
    peak, denominator, numerator = pipeline(steps, barriers, loads, add_chunk, start, also_await=query_barrier)
    return numerator * spread(1 / denominator, numerator), peak / LOG2_E + jnp.log(denominator)
