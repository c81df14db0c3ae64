"""What one device computes in a step, and what goes in and comes out. `programs.py` compiles it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...kernels.sampling.settings import SamplerSettings
from ...models.lora.bank import Bank
from ...models.network.decoder import Decoder
from ...models.step.forward import Activity, Batch, Caches, whole_activity
from ...paging.store import ExpertStore
from .bundle import Bundle
from .drafting import DraftInput, Verified, draft
from .sampler import SamplerState, Scores, guess, sample, score


class StepInput(NamedTuple):
    batch: Batch  # The token `-1 - lane` stands for the one that the step before sampled in that lane.
    logit_tokens: Any  # [R, C] the tokens of the batch whose logits are sampled.
    settings: SamplerSettings
    drafting: DraftInput | None  # If a drafting layer is used.


class StepOutput(NamedTuple):
    """Every device has all of it, with the ranks' rows in turn."""

    scores: Scores
    emitted: Any
    drafts: Any  # [R, C - 1] for the next step, if a drafting layer is used.
    activity: Activity


class DeviceState(NamedTuple):
    caches: Caches
    sampler: SamplerState


def step(
    decoder: Decoder,
    store: ExpertStore | None,
    bank: Bank | None,
    state: DeviceState,
    bundled: Bundle,
    *,
    run: Any,
    valid_ids: int,
    hidden_rows: int,
) -> tuple[DeviceState, Bundle, jax.Array]:
    """From a `StepInput` to a `StepOutput`, and the hidden states to score."""
    inputs: StepInput = bundled.opened()
    tokens = inputs.batch.tokens
    tokens = jnp.where(tokens < 0, state.sampler.last_tokens.at[-1 - tokens].get(mode="clip"), tokens)
    batch, settings, drafts = inputs.batch._replace(tokens=tokens), inputs.settings, None
    carried, caches, activity = run(decoder, store, state.caches, batch, bank=bank)
    hidden, rows = decoder.hidden(carried), inputs.logit_tokens
    with jax.named_scope("sampler"):
        if rows.size > len(hidden):  # With drafts, most of the rows of a small step are padding.
            logits = decoder.logits(hidden)[rows]
        else:
            logits = decoder.logits(hidden[rows.ravel()]).reshape(*rows.shape, -1)
        scores, emitted, sampler = sample(logits, settings, state.sampler, valid_ids, decoder.backend)
    if inputs.drafting:

        def choose(logits: jax.Array, turn: jax.Array) -> jax.Array:
            ahead = settings._replace(positions=settings.positions + emitted + turn)
            return guess(logits, ahead, sampler, valid_ids, decoder.backend)

        rejected, most = (settings.drafts >= 0).sum(1) + 1 - emitted, settings.drafts.shape[1]
        verified = Verified(batch, carried, rejected, scores.tokens[jnp.arange(len(rows)), emitted - 1])
        drafts, caches, activity = draft(decoder, store, caches, activity, verified, inputs.drafting, choose, most)
    hidden = jnp.pad(hidden, ((0, hidden_rows - len(hidden)), (0, 0)))
    layout = decoder.layout
    output = StepOutput(*layout.join((scores, emitted, drafts), "tokens"), whole_activity(layout, activity))
    return DeviceState(caches, sampler), Bundle.of(output), hidden


def score_prompt(
    decoder: Decoder, hidden: jax.Array, rank: jax.Array, first: jax.Array, tokens: jax.Array, *, valid_ids: int
) -> Scores:
    rows = decoder.layout.join(lax.dynamic_slice_in_dim(hidden, first, len(tokens))[None], "tokens")[rank]
    logits = decoder.logits(rows)
    return score(logits, jax.nn.logsumexp(logits, axis=-1), tokens, jnp.bool(True), valid_ids)
