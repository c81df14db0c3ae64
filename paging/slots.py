"""Which expert is in which slot, and who is evicted. Index arithmetic only: no weight is touched here.

A layer's slots are numbered from zero here. Its `owners` [E] lists the expert in each, or -1 for an empty one;
entries from the layer's quota on stay -1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Wave(NamedTuple):
    """One round of copying and computing."""

    owners: jax.Array  # [E] after the copies.
    table: jax.Array  # [E] the slot of each expert to compute now; -1 for the others.
    incoming: jax.Array  # [E] the first `copies` are the experts to copy...
    victims: jax.Array  # [E] ...and these are their slots.
    copies: jax.Array  # []


def slot_table(owners: jax.Array) -> jax.Array:
    """Each expert's slot, or -1."""
    index = jnp.arange(len(owners), dtype=jnp.int32)
    return jnp.where(owners == index[:, None], index, -1).max(1)


def plan_wave(owners: jax.Array, quota: jax.Array, pending: jax.Array, priority: jax.Array) -> Wave:
    """Gives slots to as many of the `pending` [E] experts as `quota` allows.

    A pending expert is never evicted, so over a step's waves each is copied at most once. When the misses do not all
    fit, those of highest `priority` come last, and so stay.
    """
    index = jnp.arange(len(owners), dtype=jnp.int32)
    missing = pending & (slot_table(owners) < 0)
    evictable = (index < quota) & ((owners < 0) | ~pending[owners])
    worth = jnp.where(owners < 0, -jnp.inf, priority[owners])
    keys = jnp.stack([jnp.where(missing, priority, jnp.inf), jnp.where(evictable, worth, jnp.inf)])
    incoming, victims = jnp.argsort(keys, stable=True).astype(jnp.int32)
    copies = jnp.minimum(missing.sum(dtype=jnp.int32), evictable.sum(dtype=jnp.int32))
    owners = owners.at[jnp.where(index < copies, victims, len(owners))].set(incoming, mode="drop")
    return Wave(owners, jnp.where(pending, slot_table(owners), -1), incoming, victims, copies)
