"""The sequences of a flat ragged batch, and tiles of their queries."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Sequences(NamedTuple):
    """Sequence r owns tokens `query_starts[r]` up to `query_starts[r + 1]`, which are its last ones.

    A sequence may have no query. Tokens from `query_starts[-1]` on are padding.
    """

    query_starts: jax.Array  # [R + 1]
    kv_lengths: jax.Array  # [R] tokens in the cache, this step's included.
    # [R, pages] the page that holds positions i * P onward. Every entry is a valid page, but entries past the end of
    # the sequence, or wholly before the window of its first query, may be any page.
    page_table: jax.Array


class Scoring(NamedTuple):
    """The options of `paged_attention`."""

    scale: float
    window: int | None
    sinks: jax.Array | None = None
    latent: int | None = None


class QueryTiles(NamedTuple):
    """Runs of consecutive queries that each belong to one sequence. Tiles from `size` on have no query."""

    sequences: jax.Array  # [tiles]
    first_tokens: jax.Array  # [tiles] index in the batch of the tile's first query.
    first_positions: jax.Array  # [tiles] position of that query in its sequence.
    lengths: jax.Array  # [tiles] queries in the tile.
    size: jax.Array  # []


def query_tiles(sequences: Sequences, tokens: int, tile: int, chosen: jax.Array | None = None) -> QueryTiles:
    """Cuts the queries of each sequence, or of those `chosen` [R], into tiles of at most `tile`."""
    query_lengths = jnp.diff(sequences.query_starts)
    counts = (query_lengths + tile - 1) // tile
    if chosen is not None:
        counts = jnp.where(chosen, counts, 0)
    ends = jnp.cumsum(counts)
    active = min(len(counts), tokens)
    index = jnp.arange(active + (tokens - active) // tile, dtype=jnp.int32)
    live = index < ends[-1]
    owner = jnp.where(live, (index[:, None] >= ends).sum(1, dtype=jnp.int32), 0)
    offset = (index - (ends - counts)[owner]) * tile
    return QueryTiles(
        sequences=owner,
        first_tokens=jnp.where(live, sequences.query_starts[owner] + offset, 0),
        first_positions=jnp.where(live, (sequences.kv_lengths - query_lengths)[owner] + offset, 0),
        lengths=jnp.where(live, jnp.minimum(query_lengths[owner] - offset, tile), 0),
        size=ends[-1],
    )


def locate_tokens(sequences: Sequences, tokens: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each token of the batch: its sequence, its position there, and whether it is real. Padding gets zeros."""
    index = jnp.arange(tokens, dtype=jnp.int32)
    real = index < sequences.query_starts[-1]
    owner = jnp.where(real, (index[:, None] >= sequences.query_starts[1:]).sum(1, dtype=jnp.int32), 0)
    positions = sequences.kv_lengths[owner] - (sequences.query_starts[owner + 1] - index)
    return owner, jnp.where(real, positions, 0), real


def segment_starts(segments: jax.Array) -> jax.Array:
    """For each token, the first of its run of equal `segments` [T]."""
    return jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1), jnp.arange(len(segments)), 0))
