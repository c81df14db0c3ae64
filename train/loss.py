"""Cross-entropy a chunk of tokens at a time, so that all logits never exist at once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..kernels.backend import Backend
from ..kernels.numerics import compact
from ..models.decoder import Decoder

CHUNK_TOKENS = 256  # Enough for the head's product to be bound by arithmetic on every platform.


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def token_losses(
    hidden: jax.Array, decoder: Decoder, targets: jax.Array, wanted: jax.Array, backend: Backend
) -> jax.Array:
    """float32 [T]: minus the log-probability of `targets` where `wanted`, and zero elsewhere."""
    return _in_chunks(hidden, decoder, targets, wanted, backend, with_slopes=False)[0]


def _in_chunks(
    hidden: jax.Array, decoder: Decoder, targets: jax.Array, wanted: jax.Array, backend: Backend, with_slopes: bool
) -> tuple[jax.Array, Any]:
    """The losses, and each one's gradient in its own hidden state, taken while its logits are at hand."""
    tokens = len(hidden)
    size = min(CHUNK_TOKENS, tokens)
    order, count = compact(wanted)
    chunks = jnp.pad(order, (0, -tokens % size)).reshape(-1, size)

    def run_chunk(index: jax.Array, results: tuple[jax.Array, jax.Array | None]) -> tuple[jax.Array, jax.Array | None]:
        def losses_of(rows: jax.Array) -> jax.Array:
            logits = decoder.logits(rows)
            is_target = jnp.arange(logits.shape[1]) == targets[chunks[index], None]
            return jax.nn.logsumexp(logits, 1) - jnp.where(is_target, logits, 0).sum(1)

        losses, pull_back = jax.vjp(losses_of, hidden[chunks[index]])
        all_losses, slopes = results
        if slopes is not None:
            slopes = slopes.at[index].set(pull_back(jnp.ones(size))[0].astype(jnp.float32))
        return all_losses.at[index].set(losses), slopes

    # Chunks of prompt and padding are skipped, but not on a GPU, which would ask the host for the loop's length.
    needed = len(chunks) if backend.platform == "gpu" else -(-count // size)
    results = jnp.zeros(chunks.shape), jnp.zeros((*chunks.shape, hidden.shape[1])) if with_slopes else None
    results = lax.fori_loop(0, needed, run_chunk, results)
    places = jnp.where(wanted, jnp.cumsum(wanted) - 1, chunks.size)
    return jax.tree.map(lambda part: lax.collapse(part, 0, 2).at[places].get(mode="fill", fill_value=0), results)


def _forward(hidden: jax.Array, *rest: Any) -> tuple[jax.Array, jax.Array]:
    losses, slopes = _in_chunks(hidden, *rest, with_slopes=True)
    return losses, slopes.astype(hidden.dtype)


def _backward(backend: Backend, slopes: jax.Array, d_losses: jax.Array) -> tuple[jax.Array, None, None, None]:
    return (slopes * d_losses[:, None]).astype(slopes.dtype), None, None, None


token_losses.defvjp(_forward, _backward)
