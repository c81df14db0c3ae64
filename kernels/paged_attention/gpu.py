"""Paged attention on a GPU, prefill and decode in one launch.

The query heads that share a key/value head become rows of one matrix, token by token, so that they read each page
together. A thread block takes one key/value head and up to 64 rows of one sequence, or 192 in a long prefill on
Hopper. When such tiles are too few to fill the GPU, their keys are split among several blocks and a second kernel
merges the results.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ..chips import H100, Chip
from ..gpu import threads
from ..gpu.attention import LOG2_E, Tiling, attend, indices, store_rows
from ..gpu.attention import unsupported as unsupported
from ..gpu.common import TILE_ROWS, WGMMA_ROWS, Index, Ref, div, launch, rem, round_up, span
from ..gpu.pipeline import TEAM, own_warpgroup
from ..norms import Heads
from ..norms.gpu import place_heads
from ..online_softmax import MASKED, sinks_by_row
from .sequences import QueryTiles, Scoring, Sequences, locate_tokens, query_tiles

PAGE_SIZE = 64

_LEAST_SPLIT_KEYS = 256
_WIDEST_IN_TEAMS = 128  # A wider head needs more registers than a team leaves each thread.


class Arranged(NamedTuple):
    """Where a step's query rows, keys and values go. Each sequence starts at a multiple of 8 rows, as TMA needs."""

    page_table: jax.Array
    tiles: QueryTiles  # Counted in rows, not tokens.
    warpgroups: int  # That share a tile, with 64 rows each.
    total: int  # Rows to allocate, with room for the last tile to read on.
    places: jax.Array  # [T, Q // G] the row of each query; `total` or more for padding.
    tile_places: jax.Array  # [T, Q // G] the same, were every tile full.
    kv_places: jax.Array  # [2, T] each token's page, or -1 for padding, and its place there.


