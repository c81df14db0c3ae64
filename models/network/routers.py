"""The routers that take the best experts by a softmax."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..architecture import Router
from .layers import normalise


@dataclasses.dataclass(frozen=True)
class SoftmaxRouter(Router):
    renormalise: bool = True  # The chosen experts' probabilities sum to one.

    def choose(self, own: Callable[[str], jax.Array], logits: jax.Array, top_k: int) -> tuple[jax.Array, jax.Array]:
        best, expert_ids = jax.lax.top_k(logits, top_k)
        return expert_ids, jnp.exp(best - jax.nn.logsumexp(best if self.renormalise else logits, -1, keepdims=True))


class ScaledRouter(SoftmaxRouter):
    """It has its own input norm, and a learnt scale for each expert."""

    def vectors(self, hidden: int, experts: int) -> dict[str, int]:
        return {"input_scale": hidden, "expert_scale": experts}

    def input(self, own: Callable[[str], jax.Array], residual: jax.Array, normed: jax.Array, eps: float) -> jax.Array:
        return (normalise(residual, eps) * own("input_scale") * normed.shape[-1] ** -0.5).astype(normed.dtype)

    def choose(self, own: Callable[[str], jax.Array], logits: jax.Array, top_k: int) -> tuple[jax.Array, jax.Array]:
        expert_ids, gates = super().choose(own, logits, top_k)
        return expert_ids, gates * own("expert_scale")[expert_ids]
