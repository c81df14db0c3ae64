"""A step of the delta rule in XLA: one update for all the sequences that decode, and a loop over the others' chunks."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from ..paged_attention.sequences import Sequences
from .chunks import advance, chunk_length
from .inputs import Inputs, Sizes, heads, take_token


def step(
    inputs: Inputs, cache: jax.Array, layer: jax.Array, sequences: Sequences, sizes: Sizes
) -> tuple[jax.Array, jax.Array]:
    out, cache = _decode(inputs, cache, layer, sequences, sizes)
    return _prefill(inputs, out, cache, layer, sequences, sizes) if len(out) > 1 else (out, cache)


def open_block(block: jax.Array, position: jax.Array, sizes: Sizes) -> tuple[jax.Array, jax.Array]:
    """The state and the last tokens' channels of a sequence at that position."""
    state, past = jnp.split(jnp.where(position > 0, block.ravel(), 0), [math.prod(sizes.state_shape)])
    return state.reshape(sizes.state_shape), past[: (sizes.taps - 1) * sizes.channels].reshape(-1, sizes.channels)


def close_block(state: jax.Array, past: jax.Array, sizes: Sizes) -> jax.Array:
    values = jnp.concatenate([state.ravel(), past.ravel()])
    return jnp.pad(values, (0, math.prod(sizes.block_shape) - len(values))).reshape(sizes.block_shape)


def _decode(
    inputs: Inputs, cache: jax.Array, layer: jax.Array, sequences: Sequences, sizes: Sizes
) -> tuple[jax.Array, jax.Array]:
    """For the sequences with one token."""

    def update(block: jax.Array, token: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        state, past = open_block(block, position, sizes)
        window = jnp.concatenate([past, inputs.channels[token][None]], dtype=jnp.float32)
        gates = inputs.log_decay[token], inputs.strength[token]
        state, out = take_token(state, *heads((window * inputs.weights).sum(0), sizes), *gates)
        return out, close_block(state, window[1:], sizes)

    tokens, table, single = sequences.query_starts[:-1], sequences.page_table, jnp.diff(sequences.query_starts) == 1
    own, updated = jax.vmap(update)(cache[layer, table[:, 0]], tokens, sequences.kv_lengths - 1)
    out = jnp.zeros((len(inputs.channels), *own.shape[1:]), inputs.channels.dtype)
    out = out.at[jnp.where(single, tokens, len(out))].set(own.astype(out.dtype), mode="drop")
    return out, cache.at[layer, jnp.where(single, table[:, 2], cache.shape[1])].set(updated, mode="drop")


def _prefill(
    inputs: Inputs, out: jax.Array, cache: jax.Array, layer: jax.Array, sequences: Sequences, sizes: Sizes
) -> tuple[jax.Array, jax.Array]:
    """For the sequences with several tokens. A *run* is those up to the next state that is kept."""
    table, counts, length = sequences.page_table, jnp.diff(sequences.query_starts), chunk_length(len(out))
    ends, sources, targets = table[:, 1::2], table[:, :-1:2], table[:, 2::2]
    starts = jnp.concatenate([(sequences.kv_lengths - counts)[:, None], ends[:, :-1]], 1)
    tokens = sequences.query_starts[:-1, None] + starts - starts[:, :1]
    live = ((counts > 1)[:, None] & (ends > starts)).ravel()
    runs = jnp.stack([starts, tokens, tokens + ends - starts, sources, targets], -1).reshape(len(live), -1)
    runs = runs[jnp.nonzero(live, size=len(live))]

    def run(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (position, first, end, source, target), (out, cache) = runs[index], carry

        def chunk(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (out, state, past), rows = carry, first + index * length + jnp.arange(length)
            channels, log_decay, strength = (
                jnp.where((rows < end)[:, None], x.at[rows].get(mode="clip"), 0) for x in (inputs.channels, *inputs[2:])
            )
            window = jnp.concatenate([past, channels], dtype=jnp.float32)
            convolved = jnp.stack([window[tap:][:length] * inputs.weights[tap] for tap in range(sizes.taps)]).sum(0)
            state, own = advance(state, *heads(convolved, sizes), log_decay, strength)
            out = out.at[jnp.where(rows < end, rows, len(out))].set(own.astype(out.dtype), mode="drop")
            return out, state, lax.dynamic_slice_in_dim(window, (rows < end).sum(), len(past))

        opened = open_block(cache[layer, source], position, sizes)
        out, state, past = lax.fori_loop(0, -((first - end) // length), chunk, (out, *opened))
        closed = close_block(state, past, sizes)[None, None]
        return out, lax.dynamic_update_slice(cache, closed, (layer, target, 0, 0, 0))

    return lax.fori_loop(0, live.sum(), run, (out, cache))
