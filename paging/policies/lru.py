"""Least recently used: WiSP's policy."""

import dataclasses

import jax
import jax.numpy as jnp

from .base import Usage


@dataclasses.dataclass(frozen=True)
class LeastRecentlyUsed:
    """Its state is each expert's age in tokens, so a prefill leaves the order that decoding its tokens would."""

    def init(self, layers: int, experts: int) -> jax.Array:
        return jnp.zeros((layers, experts), jnp.float32)

    def observe(self, state: jax.Array, usage: Usage) -> jax.Array:
        last_use = jnp.where(usage.chosen, jnp.arange(1, len(usage.logits) + 1)[:, None], 0).max(0)
        return jnp.where(usage.sizes > 0, 0, state) + (usage.tokens - last_use)

    def priority(self, state: jax.Array) -> jax.Array:
        return -state
