"""The delta rule as it is defined: one token after another."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..paged_attention.sequences import Sequences, locate_tokens
from .inputs import Inputs, Sizes, heads, take_token
from .xla import close_block, open_block


def step(
    inputs: Inputs, cache: jax.Array, layer: jax.Array, sequences: Sequences, sizes: Sizes
) -> tuple[jax.Array, jax.Array]:
    def take(carry: tuple[jax.Array, jax.Array], token: Any) -> tuple[Any, jax.Array]:
        (cache, block), (index, owner, position, real, channels, log_decay, strength) = carry, token
        row = sequences.page_table[owner]
        block = jnp.where(index == sequences.query_starts[owner], cache[layer, row[0]], block)
        state, past = open_block(block, position, sizes)
        window = jnp.concatenate([past, channels[None]], dtype=jnp.float32)
        state, out = take_token(state, *heads((window * inputs.weights).sum(0), sizes), log_decay, strength)
        block, kept = close_block(state, window[1:], sizes), real & (row[1::2] == position + 1)
        cache = cache.at[layer, jnp.where(kept, row[2::2], cache.shape[1])].set(block, mode="drop")
        return (cache, block), (out * real).astype(channels.dtype)

    count = len(inputs.channels)
    tokens = jnp.arange(count), *locate_tokens(sequences, count), inputs.channels, *inputs[2:]
    (cache, _), out = lax.scan(take, (cache, cache[0, 0]), tokens)
    return out, cache
