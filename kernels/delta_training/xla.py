"""A loop over chunks. The backward pass computes each again, from the state before it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ..delta_rule import chunks
from ..delta_rule.inputs import Sizes, heads

type _Advance = Callable[..., tuple[jax.Array, jax.Array]]


def recur(
    convolved: jax.Array, log_decay: jax.Array, strength: jax.Array, sizes: Sizes, advance: _Advance = chunks.advance
) -> jax.Array:
    tokens, length = len(convolved), chunks.chunk_length(len(convolved))

    def in_chunks(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, -tokens % length), (0, 0))).reshape(-1, length, x.shape[1])

    @jax.checkpoint
    def run(state: jax.Array, chunk: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        return advance(state, *heads(chunk[0], sizes), *chunk[1:])

    _, out = lax.scan(run, jnp.zeros(sizes.state_shape), list(map(in_chunks, (convolved, log_decay, strength))))
    return out.reshape(-1, *out.shape[2:])[:tokens]
