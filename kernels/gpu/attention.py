"""The forward pass of attention on a GPU, for one tile of 64 query rows: what serving and training share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..chips import Chip
from ..online_softmax import MASKED
from .common import TILE_ROWS, WGMMA_ROWS, Index, Ref, count_stages, div, for_wgmma, smem_tile, span, unsupported_dtype
from .compat import store
from .floats import small_floats
from .inline import as_left_operand, copy_layout, load_row_numbers
from .pipeline import (
    MMA_DEPTH,
    Load,
    Pipeline,
    Team,
    await_sends,
    barriers,
    load_tiles,
    mma,
    own_warpgroup,
    publish_tiles,
    start_send,
)

LOG2_E = math.log2(math.e)  # The hardware's exponential has base 2.
BY_ROW = plgpu.Layout.WGMMA.reduce(1)
BY_COLUMN = plgpu.Layout.WGMMA.reduce(0)

_HEAD_SIZES = (64, 128, 192, 256, 384, 512)
_MOST_WIDENED = 2**15  # Values at once. Hopper's tile of latents has more, and would spill registers.


def unsupported(heads: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> str | None:
    if head_size not in _HEAD_SIZES:
        return f"head size {head_size} is not one of {', '.join(map(str, _HEAD_SIZES))}"
    return unsupported_dtype(dtype)


class Tiling(NamedTuple):
    """A head too wide for a warpgroup's registers is cut into parts, each of which computes the scores again."""

    chip: Chip
    head_size: int
    parts: int
    chunk: int  # Keys in one step.
    fp8: bool = False  # Keys and values then pass through the stages as bytes, and each step widens its own.
    row_tiles: int = 1  # Each has a warpgroup, with its own tiles but for the stages.
    latent: int | None = None  # If set, a value is so much of its key's start.

    @classmethod
    def of(cls, chip: Chip, head_size: int, fp8: bool = False, row_tiles: int = 1, latent: int | None = None) -> Self:
        parts = 1 if (latent or head_size) <= 256 else 2
        # Before Hopper, operands take registers beside the result's, and two stages may not fit in shared memory.
        most = 64 if head_size <= (256 if chip.hopper else 128) or (latent and chip.hopper) else 32
        if head_size > 256 and chip.blackwell:  # Its compiler keeps more of a step in registers.
            most = 16
        chunks = most, max(most // 2, MMA_DEPTH)
        tilings = [cls(chip, head_size, parts, chunk, fp8, row_tiles, latent) for chunk in chunks]
        return next((tiling for tiling in tilings if tiling.stages > 1), tilings[1])

    @property
    def parts_in_team(self) -> bool:
        """Whether a thread block has a warpgroup for each part, so that it loads the latents once for all."""
        return bool(self.latent) and self.parts > 1 and self.chip.hopper and not self.fp8

    @property
    def warpgroups(self) -> int:
        return self.parts if self.parts_in_team else self.row_tiles

    @property
    def stages(self) -> int:
        return self._stages_apart or int(self.fp8)

    @property
    def _stages_apart(self) -> int:
        """If none fits, the one stage of fp8 lies in the tiles that it is widened into, by way of registers."""
        query_bytes, values = 2 * WGMMA_ROWS * self.head_size, self.chunk * sum(self._loaded)
        if self.fp8:
            return count_stages(self.chip, self.row_tiles * (query_bytes + 2 * values), values)
        return count_stages(self.chip, self.row_tiles * query_bytes, 2 * values)

    @property
    def part_size(self) -> int:
        return (self.latent or self.head_size) // self.parts

    @property
    def _loaded(self) -> tuple[int, ...]:
        """The sizes of a key and, if it is apart, of its value."""
        return (self.head_size,) if self.latent else (self.head_size, self.part_size)

    def scratch(self) -> list[Any]:
        """For `attend`. The first has the tiles of queries, which are free for the results afterwards."""
        copies, swizzles = self.row_tiles if self.fp8 else self.stages, (None, for_wgmma(self.chip, self.chunk))

        def tiles(size: int, swizzle: int | None) -> Any:
            wide = smem_tile(copies, self.chunk, size, swizzle_columns=swizzle)
            staged = [smem_tile(self.stages, self.chunk, size, dtype=jnp.uint8)] * self.fp8
            return [wide, *staged] if self._stages_apart else plgpu.RefUnion(wide, *staged)

        return [
            smem_tile(self.row_tiles, WGMMA_ROWS, self.head_size),
            list(map(tiles, self._loaded, swizzles)),
            barriers(self.chip, 1, self.warpgroups),
            barriers(self.chip, len(self._loaded), self.stages),
            Team.scratch(self.warpgroups, self.stages),
        ]


def spread(vector: jax.Array, like: jax.Array, axis: int = 0) -> jax.Array:
    """Broadcasts a vector that runs along `axis`. Mosaic has no layout for the [rows, 1] that NumPy's way needs."""
    return lax.broadcast_in_dim(vector, like.shape, [axis])


def indices(like: jax.Array, axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, like.shape, axis, layout=plgpu.Layout.WGMMA)


def times_transposed(chip: Chip, a: Ref, b: Ref) -> jax.Array:
    """`a @ b.T` of two tiles. It waits for every wgmma in flight."""
    if not chip.hopper:
        total = zeros(b.shape[0])
        for index in range(a.shape[1] // 64):  # All at once would spill registers.
            total = mma(total, a.at[:, span(index, 64)], b.at[:, span(index, 64)].transpose((1, 0)))
        return total

    def multiply(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, a, b.transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32))


def add_product(chip: Chip, total: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
    """`total + a @ b`, with `a` rounded to the type of the tile `b`. It waits for every wgmma in flight."""
    rounded = a.astype(b.dtype)
    if not chip.hopper:
        return mma(total, as_left_operand(rounded), b)
    start: Any = plgpu.ACC.init(total)
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, rounded, b))(start)


