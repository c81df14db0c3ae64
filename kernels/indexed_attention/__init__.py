"""Attention to the tokens that an indexer selects (Qwen Sparse Attention).

A sequence is cut into *groups* of a few tokens. A whole group has one index key, made from the mean of its tokens'. A
query scores each whole group up to its own position, and attends to the best of them and to the unfinished one.

The cache is [L, N, 1, P, W]. A token's row holds its keys, its values and its index key. The last token of a group
holds the group's index key in the place of its own, which nothing needs again.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..backend import Backend
from ..norms import Heads
from ..numerics import einsum
from ..online_softmax import MASKED, rows_by_kv_head, rows_by_token
from ..paged_attention import as_cached, write_kv
from ..paged_attention.sequences import Sequences, locate_tokens, segment_starts
from .rows import Queries, Rows, Sizes
from .selection import Index, in_tiles, select

__all__: list[str] = []

_TRAINING_TILE = 128  # Queries.


def unsupported(sizes: Sizes, dtype: DTypeLike, backend: Backend) -> str | None:
    """Why the back end cannot serve heads of these sizes, or None if it can."""
    return backend.unsupported(__name__, sizes, dtype)


def step(
    inputs: tuple[Heads, Index],
    cache: jax.Array,
    layer: jax.Array,
    sequences: Sequences,
    sizes: Sizes,
    scale: float,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """The outputs [T, Q, D], and the cache with these tokens in it."""
    (q, k, v), index, group = inputs[0].finished(), inputs[1], sizes.group
    sizes = sizes._replace(heads=q.shape[1], kv_heads=k.shape[1])  # A mesh may divide them.
    owners, positions, _ = locate_tokens(sequences, len(q))
    rows = Rows.of(cache, layer, sequences.page_table)
    of_group = index.group_keys(_latest_keys(as_cached(index.keys, cache), rows, sequences, sizes))
    index_keys = jnp.where((positions % group == group - 1)[:, None], of_group, index.keys)
    row = jnp.concatenate([x.reshape(len(q), -1) for x in (k, v, index_keys)], 1)
    cache = write_kv(cache, layer, [row], sequences)
    rows = Rows.of(cache, layer, sequences.page_table)
    return attend(Queries(q, index.queries, owners, positions), rows, sizes, scale, backend), cache


def _latest_keys(keys: jax.Array, rows: Rows, sequences: Sequences, sizes: Sizes) -> jax.Array:
    """float32 [T, group, d] the index keys of the group that would end at each token, given the step's `keys` [T, d].

    `rows` does not hold those yet, since XLA would copy a cache that it read between two writes.
    """
    owners, positions, real = locate_tokens(sequences, len(keys))
    tokens, back = jnp.arange(len(keys)), jnp.arange(sizes.group)
    before = (positions[:, None] - back).clip(0)
    if rows.page_tokens % sizes.group:  # It may begin in a shared page, which another sequence fills in this step.
        found = rows.find(owners, before)
        sources = jnp.where(real & (found[..., None] == found[:, 0]), tokens, -1).max(-1)
        in_step = sources >= 0
    else:
        sources = tokens[:, None] - back
        in_step = sources >= sequences.query_starts[owners, None]
    own = keys.astype(jnp.float32)[sources.clip(0)]
    return jnp.where(in_step[..., None], own, rows.read(owners, before, sizes.of_index))


def attend(queries: Queries, rows: Rows, sizes: Sizes, scale: float, backend: Backend) -> jax.Array:
    """[T, Q, D] from `rows` that already hold the queries' own tokens. Of groups with equal scores, the first win."""
    with jax.named_scope("indexed_attention"):
        return backend.module(__name__).attend(queries, rows, sizes, scale, **backend.options(__name__))


def over_segments(inputs: tuple[Heads, Index], segments: jax.Array, sizes: Sizes, scale: float) -> jax.Array:
    """For tokens in which each run of equal `segments` [T] is a sequence. The selection has no gradient.

    XLA computes it. A query scores every token, under a mask, since the gradient of a gather would be a scatter.
    Tokens that are too few to exceed the budget need no selection.
    """
    (q, k, v), index, tokens = inputs[0].finished(), lax.stop_gradient(inputs[1]), jnp.arange(len(segments))
    of_group = index.group_keys(index.keys[(tokens[:, None] - jnp.arange(sizes.group)).clip(0)])
    groups = len(tokens) // sizes.group

    def selected(index_queries: jax.Array, starts: jax.Array, own: jax.Array) -> jax.Array:
        """[queries, T]"""
        positions, rows = (own - starts)[:, 0], jnp.arange(len(own))[:, None]
        chosen = select(sizes, index_queries, positions, lambda x: of_group.at[starts + x].get(mode="clip"), groups)
        is_chosen = jnp.zeros((len(own), groups + 1), bool).at[rows, chosen].set(True, mode="drop")
        return is_chosen[rows, (tokens - starts).clip(0) // sizes.group]

    @jax.checkpoint
    def attend_tile(q: jax.Array, index_queries: jax.Array, starts: jax.Array, own: jax.Array) -> jax.Array:
        starts, own = starts[:, None], own[:, None]
        visible = (starts <= tokens) & (tokens <= own)
        if groups > sizes.budget:
            visible &= selected(index_queries, starts, own)
        scores = einsum("gqd,ngd->gqn", rows_by_kv_head(q, k.shape[1]), k) * scale
        weights = jax.nn.softmax(jnp.where(visible.repeat(q.shape[1] // k.shape[1], 0), scores, MASKED))
        return rows_by_token(einsum("gqn,ngd->gqd", weights.astype(v.dtype), v), len(q)).astype(q.dtype)

    return in_tiles(attend_tile, _TRAINING_TILE, q, index.queries, segment_starts(segments), tokens)
