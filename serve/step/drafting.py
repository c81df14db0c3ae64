"""The end of a step whose model has a drafting layer: that layer guesses the tokens after those just sampled.

The layer keeps its KV in the model's pages. Its entry at position i is of the model's output there, and of token i + 1.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...kernels.numerics import compact
from ...models.network.decoder import Decoder
from ...models.step.forward import Activity, Batch, Caches, forward
from ...paging.store import ExpertStore


class DraftInput(NamedTuple):
    """Each field is [R]."""

    following: Any  # The token after a sequence's last in this step, or -1 if the step samples it.
    counts: Any  # The drafts to make. The sequence has pages for one position fewer past its last.


class Verified(NamedTuple):
    """What a step knows once it has sampled."""

    batch: Batch
    carried: jax.Array  # [T, ...] from `Decoder.carried`.
    rejected: jax.Array  # [R] how many of a sequence's last tokens were wrong drafts.
    sampled: jax.Array  # [R] the token after its right ones.


class _Guessing(NamedTuple):
    tokens: jax.Array  # [R]
    carried: jax.Array  # [R, ...]
    caches: Caches
    activity: Activity


def draft(
    decoder: Decoder,
    store: ExpertStore | None,
    caches: Caches,
    activity: Activity,
    verified: Verified,
    inputs: DraftInput,
    choose: Callable[[jax.Array, jax.Array], jax.Array],
    most: int,
) -> tuple[jax.Array, Caches, Activity]:
    """Drafts [R, most], of which `inputs.counts` count, and `activity` with theirs added.

    `choose(logits [R, V], turn)` gives the tokens of a turn.
    """
    batch, ends = verified.batch._replace(unread=None), verified.batch.query_starts[1:]
    last = ends - 1 - verified.rejected
    following = jnp.where(inputs.following < 0, verified.sampled, inputs.following)
    places = jnp.where(ends > batch.query_starts[:-1], last, len(batch.tokens))
    shifted = batch._replace(tokens=jnp.roll(batch.tokens, -1).at[places].set(following, mode="drop"))
    remember = partial(Decoder.remember, carried=verified.carried)
    _, caches, _ = forward(decoder, store, caches, shifted, decoder.backend, through=remember)

    def guess(before: _Guessing, turn: jax.Array) -> tuple[_Guessing, jax.Array]:
        wanted = turn < inputs.counts
        order, starts = compact(wanted)[0], jnp.pad(jnp.cumsum(wanted, dtype=jnp.int32), (1, 0))
        lengths = jnp.where(wanted, batch.kv_lengths - verified.rejected + turn, 0)
        one_each = Batch(before.tokens[order], starts, lengths, batch.page_tables)
        predict = partial(Decoder.predict_ahead, carried=before.carried[order])
        outputs, caches, activity = forward(decoder, store, before.caches, one_each, decoder.backend, through=predict)
        carried, hidden = (values[starts[:-1]] for values in outputs)
        tokens = choose(decoder.logits(hidden), turn)
        return _Guessing(tokens, carried, caches, before.activity.with_counts_of(activity)), tokens

    first = _Guessing(following, verified.carried[last], caches, activity)
    (_, _, caches, activity), drafts = lax.scan(guess, first, jnp.arange(most))
    return drafts.T, caches, activity
