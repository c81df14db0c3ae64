"""Exact top-k, top-p and min-p, each as a threshold on the scores, with no sort of the vocabulary.

A bisection over the bits of a threshold finds it. Tokens tied with the last one kept are kept too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_CANDIDATES = 64

# One pass over the scores: (bits, shift, a threshold's depth) -> that depth with so many more bits at that place.
type _Decide = Callable[[int, Any, jax.Array], jax.Array]


class Goal(NamedTuple):
    """For `wanted` rows, the highest score such that the weights of the scores from it upward sum to `total`."""

    weight: Callable[[jax.Array], jax.Array]
    total: jax.Array
    wanted: jax.Array


def truncate(scores: jax.Array, top_k: jax.Array, top_p: jax.Array, min_p: jax.Array) -> jax.Array:
    """Sets the dropped `scores` [rows, V] to minus infinity. Each row's best is 0, and settings are [rows, 1].

    As in vLLM, min-p applies first, then top-k (0 for none), then top-p to the probabilities that are left.
    """
    scores = _keep(scores, jnp.log(min_p))
    return lax.platform_dependent(scores, top_k, top_p, default=cut_by_candidates, cuda=cut_by_digits)


def cut_by_candidates(scores: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """The likeliest few tokens nearly always settle a row. If they do not, it takes 31 passes."""

    def threshold(scores: jax.Array, candidates: jax.Array, goal: Goal) -> jax.Array:
        reached = jnp.cumsum(goal.weight(candidates), axis=1) >= goal.total
        quick = jnp.where(reached, candidates, -jnp.inf).max(1, keepdims=True)
        unsettled = goal.wanted & ~reached.any(1, keepdims=True)
        exact = lax.cond(unsettled.any(), partial(_bisect, scores, goal, _by_bits), lambda: quick)
        return jnp.where(unsettled, exact, jnp.where(goal.wanted, quick, -jnp.inf))

    def cut(scores: jax.Array) -> jax.Array:
        candidates = lax.top_k(scores, min(_CANDIDATES, scores.shape[1]))[0]
        least = threshold(scores, candidates, by_count)
        scores, candidates = _keep(scores, least), _keep(candidates, least)
        return _keep(scores, threshold(scores, candidates, _by_mass(scores, top_p)))

    by_count = _by_count(scores, top_k)
    return lax.cond((by_count.wanted | (top_p < 1)).any(), cut, lambda scores: scores, scores)


def cut_by_digits(scores: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Always in 8 passes, for a GPU, which would sort the vocabulary to find candidates.

    It takes a branch by itself only if that holds no loop and no library's sort. Otherwise the host waits and decides.
    """

    def cut(scores: jax.Array, goal: Goal) -> jax.Array:
        def bisect() -> jax.Array:
            return jnp.where(goal.wanted, _bisect(scores, goal, _by_digits), -jnp.inf)

        return _keep(scores, lax.cond(goal.wanted.any(), bisect, partial(jnp.full_like, goal.total, -jnp.inf)))

    scores = cut(scores, _by_count(scores, top_k))
    return cut(scores, _by_mass(scores, top_p))


def _by_count(scores: jax.Array, top_k: jax.Array) -> Goal:
    return Goal(jnp.ones_like, top_k.astype(jnp.float32), (top_k > 0) & (top_k < scores.shape[1]))


def _by_mass(scores: jax.Array, top_p: jax.Array) -> Goal:
    return Goal(jnp.exp, top_p * jnp.exp(scores).sum(1, keepdims=True), top_p < 1)


def _keep(scores: jax.Array, threshold: jax.Array) -> jax.Array:
    return jnp.where(scores >= threshold, scores, -jnp.inf)


def _bisect(scores: jax.Array, goal: Goal, passes: Callable[[_Decide, jax.Array], jax.Array]) -> jax.Array:
    depths = lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)  # Ordered as the scores are, but downward.
    weights = goal.weight(scores)

    def decide(bits: int, shift: Any, depth: jax.Array) -> jax.Array:
        above = [jnp.where(depths < (depth | (digit << shift)), weights, 0) for digit in range(1, 2**bits)]
        sums = lax.reduce(above, [jnp.float32(0)] * len(above), lambda a, b: list(map(jnp.add, a, b)), (1,))
        return depth | sum((each[:, None] < goal.total).astype(jnp.int32) for each in sums) << shift

    depth = passes(decide, jnp.zeros(goal.total.shape, jnp.int32))
    return jnp.where(depths <= depth, scores, 0).min(1, keepdims=True)


def _by_bits(decide: _Decide, depth: jax.Array) -> jax.Array:
    return lax.fori_loop(0, 31, lambda step, depth: decide(1, 30 - step, depth), depth)


def _by_digits(decide: _Decide, depth: jax.Array) -> jax.Array:
    for shift in range(28, -1, -4):
        depth = decide(min(4, 31 - shift), shift, depth)
    return depth
