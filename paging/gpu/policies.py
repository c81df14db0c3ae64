"""The built-in policies as phases of the pager's kernel. Each gives the state and priorities of its class."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ...kernels.gpu.common import Ref, div, rem
from ...kernels.gpu.threads import Block, count_if, floats, fold
from ..policies.base import Policy, Usage
from ..policies.lru import LeastRecentlyUsed
from ..policies.static import Static
from ..policies.successors import History, Successors


class InKernel(NamedTuple):
    """Both functions take the policy, a `Block`, references to all layers' state, the layer and `memory`."""

    observe: Callable[..., None]  # Then references to the `Usage`.
    prioritise: Callable[..., None]  # Then one to the priorities [E] to set.
    memory: Callable[[Any], Any] = lambda policy: ()  # The shapes of its shared memory.


def _real_tokens(block: Block, usage: Usage) -> jax.Array:
    tokens, experts = usage.logits.shape
    return block.total(tokens, lambda token: (usage.expert_ids[token, 0] < experts).astype(jnp.int32))


def _chose(usage: Usage, token: jax.Array, expert: jax.Array) -> jax.Array:
    return count_if(usage.expert_ids.shape[1], lambda choice: usage.expert_ids[token, choice] == expert) > 0


def _state_times(sign: float) -> Callable[..., None]:
    def prioritise(_: Any, block: Block, state: Ref, layer: jax.Array, __: Any, out: Ref) -> None:
        block.each(out.shape[0], lambda expert: out.__setitem__(expert, sign * state[layer, expert]))

    return prioritise


def _observe_ages(_: Any, block: Block, ages: Ref, layer: jax.Array, __: Any, usage: Usage) -> None:
    (tokens, experts), real = usage.logits.shape, _real_tokens(block, usage)

    def age(expert: jax.Array) -> None:
        last = lax.fori_loop(0, tokens, lambda t, last: jnp.where(_chose(usage, t, expert), t + 1, last), jnp.int32(0))
        kept = jnp.where(usage.sizes[expert] > 0, 0, ages[layer, expert])
        ages[layer, expert] = kept + (real - last).astype(jnp.float32)

    block.each(experts, age)


def _observe_history(
    policy: Successors, block: Block, state: History, layer: jax.Array, memory: Any, usage: Usage
) -> None:
    (tokens, experts), (means, squares), newest = usage.logits.shape, memory, state.newest[layer]
    real, window = _real_tokens(block, usage), min(tokens, policy.intake)
    added = jnp.minimum(real, policy.intake)

    def logit(token: jax.Array, expert: jax.Array) -> jax.Array:
        return usage.logits[real - added + token, expert]

    def remember(token: jax.Array, expert: jax.Array) -> None:
        @pl.when(token < added)
        def _() -> None:
            place = layer, rem(newest + policy.history - 1 - token, policy.history), expert
            state.scores[place] = (logit(token, expert) - means[token]) * lax.rsqrt(squares[token] + 1e-30)
            state.chosen[place] = _chose(usage, real - added + token, expert).astype(jnp.int32).astype(jnp.int8)

    def advance(_: jax.Array) -> None:
        state.newest[layer] = rem(newest + policy.history - added, policy.history)
        state.stride[layer] = jnp.maximum(added, 1)

    block.each_sum(window, experts, lambda *place: logit(*place) / experts, means.__setitem__)
    block.each_sum(window, experts, lambda t, e: jnp.square(logit(t, e) - means[t]), squares.__setitem__)
    block.each_pair(window, experts, remember)
    block.each(1, advance)


def _count_votes(policy: Successors, block: Block, state: History, layer: jax.Array, memory: Any, out: Ref) -> None:
    (resemblance, votes), newest, stride, ages = memory, state.newest[layer], state.stride[layer], policy.history

    def of_age(values: Ref, age: jax.Array, expert: jax.Array) -> jax.Array:
        return values[layer, rem(newest + age, ages), expert].astype(jnp.float32)

    def compare(age: jax.Array, expert: jax.Array) -> tuple[jax.Array, jax.Array]:
        product = of_age(state.scores, age, expert) * of_age(state.scores, rem(age, stride), expert)
        return product, of_age(state.chosen, age, expert)

    def set_resemblance(age: jax.Array, sums: tuple[jax.Array, jax.Array]) -> None:
        resemblance[age] = jnp.where(sums[1] > 0, jnp.exp(policy.sharpness * (sums[0] - 1)), 0)

    def set_vote(age: jax.Array) -> None:
        vote = policy.recent_vote * jnp.exp(math.log(max(policy.decay, 1e-38)) * div(age, stride).astype(jnp.float32))
        for later in range(policy.horizon):
            older = age + (later + 1) * stride
            vote += policy.discount**later * jnp.where(older < ages, resemblance[jnp.minimum(older, ages - 1)], 0)
        votes[age] = vote

    def add_votes(expert: jax.Array) -> None:
        def add(age: jax.Array, total: jax.Array) -> jax.Array:
            return total + jnp.where(of_age(state.chosen, age, expert) > 0, votes[age], 0)

        out[expert] = fold(ages, add, jnp.float32(0))

    block.each_sum(ages, out.shape[0], compare, set_resemblance)
    block.each(ages, set_vote)
    block.each(out.shape[0], add_votes)


_FORMS: dict[type, InKernel] = {
    Static: InKernel(lambda *_: None, _state_times(1)),
    LeastRecentlyUsed: InKernel(_observe_ages, _state_times(-1)),
    Successors: InKernel(
        _observe_history, _count_votes, lambda policy: [floats(max(policy.history, policy.intake))] * 2
    ),
}


def in_kernel(policy: Policy) -> InKernel | None:
    """None for a user's own policy, even a subclass of one of these. XLA then computes it."""
    return _FORMS.get(type(policy))
