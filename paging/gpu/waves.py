"""`slots.run_waves` as a GPU kernel, which plans all of a layer's waves before the first is run."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ...kernels.gpu import threads
from ...kernels.gpu.common import Ref, div
from ...kernels.gpu.threads import Block, count_if, floats, integers, rank
from ...kernels.miss_copy import Copies
from ...kernels.work import Work
from ..policies.base import Policy, Usage
from ..slots import SlotCache, count_waves
from .policies import in_kernel

_LARGEST = float(jnp.finfo(jnp.float32).max)
_PENDING = -1


class Waves(NamedTuple):
    """The items of all waves in turn. In the place of its size, each list has where every wave begins, and its end."""

    copies: Copies
    work: Work
    origins: jax.Array  # [B] where the pool has the expert of each item of the work.
    first_wave: jax.Array  # [3] where its hits begin, where its misses do, and its end.
    misses: jax.Array


class _Layer(NamedTuple):
    """In shared memory. Slots are numbered as in `slots.py`."""

    owners: Ref  # [E]
    table: Ref  # [E] each expert's slot, or -1.
    waves: Ref  # [E] that compute each expert: `_PENDING` until planned, and their count if it is not needed...
    homes: Ref  # [E] ...and its slot at that time.
    priority: Ref  # [E]
    keys: Ref  # [2, E] of the experts to copy and of the slots to fill...
    order: Ref  # [2, E] ...and both in ascending order of those.
    turns: Ref  # [B] 0 for a hit's block, and otherwise 1 more than its wave.


def plan_waves(
    cache: SlotCache, layer: jax.Array, usage: Usage, work: Work, policy: Policy, least_quota: int
) -> tuple[Waves, SlotCache]:
    """For the `work` that `routing.route` lists. The cache is as the waves will leave it, but for its slots."""
    experts, blocks, form, given = len(usage.sizes), len(work.blocks), in_kernel(policy), None
    waves = count_waves(usage, least_quota)
    if form is None:
        state = policy.observe(cache.layer_state(layer), usage)
        cache, given = cache.with_layer_state(layer, state), policy.priority(state).astype(jnp.float32)

    def body(block: Block, inputs: Any, updated: Any, out: Waves, shared: Any) -> None:
        (layer, quotas, usage, work, given), (owners, state), (own, memory) = inputs, updated, shared
        layer = layer[0]
        first_slot = block.total(quotas.shape[0], lambda other: jnp.where(other < layer, quotas[other], 0))

        def read(index: jax.Array) -> None:
            own.owners[index], own.table[index], own.homes[index] = owners[layer, index], jnp.int32(-1), jnp.int32(0)
            own.waves[index] = jnp.where(usage.sizes[index] > 0, jnp.int32(_PENDING), waves)

        def enter_owner(slot: jax.Array) -> None:
            pl.when(own.owners[slot] >= 0)(lambda: own.table.__setitem__(own.owners[slot], slot))

        block.each(experts, read)
        block.each(experts, enter_owner)
        needed, misses = block.total(experts, lambda e: _ones(own.waves[e] == _PENDING, _is_missing(own, e)))
        most = div(misses + (full := jnp.maximum(div(needed + quotas[layer] - 1, quotas[layer]), 1)) - 1, full)
        if form is None:
            own = own._replace(priority=given)
        else:
            form.observe(policy, block, state, layer, memory, usage)
            pl.when(misses > 0)(partial(form.prioritise, policy, block, state, layer, memory, own.priority))

        def plan_wave(wave: jax.Array, done: jax.Array) -> jax.Array:
            def note_copy(index: jax.Array, expert: jax.Array, slot: jax.Array) -> None:
                out.copies.sources[done + index] = layer * experts + expert
                out.copies.targets[done + index] = first_slot + slot

            def take_if_present(expert: jax.Array) -> None:
                pl.when(expert == 0)(lambda: out.copies.size.__setitem__(wave + 1, done + copies))

                @pl.when((own.waves[expert] == _PENDING) & (own.table[expert] >= 0))
                def _() -> None:
                    own.waves[expert], own.homes[expert] = wave, own.table[expert]

            copies = _evict(block, own, quotas[layer], most, note_copy)
            block.each(experts, take_if_present)
            return done + copies

        def find_turn(index: jax.Array) -> None:
            expert = work.slots[index] - layer * experts
            is_hit = (own.waves[expert] == 0) & (owners[layer, own.homes[expert]] == expert)
            own.turns[index] = jnp.where(index < work.size[0], jnp.where(is_hit, 0, own.waves[expert] + 1), waves + 1)

        def list_block(index: jax.Array) -> None:
            place = rank(index, blocks, own.turns.__getitem__)
            out.work.blocks[place], out.origins[place] = work.blocks[index], work.slots[index]
            out.work.slots[place] = first_slot + own.homes[work.slots[index] - layer * experts]

        def find_end(turn: jax.Array) -> None:
            end = count_if(blocks, lambda index: own.turns[index] <= turn)
            out.work.size[turn] = jnp.where(turn > 0, end, 0)
            pl.when(turn < 2)(lambda: out.first_wave.__setitem__(turn + 1, end))

            @pl.when(turn == 0)
            def _() -> None:
                out.copies.size[0], out.first_wave[0], out.misses[0] = jnp.int32(0), jnp.int32(0), misses

        lax.fori_loop(0, waves, plan_wave, jnp.int32(0))
        block.each(blocks, find_turn)
        block.each(blocks, list_block)
        block.each(waves + 1, find_end)
        block.each(experts, lambda slot: owners.__setitem__((layer, slot), own.owners[slot]))

    by_expert, by_block, bounds = integers(experts), integers(blocks), integers(waves + 1)
    own = _Layer(*[by_expert] * 4, floats(experts), floats(2, experts), integers(2, experts), by_block)  # pyright: ignore[reportCallIssue]
    lists = Copies(by_expert, by_expert, bounds), Work(by_block, by_block, bounds)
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
    return (own.waves[expert] == _PENDING) & (own.table[expert] < 0)


def _evict(block: Block, own: _Layer, quota: jax.Array, most: jax.Array, note_copy: Any) -> jax.Array:
    """`slots.plan_wave`. Calls `note_copy(i, expert, slot)` for each copy, and gives their count."""
    experts = own.table.shape[0]

    def is_evictable(slot: jax.Array) -> jax.Array:
        owner = own.owners[slot]
        return (slot < quota) & ((owner < 0) | (own.waves[jnp.maximum(owner, 0)] != _PENDING))

    def priority(expert: jax.Array) -> jax.Array:
        value = own.priority[expert]
        return jnp.where(value == value, jnp.clip(value, -_LARGEST, _LARGEST), 0)

    def set_keys(index: jax.Array) -> None:
        worth = jnp.where(own.owners[index] < 0, -jnp.inf, priority(jnp.maximum(own.owners[index], 0)))
        own.keys[0, index] = jnp.where(_is_missing(own, index), priority(index), jnp.inf)
        own.keys[1, index] = jnp.where(is_evictable(index), worth, jnp.inf)

    def sort(which: jax.Array, index: jax.Array) -> None:
        own.order[which, rank(index, experts, lambda other: own.keys[which, other])] = index

    def replace(index: jax.Array) -> None:
        @pl.when(index < copies)
        def _() -> None:
            expert, slot = own.order[0, index], own.order[1, index]
            evicted = own.owners[slot]
            pl.when(evicted >= 0)(lambda: own.table.__setitem__(evicted, jnp.int32(-1)))
            own.owners[slot], own.table[expert] = expert, slot
            note_copy(index, expert, slot)

    missing, evictable = block.total(experts, lambda index: _ones(_is_missing(own, index), is_evictable(index)))
    copies = jnp.minimum(jnp.minimum(missing, evictable), most)

    @pl.when(copies > 0)
    def _() -> None:
        block.each(experts, set_keys)
        block.each_pair(2, experts, sort)
        block.each(experts, replace)

    return copies