def arrange(sequences: Sequences, shape: tuple[int, ...], kv_heads: int, chip: Chip = H100) -> Arranged:
    """For queries of that `shape`."""
    (tokens, heads, head_size), group = shape, shape[1] // kv_heads
    in_teams = chip.hopper and head_size <= _WIDEST_IN_TEAMS and tokens * heads >= chip.cores * TEAM * WGMMA_ROWS
    tile = WGMMA_ROWS * (TEAM if in_teams else 1)
    lengths = jnp.diff(sequences.query_starts) * group
    in_rows = sequences._replace(query_starts=sequences.query_starts * group, kv_lengths=sequences.kv_lengths * group)
    tiles = query_tiles(in_rows, tokens * group, tile)
    active = min(len(lengths), tokens)
    total = round_up(tokens * group + active * (TILE_ROWS - 1), TILE_ROWS) + tile

    def padding_before(multiple: int) -> jax.Array:
        padding = -lengths % multiple
        return jnp.cumsum(padding) - padding

    owner, positions, real = locate_tokens(sequences, tokens)
    unpadded = jnp.arange(tokens * group, dtype=jnp.int32).reshape(tokens, group)
    tiles = tiles._replace(first_tokens=tiles.first_tokens + padding_before(TILE_ROWS)[tiles.sequences])
    # `query_tiles` allows for sequences of a single row, but each has a whole token's.
    most_tiles = (tokens * group + active * (tile - math.gcd(group, tile))) // tile
    pages = jnp.where(real, sequences.page_table[owner, positions // PAGE_SIZE], -1)
    return Arranged(
        page_table=sequences.page_table,
        tiles=QueryTiles(*(column[:most_tiles] for column in tiles[:-1]), size=tiles.size.reshape(1)),
        warpgroups=tile // WGMMA_ROWS,
        total=total,
        places=jnp.where(real[:, None], padding_before(TILE_ROWS)[owner, None], total) + unpadded,
        tile_places=unpadded + padding_before(tile)[owner, None],
        kv_places=jnp.stack([pages, positions % PAGE_SIZE]),
    )


def attend_step(
    heads: Heads, cache: jax.Array, layer: jax.Array, rows: Arranged, scoring: Scoring, chip: Chip
) -> tuple[jax.Array, jax.Array]:
    queries, cache = place_heads(heads, cache, layer, rows.places, rows.kv_places, rows.total)
    return _attend_rows(queries, cache, layer, rows, heads.projected[0].shape[2], scoring, chip), cache


def paged_attention(
    q: jax.Array, cache: jax.Array, layer: jax.Array, sequences: Sequences, scoring: Scoring, chip: Chip = H100
) -> jax.Array:
    tokens, heads, head_size = q.shape
    kv_heads = cache.shape[4] // head_size
    group = heads // kv_heads
    rows = arrange(sequences, q.shape, kv_heads, chip)
    q = lax.optimization_barrier(q)  # A product that XLA fused into the scatter would be summed by single threads.
    by_row = q.reshape(tokens, kv_heads, group, head_size).swapaxes(1, 2).reshape(tokens, group, -1)
    queries = jnp.zeros((rows.total, kv_heads * head_size), q.dtype)
    queries = queries.at[rows.places].set(by_row, mode="drop", unique_indices=True)
    return _attend_rows(queries, cache, layer, rows, head_size, scoring, chip)


def _attend_rows(
    queries: jax.Array, cache: jax.Array, layer: jax.Array, rows: Arranged, head_size: int, scoring: Scoring, chip: Chip
) -> jax.Array:
    (results, log_sums), size = (
        _attend_tiles(queries, cache, layer, rows, head_size, scoring, chip),
        scoring.latent or head_size,
    )
    if len(results) > 1:
        return _merge_splits(results, log_sums, rows, size)
    out = results[0].at[rows.places].get(mode="fill", fill_value=0)
    return out.reshape(*rows.places.shape, -1, size).swapaxes(1, 2).reshape(len(out), -1, size)


def _merge_splits(results: jax.Array, log_sums: jax.Array, rows: Arranged, head_size: int) -> jax.Array:
    (tokens, group), splits, heads = rows.places.shape, len(results), rows.places.shape[1] * log_sums.shape[1]

    def body(block: threads.Block, inputs: Any, _: Any, out: Ref, __: Any) -> None:
        results, log_sums, places, tile_places = inputs
        token, head = div(block.index, heads), rem(block.index, heads)
        kv_head, own = div(head, group), (token, rem(head, group))

        def log_sum(split: Index) -> jax.Array:
            return log_sums[split, kv_head, 0, tile_places[own]]

        def merged(place: jax.Array) -> jax.Array:
            peak = threads.fold(splits, lambda split, peak: jnp.maximum(peak, log_sum(split)), log_sum(0))

            def add(split: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                share, value = jnp.exp(log_sum(split) - peak), results[split, places[own], kv_head * head_size + place]
                return sums[0] + share * value.astype(jnp.float32), sums[1] + share

            return jnp.divide(*threads.fold(splits, add, (jnp.float32(0), jnp.float32(0))))

        def write(place: jax.Array) -> None:
            value = lax.cond(places[own] < rows.total, merged, lambda _: jnp.float32(0), place)
            out[token, head, place] = value.astype(out.dtype)

        block.each(head_size, write)

    out = jax.ShapeDtypeStruct((tokens, heads, head_size), results.dtype)
    inputs = results, log_sums, rows.places, rows.tile_places
    return threads.run(body, "merge_splits", inputs, outputs=out, blocks=tokens * heads, threads=threads.WARPGROUP)[1]


def _attend_tiles(
    queries: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    arranged: Arranged,
    head_size: int,
    scoring: Scoring,
    chip: Chip,
) -> tuple[jax.Array, jax.Array]:
    """Each split's result [splits, rows, G * D] and log-sum-exp [splits, G, parts, rows of full tiles]."""
    half_pages, tiles, group = lax.collapse(cache, 0, 3), arranged.tiles, arranged.places.shape[1]
    scale, window, sinks, latent = scoring
    tiling = Tiling.of(chip, head_size, half_pages.itemsize == 1, arranged.warpgroups, latent)
    tile_rows, block_parts = tiling.row_tiles * WGMMA_ROWS, 1 if tiling.parts_in_team else tiling.parts
    tile_count, kv_heads = len(tiles.lengths), queries.shape[1] // head_size
    page_chunks, least_steps = PAGE_SIZE // tiling.chunk, _LEAST_SPLIT_KEYS // tiling.chunk
    most_steps = arranged.page_table.shape[1] * page_chunks
    if window is not None:
        most_steps = min(most_steps, pl.cdiv(window + tile_rows, tiling.chunk) + 1)
    # The second bound only drops splits that would be empty, so the page table's width never moves a boundary.
    at_once = chip.cores * (2 if tiling.warpgroups == 1 and not latent else 1)
    splits = min(max(at_once // (tile_count * kv_heads * block_parts), 1), pl.cdiv(most_steps, least_steps))
    if sinks is not None:  # Only the first split has them.
        sinks = sinks_by_row(sinks * LOG2_E, kv_heads, 1 + pl.cdiv(WGMMA_ROWS, group))
        sinks = jnp.stack([sinks, jnp.full_like(sinks, MASKED)])

    def body(inputs: Any, out_ref: Ref, sums_ref: Ref, *scratch: Ref) -> None:
        queries_ref, cache_ref, layer_ref, pages_ref, tiles, sinks_ref = inputs
        # Late tiles of a prefill see the most keys, so they start first.
        tile, split = tile_count - 1 - lax.axis_index("tile"), lax.axis_index("split")
        warpgroup = own_warpgroup(scratch[-1])
        head_part, own = (warpgroup, 0) if tiling.parts_in_team else (lax.axis_index("head_part"), warpgroup)
        head, part = div(head_part, tiling.parts), rem(head_part, tiling.parts)
        head_span, part_span = span(head, head_size), span(head_part, tiling.part_size)
        length, skipped = tiles.lengths[tile], own * WGMMA_ROWS

        @pl.when(length > 0)
        def _() -> None:
            sequence, first_row = tiles.sequences[tile], tiles.first_positions[tile]
            first_position, last_position = div(first_row, group), div(first_row + length - 1, group)
            begin = 0 if window is None else div(jnp.maximum(first_position - window + 1, 0), tiling.chunk)
            end = div(last_position, tiling.chunk) + 1
            share = jnp.maximum(div(end - begin + splits - 1, splits), least_steps)
            begin += split * share

            def chunk(step: jax.Array) -> list[Ref]:
                page = layer_ref[0] * cache.shape[1] + pages_ref[sequence, div(begin + step, page_chunks)]
                keys, columns = span(rem(begin + step, page_chunks), tiling.chunk), (head_span, part_span)
                return [cache_ref.at[cache.shape[2] * page + row, keys, columns[row]] for row in range(cache.shape[2])]

            def mask(step: jax.Array, scores: jax.Array) -> jax.Array:
                first_key = (begin + step) * tiling.chunk
                at_edge = first_key + tiling.chunk - 1 > first_position
                if window is not None:
                    at_edge |= first_key <= last_position - window

                def hide() -> jax.Array:
                    distance = (
                        indices(scores, 0) - indices(scores, 1) * group + (first_row + skipped - first_key * group)
                    )
                    visible = distance >= 0 if window is None else (distance >= 0) & (distance < window * group)
                    return jnp.where(visible, scores, MASKED)

                return lax.cond(at_edge, hide, lambda: scores)

            rows = pl.ds(
                div(tiles.first_tokens[tile] + skipped, TILE_ROWS) * TILE_ROWS, WGMMA_ROWS
            )  # Shows it is aligned.
            steps = jnp.clip(end - begin, 0, share)
            in_rows = pl.ds(rem(first_row + skipped, group), WGMMA_ROWS)
            own_sinks = None if sinks is None else sinks_ref.at[jnp.minimum(split, 1), head, in_rows]
            result, log_sums = attend(
                tiling, queries_ref.at[rows, head_span], steps, chunk, mask, scratch, scale, own_sinks, part
            )
            if splits > 1:
                sums_ref[split, head, part, span(tile * arranged.warpgroups + own, WGMMA_ROWS)] = log_sums
            # Rows past the tile's length belong to other sequences.
            real = jnp.clip(length - skipped, 0, WGMMA_ROWS)
            spent = scratch[0].at[own, :, part_span] if tiling.parts_in_team else scratch[0].at[own]
            store_rows(chip, [result], [spent], [out_ref.at[split, rows, part_span]], real)

    out_type = (
        jax.ShapeDtypeStruct((splits, len(queries), kv_heads * (latent or head_size)), queries.dtype),
        jax.ShapeDtypeStruct((splits, kv_heads, tiling.parts, tile_count * tile_rows), jnp.float32),
    )
    grid = {"tile": tile_count, "split": splits, "head_part": kv_heads * block_parts}
    kernel = launch(body, "paged_attention", grid, out_type, tiling.scratch(), tiling.warpgroups)
    return kernel((queries, half_pages, jnp.atleast_1d(layer), arranged.page_table, tiles, sinks))
