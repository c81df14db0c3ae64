"""Dispatch and combine: (token, choice) pairs to blocks of rows that each belong to one expert, and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..plans import count_blocks


class Groups(NamedTuple):
    """Where each (token, choice) pair is computed. It depends on the routing alone, never on what is resident.

    An expert's blocks are adjacent, in order of expert, and unused blocks come last.
    """

    sizes: jax.Array  # [E] rows of each expert.
    block_experts: jax.Array  # [B] the expert of each block; E for an unused one.
    row_tokens: jax.Array  # [B, M] the token in each row; T for padding.
    pair_rows: jax.Array  # [T, K] the flat row of each pair; B * M for a pair that goes to no expert.


class Mixing(NamedTuple):
    """The experts' arithmetic for some tokens, as a function of weights and a table that a store supplies."""

    compute: Callable[[Any, jax.Array, Any], Any]  # (weights, table, results) -> results with the table's experts too.
    results: Any  # What `compute` starts from.
    finish: Callable[[Any], jax.Array]  # From the results for every expert to the tokens' mixtures [T, H].


def group_by_expert(expert_ids: jax.Array, experts: int, block_rows: int) -> Groups:
    """Groups the pairs of `expert_ids` [T, K]. The id `experts` marks a pair to leave out, such as a padding token."""
    tokens, top_k = expert_ids.shape
    pairs = tokens * top_k
    blocks = count_blocks(pairs, experts, block_rows)
    ids = expert_ids.reshape(pairs)

    sizes = (ids[:, None] == jnp.arange(experts)).sum(0, dtype=jnp.int32)
    block_counts = (sizes + block_rows - 1) // block_rows
    block_ends = jnp.cumsum(block_counts)
    padding_before = (block_ends - block_counts) * block_rows - (jnp.cumsum(sizes) - sizes)

    sorted_ids, order = jax.lax.sort_key_val(ids, jnp.arange(pairs, dtype=jnp.int32))
    rows = jnp.arange(pairs) + padding_before.at[sorted_ids].get(mode="clip")
    rows = jnp.where(sorted_ids < experts, rows, blocks * block_rows)
    row_tokens = jnp.full(blocks * block_rows, tokens, jnp.int32).at[rows].set(order // top_k, mode="drop")
    return Groups(
        sizes=sizes,
        block_experts=(jnp.arange(blocks)[:, None] >= block_ends).sum(1, dtype=jnp.int32),
        row_tokens=row_tokens.reshape(blocks, block_rows),
        pair_rows=jnp.zeros(pairs, jnp.int32).at[order].set(rows, unique_indices=True).reshape(tokens, top_k),
    )


def dispatch(x: jax.Array, groups: Groups) -> jax.Array:
    """[T, H] to [B, M, H], with zeros in padding rows."""
    return x.at[groups.row_tokens].get(mode="fill", fill_value=0)


def combine(rows: jax.Array, gates: jax.Array, groups: Groups) -> jax.Array:
    """[B, M, H] to [T, H]: each token's rows, weighted by `gates` [T, K] and summed in routing order in float32."""
    flat = rows.reshape(-1, rows.shape[-1])
    total = jnp.zeros((gates.shape[0], flat.shape[1]), jnp.float32)
    for choice in range(gates.shape[1]):
        own = groups.pair_rows[:, choice]  # With mode="fill", a GPU's prefill would take a launch for each mask.
        chosen = jnp.where(own[:, None] < len(flat), flat.at[own].get(mode="clip"), 0)
        total += chosen.astype(jnp.float32) * gates[:, choice, None]
    return total.astype(rows.dtype)
