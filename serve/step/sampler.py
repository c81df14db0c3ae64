"""One fixed-shape call that samples for every sequence of a step, with its own settings, and verifies its drafts.

A sequence has C = 1 + (most drafts) rows of logits. Each row is sampled by Gumbel-max with noise that depends only on
the seed and the position, and a draft is right if it equals the sample. So a seed gives the same answer with or
without drafts.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..request import MAX_ALTERNATIVES
from .truncation import truncate

_GREEDY_BELOW = 1e-5


class SamplerSettings(NamedTuple):
    """Each field is [R], unless it says otherwise."""

    lanes: Any  # The row in `SamplerState`; one past the last for a sequence that samples nothing.
    seeds: Any  # uint32 [R, 2]
    positions: Any  # In the answer, of the first token to sample.
    drafts: Any  # [R, C - 1], padded with -1.
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    presence_penalty: Any
    frequency_penalty: Any
    repetition_penalty: Any
    adjusted: Any  # It has penalties or a bias, and its lane has been loaded.
    wants_alternatives: Any
    allowed: Any  # int32 [R, ceil(V / 32)]; see `Constraint.fill_mask`.


class SamplerState(NamedTuple):
    """What stays on the device between steps, with a row for each lane."""

    last_tokens: jax.Array  # The next step reads them here, so it need not wait for the host.
    counts: jax.Array  # int32 [lanes, V]: twice the uses in the answer, plus one if the token is in the prompt.
    bias: jax.Array  # float32 [lanes, V]


class Scores(NamedTuple):
    """Tokens and the model's log-probabilities for them. The alternatives have one axis more."""

    tokens: Any
    logprobs: Any
    alternatives: Any
    alternative_logprobs: Any


def describe_state(lanes: int, vocabulary: int, sharding: Any) -> SamplerState:
    shapes = ((lanes,), jnp.int32), ((lanes, vocabulary), jnp.int32), ((lanes, vocabulary), jnp.float32)
    return SamplerState._make(jax.ShapeDtypeStruct(*shape, sharding=sharding) for shape in shapes)


def load_lane(state: SamplerState, lane: jax.Array, counts: jax.Array, bias: jax.Array) -> SamplerState:
    return state._replace(
        counts=state.counts.at[lane].set(counts, mode="drop"), bias=state.bias.at[lane].set(bias, mode="drop")
    )


def sample(
    logits: jax.Array, settings: SamplerSettings, state: SamplerState, valid_ids: int
) -> tuple[Scores, jax.Array, SamplerState]:
    """From `logits` [R, C, V]: scores [R, C], and how many [R] of each sequence's tokens count.

    Ids from `valid_ids` on, which the tokenizer lacks, are never chosen.
    """
    sequences, columns, vocabulary = logits.shape
    ids = jnp.arange(vocabulary)
    scores = lax.cond(settings.adjusted.any(), lambda: _adjust(logits, settings, state), lambda: logits)
    allowed = (settings.allowed[:, :, None] >> jnp.arange(32)).reshape(sequences, 1, -1)[..., :vocabulary] & 1
    scores = jnp.where((allowed == 1) & (ids < valid_ids), scores, -jnp.inf)
    greedy = settings.temperature < _GREEDY_BELOW
    best = scores.argmax(-1).astype(jnp.int32)
    tokens = lax.cond(greedy.all(), lambda: best, lambda: jnp.where(greedy[:, None], best, _draw(scores, settings)))

    emitted = 1 + jnp.cumprod(tokens[:, :-1] == settings.drafts, axis=1, dtype=jnp.int32).sum(1)
    uses = 2 * (jnp.arange(columns) < emitted[:, None])
    state = state._replace(
        last_tokens=state.last_tokens.at[settings.lanes].set(tokens[jnp.arange(sequences), emitted - 1], mode="drop"),
        counts=state.counts.at[settings.lanes[:, None], tokens].add(uses, mode="drop"),
    )
    return score(logits, tokens, settings.wants_alternatives.any(), valid_ids), emitted, state


def guess(logits: jax.Array, settings: SamplerSettings, state: SamplerState, valid_ids: int) -> jax.Array:
    """Drafts [R], from a drafting layer's `logits` [R, V].

    They are drawn with the noise that the samples at those positions will have, so where the layer's distribution is
    the model's, they are right at any temperature.
    """
    return sample(logits[:, None], settings._replace(drafts=settings.drafts[:, :0]), state, valid_ids)[0].tokens[:, 0]


def score(logits: jax.Array, tokens: jax.Array, with_alternatives: jax.Array, valid_ids: int) -> Scores:
    """Log-probabilities of `tokens` [...] under `logits` [..., V]. Alternatives are zeros unless asked for."""
    total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    shape = (*tokens.shape, min(MAX_ALTERNATIVES, valid_ids))

    def likeliest() -> tuple[jax.Array, jax.Array]:
        # Compilers have their fast top-k for matrices only.
        values, ids = lax.top_k(logits[..., :valid_ids].reshape(tokens.size, -1), shape[-1])
        return ids.reshape(shape), values.reshape(shape) - total

    alternatives = lax.cond(with_alternatives, likeliest, lambda: (jnp.zeros(shape, jnp.int32), jnp.zeros(shape)))
    return Scores(tokens, (jnp.take_along_axis(logits, tokens[..., None], -1) - total)[..., 0], *alternatives)


def _adjust(logits: jax.Array, settings: SamplerSettings, state: SamplerState) -> jax.Array:
    """Adds the bias, then the penalties. A row counts the drafts before it as part of the answer."""
    counts, bias = (table.at[settings.lanes].get(mode="clip")[:, None] for table in (state.counts, state.bias))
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
    rows /= by_row(jnp.maximum(settings.temperature, _GREEDY_BELOW))
    rows = truncate(rows, by_row(settings.top_k), by_row(settings.top_p), by_row(settings.min_p))
    positions = (settings.positions[:, None] + jnp.arange(columns)).ravel()
    rows += jax.vmap(noise)(jnp.repeat(settings.seeds, columns, axis=0), positions)
    return rows.argmax(-1).astype(jnp.int32).reshape(sequences, columns)
