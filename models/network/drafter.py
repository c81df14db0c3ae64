"""What a layer for multi-token prediction has beside a usual layer's modules.

Such a *drafting layer* reads what the model carried out of one token, and the token after it. It predicts the next.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from ..architecture import Architecture, Axis
from .layers import Norm, norm_streams
from .linear import Declare, Linear
from .streams import FinalGate


class Drafter(nnx.Module):
    def __init__(self, declare: Declare, architecture: Architecture) -> None:
        hidden = architecture.hidden
        self.embedding_norm, self.hidden_norm, self.norm = (Norm.of_hidden(declare, architecture) for _ in range(3))
        self.projection = Linear(declare, Axis("hidden", 2 * hidden), Axis(None, hidden))

    def enter(self, embedded: jax.Array, carried: jax.Array) -> jax.Array:
        """The layer's input."""
        return self.projection(jnp.concatenate([self.embedding_norm(embedded), self.hidden_norm(carried)], axis=1))

    def leave(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From the layer's output: what it carries to its next pass, and the head's input."""
        return (hidden := self.norm(x)), hidden


class StreamDrafter(nnx.Module):
    """As `Drafter`, for a residual of several streams. It carries them apart."""

    def __init__(self, declare: Declare, architecture: Architecture) -> None:
        axes = Axis("hidden", architecture.hidden), Axis(None, architecture.hidden)
        self.embedding_norm, self.hidden_scale = Norm.of_hidden(declare, architecture), declare(architecture.residual)
        self.embedding_projection, self.hidden_projection = Linear(declare, *axes), Linear(declare, *axes)
        self.gate = FinalGate(declare, architecture)

    def enter(self, embedded: jax.Array, carried: jax.Array) -> jax.Array:
        (tokens, hidden), gate = embedded.shape, self.gate
        normed = norm_streams(carried, self.hidden_scale, gate.count, gate.epsilon, gate.offset).astype(carried.dtype)
        streams = self.hidden_projection(normed.reshape(-1, hidden)).reshape(tokens, -1, hidden)
        return (streams + self.embedding_projection(self.embedding_norm(embedded))[:, None]).reshape(carried.shape)

    def leave(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x, self.gate.hidden(x)
