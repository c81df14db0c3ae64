"""The gated delta rule of `delta_rule` for training: over packed examples, with its gradient, and keeping no block.

XLA computes the convolution. Each implementation has the rest, as a function that JAX can differentiate:

    recur(convolved [T, C], log_decay, strength, sizes) -> float32 outputs [T, value heads, value size]
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .. import recall
from ..backend import Backend
from ..delta_rule.inputs import Inputs, Sizes
from ..paged_attention.sequences import segment_starts

__all__: list[str] = []

_FORGET = -1e4  # A log-decay whose exponential is zero, and stays so in a sum with others.


def unsupported(sizes: Sizes, dtype: DTypeLike, backend: Backend) -> str | None:
    """Why the back end cannot train heads of these sizes, or None if it can."""
    return backend.unsupported(__name__, sizes, dtype)


def over_segments(inputs: Inputs, segments: jax.Array, sizes: Sizes, backend: Backend) -> jax.Array:
    """The outputs of tokens in which each run of equal `segments` [T] is a sequence."""
    with jax.named_scope("delta_training"):
        past = (recall.over_segments(inputs.channels, segments, [by])[:, 0] for by in reversed(range(sizes.taps)))
        convolved = sum(map(jnp.multiply, past, inputs.weights))
        begins = segment_starts(segments) == jnp.arange(len(segments))
        log_decay = jnp.where(begins[:, None], _FORGET, inputs.log_decay)
        out = backend.module(__name__).recur(convolved, log_decay, inputs.strength, sizes)
        return out.astype(inputs.channels.dtype)