def zeros(columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)


def store_rows(
    chip: Chip, values: Sequence[jax.Array], tiles: Sequence[Ref], destinations: Sequence[Ref], rows: Index = WGMMA_ROWS
) -> None:
    """Sends the top `rows` of each value, rounded up to 8, through the left of a spent tile to global memory.

    It copies 8 rows at a time, as only those are contiguous in part of a tile's width.
    """
    tiles = [tile.at[:, : value.shape[1]] for value, tile in zip(values, tiles, strict=False)]
    for value, tile in zip(values, tiles, strict=True):
        tile[...] = value.astype(tile.dtype)
    publish_tiles(chip)

    @pl.loop(0, div(rows + TILE_ROWS - 1, TILE_ROWS))
    def _(piece: jax.Array) -> None:
        for tile, destination in zip(tiles, destinations, strict=True):
            start_send(chip, tile.at[span(piece, TILE_ROWS)], destination.at[span(piece, TILE_ROWS)])

    await_sends(chip)


def _widen(fp8_tile: Ref, tile: Ref) -> Ref:
    layout = copy_layout(tile.at[:, : min(tile.shape[0], 64)])  # No wider than the swizzle that `for_wgmma` gave it.

    def widen(narrow: Ref, wide: Ref) -> None:
        fields = plgpu.load(narrow, layout=layout, optimized=False).astype(jnp.uint16)
        store(wide, small_floats(fields, "e4m3").astype(tile.dtype))

    if math.prod(tile.shape) > _MOST_WIDENED:
        pl.loop(0, tile.shape[1] // 64)(lambda piece: widen(*(x.at[:, span(piece, 64)] for x in (fp8_tile, tile))))
    else:
        widen(fp8_tile, tile)
    return tile


def attend(
    tiling: Tiling,
    queries: Ref,
    steps: Index,
    chunk: Callable[[jax.Array], Sequence[Ref]],
    mask: Callable[[jax.Array, jax.Array], jax.Array],
    scratch: tuple[Ref, ...],
    scale: float,
    sinks: Ref | None = None,
    part: Index = 0,
    picks: Callable[[jax.Array], Ref] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 result [64, part size] and the log-sum-exp of the scaled scores [64].

    A row that sees no key gets a finite result and a hugely negative log-sum-exp.

    Args:
      tiling: What it is built for.
      queries: [64, D] in global memory.
      steps: How many chunks of keys there are.
      chunk: From a step to its keys and its part of the values, or to its latents, in global memory.
      mask: From a step and its scores to those scores, with `MASKED` for hidden keys.
      scratch: As `Tiling.scratch` describes.
      scale: Multiplies the scores.
      sinks: [64] in global memory. Each row starts with this score, in base 2, which has no value.
      part: Which of a latent's values to take.
      picks: From a step to the numbers of the rows that it gathers from those of `chunk`, in global memory.
    """
    chip, (query_tiles, loaded, query_barriers, stage_barriers, team) = tiling.chip, scratch
    tiles, staged, own = [each[0] for each in loaded], [each[-1] for each in loaded], own_warpgroup(team)
    query_tile = query_tiles.at[0 if tiling.parts_in_team else own]

    def loads(step: jax.Array, stage: jax.Array) -> list[Load]:
        rows = None if picks is None else load_row_numbers(picks(step), staged[0].at[0])
        return [Load(source, tiles.at[stage], rows) for source, tiles in zip(chunk(step), staged, strict=True)]

    def add_chunk(step: jax.Array, stage: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        held = [each.at[stage] for each in staged]
        if tiling.fp8:
            traced = lax.add(own, 0)  # Pallas cannot lower a `run_state` that reads a tile at a constant index.
            held = [_widen(narrow, wide.at[traced]) for narrow, wide in zip(held, tiles, strict=True)]
        if tiling.fp8 or picks:
            publish_tiles(chip)
        keys, values = (held[0], held[0].at[:, span(part, tiling.part_size)]) if tiling.latent else held
        old_peak, denominator, numerator = state
        scores = mask(step, times_transposed(chip, query_tile, keys) * (scale * LOG2_E))
        peak = jnp.maximum(old_peak, scores.max(1))
        weights, decay = jnp.exp2(scores - spread(peak, scores)), jnp.exp2(old_peak - peak)
        denominator = denominator * decay + weights.sum(1)
        return peak, denominator, add_product(chip, numerator * spread(decay, numerator), weights, values)

    # A denominator of 1 is erased by the first real score's decay, and spares a tile with no step a division by zero.
    peak, one = (plgpu.layout_cast(jnp.full(WGMMA_ROWS, value, jnp.float32), BY_ROW) for value in (MASKED, 1))
    peak = peak if sinks is None else plgpu.load(sinks, layout=BY_ROW, optimized=False)
    pipeline = Pipeline(steps, tiling.stages, None if picks else stage_barriers, loads, team=team)
    own_rows = span(own, WGMMA_ROWS // tiling.parts) if tiling.parts_in_team else slice(None)
    load_tiles([Load(queries.at[own_rows], query_tile.at[own_rows])], query_barriers, pipeline.start, own)
    if tiling.parts_in_team:
        team.meet()
    peak, denominator, numerator = pipeline.fold(add_chunk, (peak, one, zeros(tiling.part_size)), 0, steps)
    if tiling.parts_in_team:  # Only then are the queries spent.
        team.meet()
    return numerator * spread(1 / denominator, numerator), peak / LOG2_E + jnp.log(denominator)
