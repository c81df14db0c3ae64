"""Exact top-k, top-p and min-p, each as a threshold on the scores, with no sort of the vocabulary.

The likeliest few tokens nearly always settle a row. For a row that they do not, a bisection over the bits of the
threshold does, in 31 passes, or in 8 on a GPU. Tokens tied with the last one kept are kept too.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_CANDIDATES = 64


def truncate(scores: jax.Array, top_k: jax.Array, top_p: jax.Array, min_p: jax.Array) -> jax.Array:
    """Sets the dropped `scores` [rows, V] to minus infinity. Each row's best is 0, and settings are [rows, 1].

    As in vLLM, min-p applies first, then top-k (0 for none), then top-p to the probabilities that are left.
    """
    scores = _keep(scores, jnp.log(min_p))
    by_count, by_mass = (top_k > 0) & (top_k < scores.shape[1]), top_p < 1

    def cut(scores: jax.Array) -> jax.Array:
        candidates = lax.top_k(scores, min(_CANDIDATES, scores.shape[1]))[0]
        threshold = _threshold(scores, candidates, jnp.ones_like, top_k.astype(jnp.float32), by_count)
        scores, candidates = _keep(scores, threshold), _keep(candidates, threshold)
        mass = top_p * jnp.exp(scores).sum(1, keepdims=True)
        return _keep(scores, _threshold(scores, candidates, jnp.exp, mass, by_mass))

    return lax.cond((by_count | by_mass).any(), cut, lambda scores: scores, scores)


def _keep(scores: jax.Array, threshold: jax.Array) -> jax.Array:
    return jnp.where(scores >= threshold, scores, -jnp.inf)


def _threshold(
    scores: jax.Array,
    candidates: jax.Array,
    weight: Callable[[jax.Array], jax.Array],
    goal: jax.Array,
    wanted: jax.Array,
) -> jax.Array:
    """For `wanted` rows, the highest score such that the weights of the scores from it upward sum to `goal`."""
    reached = jnp.cumsum(weight(candidates), axis=1) >= goal
    quick = jnp.where(reached, candidates, -jnp.inf).max(1, keepdims=True)
    unsettled = wanted & ~reached.any(1, keepdims=True)

    def bisect() -> jax.Array:
        depths = lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)  # Ordered as the scores are, but downward.
        weights = weight(scores)

        def decide(bits: int, shift: Any, depth: jax.Array) -> jax.Array:
            deeper = (depth | (digit << shift) for digit in range(1, 2**bits))
            short = (jnp.where(depths < limit, weights, 0).sum(1, keepdims=True) < goal for limit in deeper)
            return depth | sum(each.astype(jnp.int32) for each in short) << shift

        def in_loop(depth: jax.Array) -> jax.Array:
            return lax.fori_loop(0, 31, lambda step, depth: decide(1, 30 - step, depth), depth)

        def unrolled(depth: jax.Array) -> jax.Array:
            """A GPU takes a branch by itself only if it holds no loop. Otherwise the host must wait and decide."""
            for shift in range(28, -1, -4):
                depth = decide(min(4, 31 - shift), shift, depth)
            return depth

        depth = lax.platform_dependent(jnp.zeros(goal.shape, jnp.int32), default=in_loop, cuda=unrolled)
        return jnp.where(depths <= depth, scores, 0).min(1, keepdims=True)

    exact = lax.cond(unsettled.any(), bisect, lambda: quick)
    return jnp.where(unsettled, exact, jnp.where(wanted, quick, -jnp.inf))
