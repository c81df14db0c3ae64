"""The routers: by a softmax over the experts, or by a sigmoid of each."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ...kernels.norms import normalise
from ...kernels.routing import Choices, Softmax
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


@dataclasses.dataclass(frozen=True)
class SigmoidRouter(Router):
    """A bias that balances the load takes part in the choice, but not in the gates.

    The experts are in equal `groups`, and a token chooses within the `kept_groups` whose two best are best together.
    """

    groups: int = 1
    kept_groups: int = 1
    renormalise: bool = True
    scale: float = 1.0  # Of all gates.

    vector_dtype = jnp.float32  # Rounding a bias to bfloat16 can move it by more than the scores differ.

    def vectors(self, hidden: int, experts: int) -> dict[str, int]:
        return {"choice_bias": experts}

    def choose(self, own: Callable[[str], jax.Array], logits: jax.Array, top_k: int) -> Choices:
        scores = jax.nn.sigmoid(logits)
        biased = jax.lax.stop_gradient(scores) + own("choice_bias")
        if self.kept_groups < self.groups:
            grouped = biased.reshape(len(logits), self.groups, -1)
            _, best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), self.kept_groups)
            kept = (best[:, :, None] == jnp.arange(self.groups)).any(1)
            biased = jnp.where(kept[..., None], grouped, -jnp.inf).reshape(logits.shape)
        _, expert_ids = jax.lax.top_k(biased, top_k)
        gates = jnp.take_along_axis(scores, expert_ids, -1)
        if self.renormalise:
            gates /= gates.sum(-1, keepdims=True) + 1e-20
        return Choices(expert_ids, gates * self.scale)
