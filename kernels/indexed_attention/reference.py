"""Indexed attention at its plainest: one query after another scores every token of its sequence, under a mask."""

import jax
import jax.numpy as jnp
from jax import lax

from ..numerics import einsum
from ..online_softmax import MASKED
from .rows import Queries, Rows, Sizes


def attend(queries: Queries, rows: Rows, sizes: Sizes, scale: float) -> jax.Array:
    places = jnp.arange(rows.pages.shape[1] * rows.page_tokens)
    groups, ends = places // sizes.group, places[sizes.group - 1 :: sizes.group]

    def attend_one(own: Queries) -> jax.Array:
        index_keys = rows.read(own.owners[None], ends[None], sizes.of_index)[0]
        scores = jax.nn.relu(einsum("hd,nd->hn", own.index_heads.astype(jnp.float32), index_keys)).sum(0)
        best = jnp.argsort(jnp.where(ends <= own.positions, -scores, 1), stable=True)[: sizes.budget]
        chosen = jnp.zeros(len(ends) + 1, bool).at[best].set(True).at[(own.positions + 1) // sizes.group].set(True)
        kv = rows.read(own.owners[None], places[None], sizes.of_kv).reshape(len(places), 2, sizes.kv_heads, -1)
        q = own.heads.astype(jnp.float32).reshape(sizes.kv_heads, -1, sizes.head_size) * scale
        logits = jnp.where(chosen[groups] & (places <= own.positions), einsum("gqd,ngd->gqn", q, kv[:, 0]), MASKED)
        return einsum("gqn,ngd->gqd", jax.nn.softmax(logits), kv[:, 1]).reshape(own.heads.shape)

    return lax.map(attend_one, queries).astype(queries.heads.dtype)
