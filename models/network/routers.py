"""The routers that take the best experts by a softmax."""

import dataclasses
from collections.abc import Callable

import jax

from ...kernels.norms import normalise
from ...kernels.routing import Softmax
from ..architecture import Router


@dataclasses.dataclass(frozen=True)
class SoftmaxRouter(Router):
    renormalise: bool = True  # The chosen experts' probabilities sum to one.

    def choose(self, own: Callable[[str], jax.Array], logits: jax.Array, top_k: int) -> Softmax:
        return Softmax(logits, top_k, self.renormalise)


class ScaledRouter(SoftmaxRouter):
    """It has its own input norm, and a learnt scale for each expert."""

    def vectors(self, hidden: int, experts: int) -> dict[str, int]:
        return {"input_scale": hidden, "expert_scale": experts}

    def input(self, own: Callable[[str], jax.Array], residual: jax.Array, epsilon: float) -> jax.Array:
        return (normalise(residual, epsilon) * own("input_scale") * residual.shape[-1] ** -0.5).astype(residual.dtype)

    def choose(self, own: Callable[[str], jax.Array], logits: jax.Array, top_k: int) -> Softmax:
        return Softmax(logits, top_k, self.renormalise, own("expert_scale"))
