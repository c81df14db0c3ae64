"""`slots.run_waves` as a GPU kernel, which plans all of a layer's waves before the first is run.

A wave is one *turn* of copying and computing, unless it is *halved*. A wave mostly refills the slots of the one before,
so the two cannot overlap. Halves can: from the second turn of halves on, none fills a slot that the one before reads.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ...kernels.gpu import threads
from ...kernels.gpu.common import Index, Ref, div
from ...kernels.gpu.threads import Block, count_if, floats, integers, rank
from ...kernels.miss_copy import Copies
from ...kernels.work import Work
from ..policies.base import Policy, Usage
from ..slots import SlotCache, count_waves
from .policies import in_kernel

_LARGEST = float(jnp.finfo(jnp.float32).max)
_PENDING = -1


class Waves(NamedTuple):
    """The items of all turns. In the place of its size, each list has where every turn begins, and its end."""

    copies: Copies  # With one more turn, which is empty.
    work: Work
    origins: jax.Array  # [B] where the pool has the expert of each item of the work.
    first_wave: jax.Array  # [3] where its hits begin, where its misses do, and its end.
    misses: jax.Array


class _Layer(NamedTuple):
    """In shared memory. Slots are numbered as in `slots.py`."""

    owners: Ref  # [E]
    table: Ref  # [E] each expert's slot, or -1.
    turns: Ref  # [E] that compute each expert: `_PENDING` until planned, and their count if it is not needed...
    homes: Ref  # [E] ...and its slot at that time.
    priority: Ref  # [E]
    keys: Ref  # [2, E] of the experts to copy and of the slots to fill...
    order: Ref  # [2, E] ...and both in ascending order of those.
    places: Ref  # [B] 0 for a hit's block, and otherwise 1 more than its turn.


def plan_waves(
    cache: SlotCache, layer: jax.Array, usage: Usage, work: Work, policy: Policy, least_quota: int, halved: bool
) -> tuple[Waves, SlotCache]:
    """For the `work` that `routing.route` lists. The cache is as the waves will leave it, but for its slots.

    The first wave is never `halved`.
    """
    experts, blocks, form, given = len(usage.sizes), len(work.blocks), in_kernel(policy), None
    waves, parts = count_waves(usage, least_quota), 1 + halved
    turns = 1 + parts * (waves - 1)
    if form is None:
        state = policy.observe(cache.layer_state(layer), usage)
        cache, given = cache.with_layer_state(layer, state), policy.priority(state).astype(jnp.float32)

    def body(block: Block, inputs: Any, updated: Any, out: Waves, shared: Any) -> None:
        (layer, quotas, usage, work, given), (owners, state), (own, memory) = inputs, updated, shared
        layer = layer[0]
        first_slot = block.total(quotas.shape[0], lambda other: jnp.where(other < layer, quotas[other], 0))

        def read(index: jax.Array) -> None:
            own.owners[index], own.table[index], own.homes[index] = owners[layer, index], jnp.int32(-1), jnp.int32(0)
            own.turns[index] = jnp.where(usage.sizes[index] > 0, jnp.int32(_PENDING), turns)

        def enter_owner(slot: jax.Array) -> None:
            pl.when(own.owners[slot] >= 0)(lambda: own.table.__setitem__(own.owners[slot], slot))

        block.each(experts, read)
        block.each(experts, enter_owner)
        needed, misses = block.total(experts, lambda e: _ones(own.turns[e] == _PENDING, _is_missing(own, e)))
        most = div(misses + (full := jnp.maximum(div(needed + quotas[layer] - 1, quotas[layer]), 1)) - 1, full)
        if form is None:
            own = own._replace(priority=given)
        else:
            form.observe(policy, block, state, layer, memory, usage)
            pl.when(misses > 0)(partial(form.prioritise, policy, block, state, layer, memory, own.priority))

        def take_hit(expert: jax.Array) -> None:
            @pl.when((own.turns[expert] == _PENDING) & (own.table[expert] >= 0))
            def _() -> None:
                own.turns[expert], own.homes[expert] = jnp.int32(0), own.table[expert]

        def plan_wave(wave: jax.Array, done: jax.Array) -> jax.Array:
            last, copies = parts * wave, _choose(block, own, quotas[layer], most)
            early = _halve(block, own, copies, wave) if halved else 0  # The copies that come a turn before the last.

            def replace(index: jax.Array) -> None:
                @pl.when(index < copies)
                def _() -> None:
                    expert, slot = own.order[0, index], own.order[1, index]
                    evicted, place = own.owners[slot], _rank(own, 0, index) if halved else index
                    pl.when(evicted >= 0)(lambda: own.table.__setitem__(evicted, jnp.int32(-1)))
                    own.owners[slot], own.table[expert], own.homes[expert] = expert, slot, slot
                    own.turns[expert] = jnp.where(place < early, last - 1, last)
                    out.copies.sources[done + place] = layer * experts + expert
                    out.copies.targets[done + place] = first_slot + slot

                @pl.when(index == 0)
                def _() -> None:
                    out.copies.size[last], out.copies.size[last + 1] = done + early, done + copies

            block.each(experts, replace)
            pl.when(wave == 0)(lambda: block.each(experts, take_hit))
            return done + copies

        def find_turn(index: jax.Array) -> None:
            expert = work.slots[index] - layer * experts
            is_hit = (own.turns[expert] == 0) & (owners[layer, own.homes[expert]] == expert)
            own.places[index] = jnp.where(index < work.size[0], jnp.where(is_hit, 0, own.turns[expert] + 1), turns + 1)

        def list_block(index: jax.Array) -> None:
            place = rank(index, blocks, own.places.__getitem__)
            out.work.blocks[place], out.origins[place] = work.blocks[index], work.slots[index]
            out.work.slots[place] = first_slot + own.homes[work.slots[index] - layer * experts]

        def find_end(turn: jax.Array) -> None:
            end = count_if(blocks, lambda index: own.places[index] <= turn)
            out.work.size[turn] = jnp.where(turn > 0, end, 0)
            pl.when(turn < 2)(lambda: out.first_wave.__setitem__(turn + 1, end))

            @pl.when(turn == 0)
            def _() -> None:
                out.copies.size[turns + 1], out.first_wave[0], out.misses[0] = misses, jnp.int32(0), misses

        lax.fori_loop(0, waves, plan_wave, jnp.int32(0))
        block.each(blocks, find_turn)
        block.each(blocks, list_block)
        block.each(turns + 1, find_end)
        block.each(experts, lambda slot: owners.__setitem__((layer, slot), own.owners[slot]))

    by_expert, by_block = integers(experts), integers(blocks)
    own = _Layer(*[by_expert] * 4, floats(experts), floats(2, experts), integers(2, experts), by_block)  # pyright: ignore[reportCallIssue]
    lists = Copies(by_expert, by_expert, integers(turns + 2)), Work(by_block, by_block, integers(turns + 1))
    (owners, state), planned = threads.run(
        body,
        "plan_waves",
        (layer, cache.quotas, usage, work, given),
        updated=(cache.owners, form and cache.policy_state),
        outputs=Waves(*lists, by_block, integers(3), integers(1)),
        shared=(own, form.memory(policy) if form else ()),
    )
    cache = cache._replace(owners=owners, policy_state=state if form else cache.policy_state)
    return planned._replace(misses=planned.misses[0]), cache


def _ones(*conditions: jax.Array) -> list[jax.Array]:
    return [condition.astype(jnp.int32) for condition in conditions]


def _is_missing(own: _Layer, expert: jax.Array) -> jax.Array:
    return (own.turns[expert] == _PENDING) & (own.table[expert] < 0)


def _rank(own: _Layer, which: Index, index: jax.Array) -> jax.Array:
    return rank(index, own.table.shape[0], lambda other: own.keys[which, other])


def _choose(block: Block, own: _Layer, quota: jax.Array, most: jax.Array) -> jax.Array:
    """As in `slots.plan_wave`, puts the experts to copy and their slots first in `order`, and gives their count."""
    experts = own.table.shape[0]

    def is_evictable(slot: jax.Array) -> jax.Array:
        owner = own.owners[slot]
        return (slot < quota) & ((owner < 0) | (own.turns[jnp.maximum(owner, 0)] != _PENDING))

    def priority(expert: jax.Array) -> jax.Array:
        value = own.priority[expert]
        return jnp.where(value == value, jnp.clip(value, -_LARGEST, _LARGEST), 0)

    def set_keys(index: jax.Array) -> None:
        worth = jnp.where(own.owners[index] < 0, -jnp.inf, priority(jnp.maximum(own.owners[index], 0)))
        own.keys[0, index] = jnp.where(_is_missing(own, index), priority(index), jnp.inf)
        own.keys[1, index] = jnp.where(is_evictable(index), worth, jnp.inf)

    def sort(which: jax.Array, index: jax.Array) -> None:
        own.order[which, _rank(own, which, index)] = index

    missing, evictable = block.total(experts, lambda index: _ones(_is_missing(own, index), is_evictable(index)))
    copies = jnp.minimum(jnp.minimum(missing, evictable), most)

    @pl.when(copies > 0)
    def _() -> None:
        block.each(experts, set_keys)
        block.each_pair(2, experts, sort)

    return copies


def _halve(block: Block, own: _Layer, copies: jax.Array, wave: jax.Array) -> jax.Array:
    """The size of the wave's first half. `keys[0]` sorts first the copies to slots that the turn before leaves free."""
    experts = own.table.shape[0]

    def set_key(index: jax.Array) -> None:
        own.keys[0, index] = jnp.float32(jnp.inf)

        @pl.when(index < copies)
        def _() -> None:
            owner = own.owners[own.order[1, index]]
            is_read = (wave > 1) & (owner >= 0) & (own.turns[jnp.maximum(owner, 0)] == 2 * wave - 2)
            own.keys[0, index] = jnp.where(is_read, 1.0, 0.0)

    block.each(experts, set_key)
    (free,) = block.total(experts, lambda index: _ones(own.keys[0, index] == 0))
    return jnp.where(wave > 0, jnp.minimum(free, div(copies + 1, 2)), 0)
