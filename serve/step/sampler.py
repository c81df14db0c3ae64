"""One fixed-shape call that samples for every sequence of a step, with its own settings, and verifies its drafts.

A sequence has C = 1 + (most drafts) rows of logits. Each row is sampled by Gumbel-max with noise that depends only on
the seed and the position, and a draft is right if it equals the sample. So a seed gives the same answer with or
without drafts.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...kernels.backend import Backend
from ...kernels.sampling import choose
from ...kernels.sampling.settings import SamplerSettings
from ..request import MAX_ALTERNATIVES


class SamplerState(NamedTuple):
    """What stays on the device between steps, with a row for each lane."""

    last_tokens: jax.Array  # The next step reads them here, so it need not wait for the host.
    counts: jax.Array  # As `choose` takes them, and the next.
    bias: jax.Array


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
    logits: jax.Array, settings: SamplerSettings, state: SamplerState, valid_ids: int, backend: Backend
) -> tuple[Scores, jax.Array, SamplerState]:
    """From `logits` [R, C, V]: scores [R, C], and how many [R] of each sequence's tokens count."""
    sequences, columns, _ = logits.shape
    tokens, totals = choose(logits, settings, state.counts, state.bias, valid_ids, backend)
    emitted = 1 + jnp.cumprod(tokens[:, :-1] == settings.drafts, axis=1, dtype=jnp.int32).sum(1)
    uses = 2 * (jnp.arange(columns) < emitted[:, None])
    state = state._replace(
        last_tokens=state.last_tokens.at[settings.lanes].set(tokens[jnp.arange(sequences), emitted - 1], mode="drop"),
        counts=state.counts.at[settings.lanes[:, None], tokens].add(uses, mode="drop"),
    )
    return score(logits, totals, tokens, settings.wants_alternatives.any(), valid_ids), emitted, state


def guess(
    logits: jax.Array, settings: SamplerSettings, state: SamplerState, valid_ids: int, backend: Backend
) -> jax.Array:
    """Drafts [R], from a drafting layer's `logits` [R, V].

    They are drawn with the noise that the samples at those positions will have, so where the layer's distribution is
    the model's, they are right at any temperature.
    """
    alone = settings._replace(drafts=settings.drafts[:, :0])
    return choose(logits[:, None], alone, state.counts, state.bias, valid_ids, backend)[0][:, 0]


def score(
    logits: jax.Array, totals: jax.Array, tokens: jax.Array, with_alternatives: jax.Array, valid_ids: int
) -> Scores:
    """Log-probabilities of `tokens` [...] under `logits` [..., V], whose log-sum-exp is `totals` [...].

    Alternatives are zeros unless asked for.
    """
    total = totals[..., None]
    shape = (*tokens.shape, min(MAX_ALTERNATIVES, valid_ids))

    def likeliest() -> tuple[jax.Array, jax.Array]:
        # Compilers have their fast top-k for matrices only.
        values, ids = lax.top_k(logits[..., :valid_ids].reshape(tokens.size, -1), shape[-1])
        return ids.reshape(shape), values.reshape(shape) - total

    alternatives = lax.cond(with_alternatives, likeliest, lambda: (jnp.zeros(shape, jnp.int32), jnp.zeros(shape)))
    return Scores(tokens, (jnp.take_along_axis(logits, tokens[..., None], -1) - total)[..., 0], *alternatives)
