"""Each token's rows from so many tokens before it, or zeros where its sequence had not begun. XLA computes it.

A *block* holds a sequence's last rows in float32, as many as the greatest distance, with the oldest first.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..numerics import put_rows
from ..paged_attention.sequences import Sequences, locate_tokens, segment_starts

__all__: list[str] = []


def step(
    x: jax.Array, cache: jax.Array, layer: jax.Array, sequences: Sequences, distances: Sequence[int]
) -> tuple[jax.Array, jax.Array]:
    """[T, distances, W] from `x` [T, W], and `cache` [L, blocks, 1, depth, W] after these tokens.

    The table of `sequences` is that of `delta_rule.arrange`.
    """
    (_, count, _, depth, width), table = cache.shape, sequences.page_table
    blocks, starts = cache.reshape(-1, depth, width), sequences.kv_lengths - jnp.diff(sequences.query_starts)
    rows = jnp.concatenate([x, blocks[layer * count + table[:, 0]].reshape(-1, width)], dtype=cache.dtype)
    rows = jax.lax.optimization_barrier(rows)  # Or XLA would copy the cache, to read these after it is written.

    def at(sequence: jax.Array, position: jax.Array) -> jax.Array:
        offset = position - starts[sequence]
        first = jnp.where(offset < 0, len(x) + (sequence + 1) * depth, sequences.query_starts[sequence])
        return jnp.where((position >= 0)[..., None], rows.at[first + offset].get(mode="clip"), 0)

    owners, positions, _ = locate_tokens(sequences, len(x))
    out = at(owners[:, None], positions[:, None] - np.array(distances, np.int32))
    ends = table[:, 1::2]
    kept = at(jnp.arange(len(table))[:, None, None], ends[..., None] - depth + jnp.arange(depth))
    targets = jnp.where(ends > starts[:, None], layer * count + table[:, 2::2], len(blocks))
    return out.astype(x.dtype), put_rows(cache, targets.ravel(), kept.reshape(-1, depth, width))


def over_segments(x: jax.Array, segments: jax.Array, distances: Sequence[int]) -> jax.Array:
    """For tokens in which each run of equal `segments` [T] is a sequence. JAX can differentiate it."""
    positions = (jnp.arange(len(x)) - segment_starts(segments))[:, None]
    return jnp.stack([jnp.where(positions >= distance, jnp.roll(x, distance, 0), 0) for distance in distances], 1)
