"""The default policy: keep the experts that came next when the router last scored a token like this one."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .base import Usage


class History(NamedTuple):
    """A layer's latest N tokens, in a ring."""

    scores: jax.Array  # [N, E] The router's logits, centred and of length one, so that no model's scale matters.
    chosen: jax.Array  # [N, E] 0 or 1. A GPU kernel takes no booleans.
    newest: jax.Array  # [] The row of the newest token. Older ones follow it.
    stride: jax.Array  # [] Tokens from the last step. In a steady batch, a sequence's tokens are this far apart.


@dataclasses.dataclass(frozen=True)
class Successors:
    """Each remembered token votes for the experts that it chose.

    Its vote is large if it came soon after a token whose scores resemble the newest token's. Where nothing resembles
    it, a small vote for being recent decides, which makes this a decayed count of uses.
    """

    history: int = 128  # Tokens remembered.
    intake: int = 32  # A step adds only this many, its last, so that a prefill does not flush the history.
    sharpness: float = 16.0  # Resemblance is exp(sharpness * (cosine - 1)).
    horizon: int = 6  # How many successors of a token inherit its resemblance...
    discount: float = 0.6  # ...each this much less than the one before.
    recent_vote: float = 0.01
    decay: float = 0.97  # Of that vote, in a step.

    def init(self, layers: int, experts: int) -> History:
        shape, zeros = (layers, self.history, experts), jnp.zeros(layers, jnp.int32)
        return History(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int8), zeros, zeros + 1)

    def observe(self, state: History, usage: Usage) -> History:
        window, added = min(len(usage.logits), self.intake), jnp.minimum(usage.tokens, self.intake)
        scores, chosen = (
            lax.dynamic_slice_in_dim(part, usage.tokens - added, window) for part in (usage.logits, usage.chosen)
        )
        scores -= scores.mean(1, keepdims=True)
        scores *= lax.rsqrt(jnp.square(scores).sum(1, keepdims=True) + 1e-30)
        token = jnp.arange(window)
        rows = jnp.where(token < added, (state.newest - 1 - token) % self.history, self.history + token)
        return History(
            state.scores.at[rows].set(scores, mode="drop", unique_indices=True),
            state.chosen.at[rows].set(chosen.astype(jnp.int8), mode="drop", unique_indices=True),
            (state.newest - added) % self.history,
            jnp.maximum(added, 1),
        )

    def priority(self, state: History) -> jax.Array:
        age = jnp.arange(self.history)
        scores, chosen = (jnp.roll(part, -state.newest, 0) for part in (state.scores, state.chosen))
        cosine = (scores * scores[age % state.stride]).sum(1)  # With the newest token of its own sequence.
        resemblance = jnp.where(chosen.any(1), jnp.exp(self.sharpness * (cosine - 1)), 0)
        resemblance = jnp.pad(resemblance, (0, self.horizon * self.intake))
        votes = self.recent_vote * self.decay ** (age // state.stride)
        for later in range(self.horizon):
            inherited = lax.dynamic_slice_in_dim(resemblance, (later + 1) * state.stride, self.history)
            votes += self.discount**later * inherited
        return jnp.where(chosen, votes[:, None], 0).sum(0)
