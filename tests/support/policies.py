"""A researcher's policy at its worst, and made-up routing."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from pagedmoe.paging.trace import TraceWriter


@dataclasses.dataclass(frozen=True)
class Perverse:
    """Its priorities are NaNs and infinities, in places that move with each step."""

    def init(self, layers, experts):
        return jnp.tile(jnp.resize(jnp.array([np.nan, np.inf, -np.inf, np.nan, 1]), experts), (layers, 1))

    def observe(self, state, usage):
        return jnp.roll(state, 1)

    def priority(self, state):
        return state


def top_choices(logits, top_k):
    return np.argsort(-logits)[..., :top_k].astype(np.int32)


def write_trace(path, steps, top_k):
    """Each step is its logits [L, T, E] and whether it decodes."""
    writer = TraceWriter(path, "made-up", steps[0][0].shape[-1])
    for logits, decoding in steps:
        writer.add(top_choices(logits, top_k), logits, decoding)
    writer.close()
    return path
