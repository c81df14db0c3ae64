"""Eviction policies: pure functions over one layer's state."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp


class Usage(NamedTuple):
    """What one step asks of one layer."""

    expert_ids: jax.Array  # [T, K], with E for a padding token.
    sizes: jax.Array  # [E] rows of each expert.
    logits: jax.Array  # [T, E] float32, the router's scores. Those of padding tokens mean nothing.


class Policy(Protocol):
    """A policy is hashable, and its state is a pytree of arrays."""

    def init(self, experts: int) -> Any:
        """The state of a layer that has seen nothing."""
        ...

    def observe(self, state: Any, usage: Usage) -> Any:
        """The state after a step. It is called before that step evicts."""
        ...

    def priority(self, state: Any) -> jax.Array:
        """A finite float32 for each expert. Of the experts that may be evicted, the lowest go first."""
        ...


@dataclasses.dataclass(frozen=True)
class LeastRecentlyUsed:
    """Its state is each expert's age in tokens, so a prefill leaves the order that decoding its tokens would."""

    def init(self, experts: int) -> jax.Array:
        return jnp.zeros(experts, jnp.float32)

    def observe(self, state: jax.Array, usage: Usage) -> jax.Array:
        chosen = (usage.expert_ids[:, :, None] == jnp.arange(len(state))).any(1)
        tokens = chosen.any(1).sum()
        last_use = jnp.where(chosen, jnp.arange(1, len(chosen) + 1)[:, None], 0).max(0)
        return jnp.where(usage.sizes > 0, 0, state) + (tokens - last_use)

    def priority(self, state: jax.Array) -> jax.Array:
        return -state
