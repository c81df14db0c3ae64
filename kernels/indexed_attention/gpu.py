"""Indexed attention on a GPU. A thread block gathers one query's keys and values, for one key/value head.

When the queries are too few to fill the GPU, each one's keys are split among several blocks, and XLA merges them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ..chips import Chip
from ..gpu import attention
from ..gpu.attention import Tiling, indices, store_rows
from ..gpu.common import TILE_ROWS, WGMMA_ROWS, Ref, div, launch, rem, round_up, span
from ..online_softmax import MASKED
from . import gpu_selection
from .rows import Queries, Rows, Sizes
from .selection import in_tiles

_MOST_QUERIES, _MOST_SCORES = 256, 2**23  # At a time.
_LEAST_SPLIT_KEYS = 256
_WIDEST_HEAD = 256  # That `attend` takes in one part.


def unsupported(sizes: Sizes, dtype: DTypeLike) -> str | None:
    size, sharers = sizes.index_size, sizes.heads // sizes.kv_heads
    if size not in gpu_selection.INDEX_SIZES or sizes.index_heads > gpu_selection.MOST_INDEX_HEADS:
        return f"the indexer has {sizes.index_heads} heads of {size}"
    if sizes.head_size > _WIDEST_HEAD or sharers > WGMMA_ROWS:
        return f"indexed attention has {sharers} heads of {sizes.head_size} for each key"
    return attention.unsupported(sizes.heads, sizes.kv_heads, sizes.head_size, dtype)


def attend(queries: Queries, rows: Rows, sizes: Sizes, scale: float, chip: Chip) -> jax.Array:
    tile = min(max(_MOST_SCORES // gpu_selection.most_groups(rows, sizes), 1), _MOST_QUERIES)
    return in_tiles(lambda *own: _attend_tile(Queries(*own), rows, sizes, scale, chip), tile, *queries)


def _attend_tile(queries: Queries, rows: Rows, sizes: Sizes, scale: float, chip: Chip) -> jax.Array:
    """An *item* is the query heads that share a key/value head. Each starts at a multiple of 8 rows, as TMA needs."""
    tiling = Tiling.of(chip, sizes.head_size, rows.values.dtype.itemsize == 1)
    items, sharers = len(queries.heads) * sizes.kv_heads, sizes.heads // sizes.kv_heads
    height, most_steps = round_up(sharers, TILE_ROWS), pl.cdiv((sizes.budget + 1) * sizes.group - 1, tiling.chunk)
    share = max(pl.cdiv(most_steps, max(chip.cores // items, 1)), _LEAST_SPLIT_KEYS // tiling.chunk)
    splits = pl.cdiv(most_steps, share)

    def body(inputs: Any, out_ref: Ref, sums_ref: Ref, *scratch: Ref) -> None:
        heads, values, listed, positions = inputs
        item, split = lax.axis_index("item"), lax.axis_index("split")
        token, head, first = div(item, sizes.kv_heads), rem(item, sizes.kv_heads), split * share
        keys, own = gpu_selection.count_keys(positions[token], sizes), pl.ds(item * height, WGMMA_ROWS)

        def chunk(_: jax.Array) -> list[Ref]:
            return [values.at[:, span(head + before, sizes.head_size)] for before in (0, sizes.kv_heads)]

        def mask(step: jax.Array, scores: jax.Array) -> jax.Array:
            return jnp.where(indices(scores, 1) < keys - (first + step) * tiling.chunk, scores, MASKED)

        def picks(step: jax.Array) -> Ref:
            return listed.at[token, span(first + step, tiling.chunk)]

        steps = jnp.clip(div(keys + tiling.chunk - 1, tiling.chunk) - first, 0, share)
        result, log_sums = attention.attend(tiling, heads.at[own], steps, chunk, mask, scratch, scale, picks=picks)
        if splits > 1:
            sums_ref[split, item] = log_sums
        store_rows(chip, [result], [scratch[0].at[0]], [out_ref.at[split, span(item, height)]], height)

    # A block reads on into the next items' rows, and drops their results.
    heads = queries.heads.reshape(items, sharers, -1)
    heads = lax.collapse(jnp.pad(heads, ((0, WGMMA_ROWS // height), (0, height - sharers), (0, 0))), 0, 2)
    out_type = (
        jax.ShapeDtypeStruct((splits, items * height, sizes.head_size), heads.dtype),
        jax.ShapeDtypeStruct((splits, items, WGMMA_ROWS), jnp.float32),
    )
    kernel = launch(body, "indexed_attention", {"item": items, "split": splits}, out_type, tiling.scratch())
    listed = gpu_selection.list_rows(queries, rows, sizes, most_steps * tiling.chunk, chip)
    results, log_sums = kernel((heads, rows.values, listed, queries.positions))
    results = results.reshape(splits, items, height, -1)[:, :, :sharers]
    if splits > 1:
        results = (jax.nn.softmax(log_sums[..., :sharers, None], 0) * results).sum(0).astype(heads.dtype)
    return results.reshape(queries.heads.shape)
