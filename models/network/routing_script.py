"""Routing that is laid down in advance, to time paging with random weights, which route unlike real ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels.routing import Softmax, choose
from .layers import Routing

_STRIDE = 131  # Between the places where neighbouring sequences start to read.


@dataclasses.dataclass(frozen=True, eq=False)
class RoutingScript:
    logits: np.ndarray  # [layers, positions, E]. A model with more layers or longer sequences reads them again.

    def reroute(self, routing: Routing, layer: jax.Array, sequences: jax.Array, positions: jax.Array) -> Routing:
        """`sequences` [T] has another number for each request. The step keeps the router's work, and its kernels."""
        layers, length, _ = self.logits.shape
        logits = jnp.asarray(self.logits)[layer % layers, (positions + _STRIDE * sequences) % length]
        logits += 0 * routing.logits  # Or the compiler would drop the router.
        rule = Softmax(logits, routing.expert_ids.shape[1], renormalise=True)
        return Routing(*choose(rule), logits, rule)
