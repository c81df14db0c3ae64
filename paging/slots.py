"""Which expert is in which slot, and who is evicted. Index arithmetic only: no weight is touched here.

A layer's slots are numbered from zero here. Its `owners` [E] lists the expert in each, or -1 for an empty one;
entries from the layer's quota on stay -1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .policies.base import Usage


class SlotCache(NamedTuple):
    """The part of a paged store that a step changes. It travels whole in the carry of the scan over layers."""

    slots: jax.Array  # [S, 3, F, H]
    owners: jax.Array  # [L, E]
    quotas: jax.Array  # [L] A layer's slots follow those of the layer before.
    policy_state: Any  # With a leading axis L.

    def first_slot(self, layer: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(len(self.quotas)) < layer, self.quotas, 0).sum()

    def layer_state(self, layer: jax.Array) -> Any:
        """One layer's part of `policy_state`."""
        return jax.tree.map(lambda part: part[layer], self.policy_state)

    def with_layer_state(self, layer: jax.Array, state: Any) -> "SlotCache":
        return self._replace(
            policy_state=jax.tree.map(lambda whole, part: whole.at[layer].set(part), self.policy_state, state)
        )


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
    return lax.platform_dependent(
        cpu=lambda: jnp.full_like(index, -1).at[owners].max(index, mode="drop", wrap_negative_indices=False),
        default=lambda: jnp.where(owners == index[:, None], index, -1).max(1),  # It fuses, where a scatter would not.
    )


def plan_wave(owners: jax.Array, quota: jax.Array, pending: jax.Array, priority: jax.Array, most: jax.Array) -> Wave:
    """Gives slots to as many of the `pending` [E] experts as `quota` allows, with no more than `most` copies.

    A pending expert is never evicted, so over a step's waves each is copied at most once. When the misses do not all
    fit, those of highest `priority` come last, and so stay.
    """
    index = jnp.arange(len(owners), dtype=jnp.int32)
    priority = jnp.nan_to_num(priority.astype(jnp.float32))  # Whatever a policy says, it sorts between the infinities.
    missing = pending & (slot_table(owners) < 0)
    evictable = (index < quota) & ((owners < 0) | ~pending[owners])
    worth = jnp.where(owners < 0, -jnp.inf, priority[owners])
    keys = jnp.stack([jnp.where(missing, priority, jnp.inf), jnp.where(evictable, worth, jnp.inf)])
    incoming, victims = jnp.argsort(keys, stable=True).astype(jnp.int32)
    copies = jnp.minimum(missing.sum(dtype=jnp.int32), evictable.sum(dtype=jnp.int32)).clip(max=most)
    owners = owners.at[jnp.where(index < copies, victims, len(owners))].set(incoming, mode="drop")
    return Wave(owners, jnp.where(pending, slot_table(owners), -1), incoming, victims, copies)


def count_waves(usage: Usage, least_quota: int) -> int:
    """The most that a step of this shape can take."""
    full = -(-min(len(usage.sizes), usage.expert_ids.size) // least_quota)
    return full + (full > 1)


def run_waves[C](
    owners: jax.Array,
    quota: jax.Array,
    least_quota: int,
    usage: Usage,
    priority: Callable[[], jax.Array],
    visit: Callable[[Wave, C], C],
    carry: C,
    *,
    branch: bool,
) -> tuple[C, jax.Array, jax.Array]:
    """Folds `visit` over waves that hold each expert of `usage` once. Returns that, the owners and the misses.

    With `branch`, a step without a miss asks for no `priority` and plans nothing, and no wave is empty. Without it the
    control flow is fixed, since a GPU's branches wait for the host; an empty wave copies and computes nothing.
    """
    needed = usage.sizes > 0
    misses = (needed & (slot_table(owners) < 0)).sum(dtype=jnp.int32)
    # A step that needs more experts than it has slots would flush them if each wave filled them all. So it spreads its
    # misses evenly, with one wave to spare: they pass through the slots of least worth, and the others stay.
    full_waves = -(-needed.sum(dtype=jnp.int32) // quota)
    most = -(-misses // jnp.maximum(full_waves, 1))
    waves = count_waves(usage, least_quota)
    known = None if branch else priority()

    def plan(owners: jax.Array, pending: jax.Array) -> Wave:
        return plan_wave(owners, quota, pending, priority() if known is None else known, most)

    def all_hits(owners: jax.Array, pending: jax.Array) -> Wave:
        nothing = jnp.zeros_like(owners)
        return Wave(owners, jnp.where(pending, slot_table(owners), -1), nothing, nothing, jnp.int32(0))

    def run_wave(state: tuple[C, jax.Array, jax.Array]) -> tuple[C, jax.Array, jax.Array]:
        carry, owners, pending = state
        wave = lax.cond(misses > 0, plan, all_hits, owners, pending) if branch else plan(owners, pending)
        return visit(wave, carry), wave.owners, pending & (wave.table < 0)

    state: Any = carry, owners, needed
    if waves == 1:
        state = run_wave(state)
    elif branch:
        state = lax.while_loop(lambda state: state[2].any(), run_wave, state)
    else:
        state = lax.fori_loop(0, waves, lambda _, state: run_wave(state), state)
    return state[0], state[1], misses
