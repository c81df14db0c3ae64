"""What an eviction policy is: pure functions over one layer's state."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp


class Usage(NamedTuple):
    """What one step asks of one layer. Padding tokens follow the real ones."""

    expert_ids: jax.Array  # [T, K], with E for a padding token.
    sizes: jax.Array  # [E] rows of each expert.
    logits: jax.Array  # [T, E] float32, the router's scores. Those of padding tokens mean nothing.

    @property
    def chosen(self) -> jax.Array:
        """[T, E] whether the token chose the expert."""
        return (self.expert_ids[:, :, None] == jnp.arange(len(self.sizes))).any(1)

    @property
    def tokens(self) -> jax.Array:
        """[] how many tokens are real."""
        return (self.expert_ids[:, 0] < len(self.sizes)).sum(dtype=jnp.int32)


class Policy(Protocol):
    """A policy is hashable, and its state is a pytree of arrays."""

    def init(self, layers: int, experts: int) -> Any:
        """The state before any step, with a leading axis over layers. The other methods get one layer's part."""
        ...

    def observe(self, state: Any, usage: Usage) -> Any:
        """The state after a step. It is called before that step evicts."""
        ...

    def priority(self, state: Any) -> jax.Array:
        """A number for each expert. Of the experts that may be evicted, the lowest go first."""
        ...
