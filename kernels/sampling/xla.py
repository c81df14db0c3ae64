"""The choice of tokens in XLA, for all rows at once."""

import jax
import jax.numpy as jnp
from jax import lax

from .settings import GREEDY_BELOW, SamplerSettings
from .truncation import truncate


def choose(
    logits: jax.Array, settings: SamplerSettings, counts: jax.Array, bias: jax.Array, valid_ids: int
) -> tuple[jax.Array, jax.Array]:
    sequences, _, vocabulary = logits.shape
    ids = jnp.arange(vocabulary)
    scores = lax.cond(settings.adjusted.any(), lambda: _adjust(logits, settings, counts, bias), lambda: logits)
    allowed = (settings.allowed[:, :, None] >> jnp.arange(32)).reshape(sequences, 1, -1)[..., :vocabulary] & 1
    scores = jnp.where((allowed == 1) & (ids < valid_ids), scores, -jnp.inf)
    greedy = settings.temperature < GREEDY_BELOW
    best = scores.argmax(-1).astype(jnp.int32)
    tokens = lax.cond(greedy.all(), lambda: best, lambda: jnp.where(greedy[:, None], best, _draw(scores, settings)))
    return tokens, jax.nn.logsumexp(logits, axis=-1)


def _adjust(logits: jax.Array, settings: SamplerSettings, counts: jax.Array, bias: jax.Array) -> jax.Array:
    """Adds the bias, then the penalties. A row counts the drafts before it as part of the answer."""
    counts, bias = (table.at[settings.lanes].get(mode="clip")[:, None] for table in (counts, bias))
    before = jnp.pad(settings.drafts, ((0, 0), (1, 0)), constant_values=-1)
    counts += 2 * jnp.cumsum(before[:, :, None] == jnp.arange(logits.shape[2]), axis=1, dtype=jnp.int32)
    repetition, frequency, presence = (
        penalty[:, None, None]
        for penalty in (settings.repetition_penalty, settings.frequency_penalty, settings.presence_penalty)
    )
    scores = logits + bias
    scores = jnp.where(counts > 0, jnp.where(scores > 0, scores / repetition, scores * repetition), scores)
    scores -= frequency * (counts // 2) + presence * (counts > 1)
    return jnp.where(settings.adjusted[:, None, None], scores, logits)


def _draw(scores: jax.Array, settings: SamplerSettings) -> jax.Array:
    sequences, columns, vocabulary = scores.shape

    def by_row(values: jax.Array) -> jax.Array:
        return jnp.repeat(values, columns)[:, None]

    def noise(seed: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        # The default mode's 23 bits would misstate the tail of a large vocabulary.
        return jax.random.gumbel(key, (vocabulary,), mode="high")

    rows = (scores - scores.max(-1, keepdims=True)).reshape(-1, vocabulary)
    rows /= by_row(jnp.maximum(settings.temperature, GREEDY_BELOW))
    rows = truncate(rows, by_row(settings.top_k), by_row(settings.top_p), by_row(settings.min_p))
    positions = (settings.positions[:, None] + jnp.arange(columns)).ravel()
    rows += jax.vmap(noise)(jnp.repeat(settings.seeds, columns, axis=0), positions)
    return rows.argmax(-1).astype(jnp.int32).reshape(sequences, columns)
