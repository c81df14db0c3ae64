"""Paged attention as one TPU kernel, for prefill and decode alike.

Queries are laid out [G, T * Q / G, D], so the rows that read one key/value head form a matrix. The grid cuts the batch
into equal tiles with no regard for sequences. Within a tile, one loop walks each sequence's run of queries and the
chunks of pages that the run can see, fetching the next chunk, of this run or the next, while it computes on this one.
A run as short as a decode token is computed on a few rows of the tile only.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ..online_softmax import MASKED, rows_by_kv_head, rows_by_token, sinks_by_row
from ..tpu.common import (
    CORES,
    IN_HBM,
    LANES,
    LOG2_E,
    SUBLANES,
    VMEM_BUDGET,
    Ref,
    Softmax,
    balanced_tile,
    compiler_params,
    matmul,
    round_up,
    unsupported_dtype,
)
from .sequences import Scoring, Sequences, locate_tokens

PAGE_SIZE = 128
MOST_SCALARS = 240 << 10  # Page table entries and tokens. They are held in SMEM, which has 1 MiB.


class _QueryTiling(NamedTuple):
    group: int  # Rows for each token.
    tokens: int  # In a tile.
    pages: int  # In a chunk.


class _Run(NamedTuple):
    """The queries that one sequence has in a tile, and the entries of the flat page table that they see."""

    start: jax.Array
    end: jax.Array
    position: jax.Array  # Of the first query, counted from the start of the first page.
    first_entry: jax.Array
    end_entry: jax.Array


def unsupported(heads: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> str | None:
    if _tiling(1, heads, kv_heads, head_size, dtype) is None:
        return f"a page of {kv_heads} key/value heads of size {head_size} does not fit in VMEM"
    return unsupported_dtype(dtype)


def paged_attention(
    q: jax.Array, cache: jax.Array, layer: jax.Array, sequences: Sequences, scoring: Scoring
) -> jax.Array:
    tokens, heads, head_size = q.shape
    (parts, page_tokens, width), (scale, window, sinks, latent) = cache.shape[2:], scoring
    kv_heads, value_size = width // head_size, latent or head_size
    tiling = _tiling(tokens, heads, kv_heads, head_size, q.dtype, window)
    if tiling is None:
        raise ValueError(f"no tile of queries {q.shape} and cache {cache.shape} fits in VMEM")
    if sequences.page_table.size + tokens > MOST_SCALARS:
        raise ValueError(
            f"a page table of {sequences.page_table.shape} does not fit in a TPU's scalar memory: "
            "allow fewer or shorter sequences"
        )
    tiles, rows = pl.cdiv(tokens, tiling.tokens), tiling.tokens * tiling.group
    q = rows_by_kv_head(jnp.pad(q, ((0, tiles * tiling.tokens - tokens), (0, 0), (0, 0))), kv_heads)
    owners, _, _ = locate_tokens(sequences, tokens)
    if sinks is not None:
        sinks = lax.broadcast_in_dim(
            sinks_by_row(sinks * LOG2_E, kv_heads, tiling.tokens), (kv_heads, rows, LANES), (0, 1)
        )

    def tile_spec(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((kv_heads, rows, size), lambda step, *_: (0, balanced_tile(step, tiles), 0))

    out = pl.pallas_call(
        functools.partial(_kernel, tiling=tiling, scale=scale, window=window),
        out_shape=jax.ShapeDtypeStruct((*q.shape[:2], value_size), q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(tiles,),
            in_specs=[tile_spec(head_size), IN_HBM, jax.tree.map(lambda _: pl.BlockSpec(), sinks)],
            out_specs=tile_spec(value_size),
            scratch_shapes=[
                pltpu.VMEM((2, parts, tiling.pages * page_tokens, width), cache.dtype),
                pltpu.SemaphoreType.DMA((2,)),
                Softmax.scratch((kv_heads, rows), value_size),
            ],
        ),
        compiler_params=compiler_params("parallel"),
        name="pagedmoe_paged_attention",
    )(jnp.reshape(layer, 1), owners, sequences._replace(page_table=sequences.page_table.reshape(-1)), q, cache, sinks)
    return rows_by_token(out, tiles * tiling.tokens)[:tokens]


def _tiling(
    tokens: int, heads: int, kv_heads: int, head_size: int, dtype: DTypeLike, window: int | None = None
) -> _QueryTiling | None:
    """The largest tiles that fit, but two of them at least, so that each core of a v5p has one."""
    group, size, lanes = heads // kv_heads, jnp.dtype(dtype).itemsize, round_up(head_size, LANES)
    aligned = SUBLANES // math.gcd(SUBLANES, group)
    for most_rows, pages in ((512, 4), (512, 2), (256, 2), (128, 2), (128, 1), (SUBLANES, 1)):
        tile = round_up(min(pl.cdiv(most_rows, group), pl.cdiv(tokens, CORES)), aligned)
        if window is not None and pages == 4:  # A chunk costs the same however little of it the window fills.
            seen = pl.cdiv(window + tile, PAGE_SIZE)
            pages = min(4, 5, key=lambda pages: round_up(seen, pages))
        per_row = kv_heads * (4 * lanes * size + (lanes + 2 * LANES) * 4) + 2 * pages * PAGE_SIZE * 4
        if tile * group * per_row + 4 * pages * PAGE_SIZE * kv_heads * head_size * size <= VMEM_BUDGET:
            return _QueryTiling(group, tile, pages)
    return None


def _kernel(
    layer: Ref,
    owners: Ref,
    sequences: Sequences,
    q: Ref,
    cache: Ref,
    sinks: Ref | None,
    out: Ref,
    chunks: Ref,
    arrived: Ref,
    softmax: Softmax,
    *,
    tiling: _QueryTiling,
    scale: float,
    window: int | None,
) -> None:
    page_tokens, count = cache.shape[3], sequences.kv_lengths.shape[0]
    tile_start = balanced_tile(pl.program_id(0), pl.num_programs(0)) * tiling.tokens
    tile_end = jnp.minimum(tile_start + tiling.tokens, sequences.query_starts[count])

    def run_from(token: jax.Array) -> _Run:
        owner = owners[jnp.minimum(token, tile_end - 1)]
        last = sequences.query_starts[owner + 1]
        end, position = jnp.minimum(last, tile_end), sequences.kv_lengths[owner] - (last - token)
        first_page = 0 if window is None else lax.div(jnp.maximum(position - window + 1, 0), page_tokens)
        end_page = lax.div(position + end - token + page_tokens - 1, page_tokens)
        row = owner * (sequences.page_table.shape[0] // count)
        return _Run(token, end, position - first_page * page_tokens, row + first_page, row + end_page)

    def for_each_copy(run: _Run, entry: jax.Array, buffer: Any, act: Callable[[Any], None]) -> None:
        @pl.loop(0, jnp.minimum(run.end_entry - entry, tiling.pages))
        def _page(index: Any) -> None:
            place = pl.ds(pl.multiple_of(index * page_tokens, page_tokens), page_tokens)
            page = cache.at[layer[0], sequences.page_table[entry + index]]
            act(pltpu.make_async_copy(page, chunks.at[buffer, :, place], arrived.at[buffer]))

    def step(state: tuple[_Run, jax.Array, Any]) -> tuple[_Run, jax.Array, Any]:
        run, entry, buffer = state
        done = entry + tiling.pages >= run.end_entry
        next_run = run_from(jnp.where(done, run.end, run.start))
        next_entry = jnp.where(done, next_run.first_entry, entry + tiling.pages)

        @pl.when(next_run.start < tile_end)
        def _prefetch() -> None:
            for_each_copy(next_run, next_entry, 1 - buffer, lambda copy: copy.start())

        for_each_copy(run, entry, buffer, lambda copy: copy.wait())
        _attend(
            q,
            chunks.at[buffer],
            sinks,
            out,
            softmax,
            rows=((run.start - tile_start) * tiling.group, (run.end - tile_start) * tiling.group),
            position=run.position - (entry - run.first_entry) * page_tokens,
            first=entry == run.first_entry,
            last=done,
            group=tiling.group,
            scale=scale,
            window=window,
        )
        return next_run, next_entry, 1 - buffer

    out[...] = jnp.zeros(out.shape, out.dtype)

    @pl.when(tile_start < tile_end)
    def _walk() -> None:
        # A run's last chunk may be part filled. The rest gets no weight, but zero times a NaN left in VMEM is NaN.
        @pl.loop(0, 2 * tiling.pages)
        def _clear(index: Any) -> None:
            place = pl.ds(pl.multiple_of(lax.div(index, 2) * page_tokens, page_tokens), page_tokens)
            chunks[lax.rem(index, 2), cache.shape[2] - 1, place] = jnp.zeros(cache.shape[3:], chunks.dtype)

        run = run_from(tile_start)
        for_each_copy(run, run.first_entry, 0, lambda copy: copy.start())
        lax.while_loop(lambda state: state[0].start < tile_end, step, (run, run.first_entry, jnp.int32(0)))


def _attend(
    q: Ref,
    chunk: Ref,
    sinks: Ref | None,
    out: Ref,
    softmax: Softmax,
    *,
    rows: tuple[jax.Array, jax.Array],
    position: jax.Array,
    first: jax.Array,
    last: jax.Array,
    group: int,
    scale: float,
    window: int | None,
) -> None:
    """Attends from a range of `rows` to one `chunk` [2 or 1, keys, G * D], in which the first row is at `position`."""
    kv_heads, tile_rows, head_size = q.shape
    (start, end), value_size = rows, out.shape[2]
    # A loop can only slice lanes at multiples of 128, so it steps over as many heads as it takes to reach one.
    together = LANES // math.gcd(LANES, head_size)
    together = (
        2 if together == 1 and head_size == LANES and kv_heads % 2 == 0 else together
    )  # One's products hide the other's softmax.
    together = kv_heads if kv_heads % together else together
    span = together * head_size

    def attend_rows(top: Any, size: int, unroll: bool) -> None:
        at = pl.ds(top, size)

        def offsets(width: int) -> jax.Array:
            return top - start + lax.broadcasted_iota(jnp.int32, (size, width), 0)

        pl.when(first)(lambda: softmax.reset((slice(None), at), sinks))

        def add_heads(index: Any, masked: bool, length: int) -> None:
            lanes = slice(None) if together == kv_heads else pl.ds(pl.multiple_of(index * span, LANES), span)
            keys, values = chunk[0, :length, lanes], chunk[chunk.shape[0] - 1, :length, lanes]
            if chunk.dtype != q.dtype:  # Every generation can widen fp8 to float32.
                keys, values = (x.astype(jnp.float32).astype(q.dtype) for x in (keys, values))
            # Distances are in rows, `group` to a position, which spares a division.
            key_positions = lax.broadcasted_iota(jnp.int32, (size, len(keys)), 1)
            distance = offsets(len(keys)) - (key_positions - position) * group
            visible = distance >= 0 if window is None else (distance >= 0) & (distance < window * group)
            for part in range(together):
                head, mine = index * together + part, slice(part * head_size, (part + 1) * head_size)
                scores = matmul(q[head, at], keys[:, mine], "nt") * (scale * LOG2_E)
                scores = jnp.where(visible, scores, MASKED) if masked else scores
                softmax.add((head, at), scores, values[:, mine.start : mine.start + value_size])

        def add_chunk(masked: bool, length: int = chunk.shape[1]) -> None:
            pl.loop(0, kv_heads // together, unroll=unroll)(functools.partial(add_heads, masked=masked, length=length))

        def add_edge() -> None:
            """A run's last chunk is often half empty."""
            half = round_up(chunk.shape[1] // 2, LANES)
            if half == chunk.shape[1]:
                return add_chunk(masked=True)
            short = position * group + end - start <= half * group
            lax.cond(short, lambda: add_chunk(masked=True, length=half), lambda: add_chunk(masked=True))

        if unroll:
            add_chunk(masked=True)
        else:  # In a prefill, every query sees the whole of most chunks.
            at_edge = position < chunk.shape[1] - 1
            if window is not None:
                at_edge |= position * group + end - start > window * group
            lax.cond(at_edge, add_edge, lambda: add_chunk(masked=False))

        @pl.when(last)
        def _finish() -> None:
            @pl.loop(0, kv_heads, unroll=unroll)
            def _head(head: Any) -> None:
                in_run = (offsets(value_size) >= 0) & (offsets(value_size) < end - start)
                result = jnp.where(in_run, softmax.result((head, at)), out[head, at].astype(jnp.float32))
                out[head, at] = result.astype(out.dtype)

    # The fewest aligned rows that hold any one token. On so few, heads are unrolled to hide each other's latency.
    few = round_up(SUBLANES - math.gcd(SUBLANES, group) + group, SUBLANES)
    if few >= tile_rows:
        attend_rows(0, tile_rows, unroll=True)
        return
    top = pl.multiple_of(jnp.minimum(lax.div(start, SUBLANES) * SUBLANES, tile_rows - few), SUBLANES)
    lax.cond(end <= top + few, lambda: attend_rows(top, few, True), lambda: attend_rows(0, tile_rows, False))
