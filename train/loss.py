"""Cross-entropy a chunk of tokens at a time, so that all logits never exist at once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..kernels.backend import Backend
from ..kernels.numerics import compact
from ..models.network.decoder import Decoder
from ..models.parallel.layout import Layout

CHUNK_TOKENS = 256  # Enough for the head's product to be bound by arithmetic on every platform.


@partial(jax.custom_vjp, nondiff_argnums=(0, 5))
def token_losses(
    layout: Layout, hidden: jax.Array, decoder: Decoder, targets: jax.Array, wanted: jax.Array, backend: Backend
) -> jax.Array:
    """float32 [T]: minus the log-probability of `targets` where `wanted`, and zero elsewhere."""
    return _in_chunks(hidden, decoder, targets, wanted, backend, with_slopes=False)[0]


def cross_entropy(layout: Layout, logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The losses [T] of this device's `logits` [T, V] and the others', and their gradients in these."""
    (tokens, own), vocabulary = logits.shape, layout.architecture.vocabulary
    ids = layout.index("vocabulary") * own + jnp.arange(own)
    scores = jnp.where(ids < vocabulary, logits, -jnp.inf) if own * layout.parts("vocabulary") > vocabulary else logits
    log_sums = jax.nn.logsumexp(layout.join(jax.nn.logsumexp(scores, 1)[None], "vocabulary"), 0)
    right = logits.at[jnp.arange(tokens), targets - ids[0]].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return log_sums - layout.sum(right, "vocabulary"), jnp.exp(scores - log_sums[:, None]) - (ids == targets[:, None])


def _in_chunks(
    hidden: jax.Array, decoder: Decoder, targets: jax.Array, wanted: jax.Array, backend: Backend, with_slopes: bool
) -> tuple[jax.Array, Any]:
    """The losses, and each one's gradient in its own hidden state, taken while its logits are at hand."""
    tokens = len(hidden)
    size = min(CHUNK_TOKENS, tokens)
    order, count = compact(wanted)
    chunks = jnp.pad(order, (0, -tokens % size)).reshape(-1, size)

    layout, head = decoder.layout, decoder.own_head()

    def run_chunk(index: jax.Array, results: tuple[jax.Array, jax.Array | None]) -> tuple[jax.Array, jax.Array | None]:
        (losses, slopes), chunk = results, chunks[index]
        logits, pull_back = jax.vjp(lambda rows: decoder.own_logits(rows, head), hidden[chunk])
        own, d_logits = cross_entropy(layout, logits, targets[chunk])
        if slopes is not None:
            slopes = slopes.at[index].set(pull_back(d_logits)[0].astype(jnp.float32))
        return losses.at[index].set(own), slopes

    # Chunks of prompt and padding are skipped, but not on a GPU, which would ask the host for the loop's length.
    if layout.parts("vocabulary") > 1:  # Every device must reach each sum.
        count = layout.join(count[None], "tokens").max()
    needed = len(chunks) if backend.platform == "gpu" else -(-count // size)
    results = jnp.zeros(chunks.shape), jnp.zeros((*chunks.shape, hidden.shape[1])) if with_slopes else None
    results = lax.fori_loop(0, needed, run_chunk, results)
    places = jnp.where(wanted, jnp.cumsum(wanted) - 1, chunks.size)
    return jax.tree.map(lambda part: lax.collapse(part, 0, 2).at[places].get(mode="fill", fill_value=0), results)


def _forward(layout: Layout, hidden: jax.Array, *rest: Any) -> tuple[jax.Array, jax.Array]:
    losses, slopes = _in_chunks(hidden, *rest, with_slopes=True)
    return losses, slopes.astype(hidden.dtype)


def _backward(
    layout: Layout, backend: Backend, slopes: jax.Array, d_losses: jax.Array
) -> tuple[jax.Array, None, None, None]:
    """The slopes are through this device's logits, on which every device's copy of the loss depends."""
    return (slopes * layout.sum(d_losses, "vocabulary")[:, None]).astype(slopes.dtype), None, None, None


token_losses.defvjp(_forward, _backward)
