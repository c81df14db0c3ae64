"""A fixed ranking of each layer's experts. Those at the top stay; misses pass through the slots of the others."""

import dataclasses

import jax
import jax.numpy as jnp

from ...common.errors import UserError
from ..trace import read_trace
from .base import Usage


@dataclasses.dataclass(frozen=True)
class Static:
    """Ranks by `uses` [L, E], or by the experts' numbers if there is no profile."""

    uses: tuple[tuple[int, ...], ...] | None = None
    untraced: int = 0  # Last layers that no trace has. Their experts rank alike.

    @classmethod
    def profiled(cls, trace_path: str, untraced: int = 0) -> "Static":
        uses = read_trace(trace_path).decode_uses()
        if not uses.any():
            raise UserError(f"The routing trace {trace_path} has no decode steps; record longer answers")
        return cls(tuple(map(tuple, uses.tolist())), untraced)

    def init(self, layers: int, experts: int) -> jax.Array:
        if self.uses is None:
            return jnp.tile(-jnp.arange(experts, dtype=jnp.float32), (layers, 1))
        if (len(self.uses), len(self.uses[0])) != (layers - self.untraced, experts):
            raise UserError(
                f"The static policy's trace has {len(self.uses)} layers of {len(self.uses[0])} experts, but the model "
                f"has {layers - self.untraced} of {experts}; record a trace of this model"
            )
        return jnp.pad(jnp.array(self.uses, jnp.float32), ((0, self.untraced), (0, 0)))

    def observe(self, state: jax.Array, usage: Usage) -> jax.Array:
        return state

    def priority(self, state: jax.Array) -> jax.Array:
        return state
