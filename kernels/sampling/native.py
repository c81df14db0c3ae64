"""The choice of tokens on a CPU. It skips the rows that count for nothing, and the noise of tokens that were cut."""

import jax
import jax.numpy as jnp
import numpy as np

from .. import native
from .settings import GREEDY_BELOW, SamplerSettings


def choose(
    logits: jax.Array, settings: SamplerSettings, counts: jax.Array, bias: jax.Array, valid_ids: int
) -> tuple[jax.Array, jax.Array]:
    own, seeds = settings, jnp.asarray(settings.seeds).view(jnp.int32).T
    # A row of each is a struct in `native.cc`.
    whole = own.lanes, *seeds, own.positions, own.top_k, own.adjusted, own.temperature < GREEDY_BELOW
    real = own.temperature, own.top_p, own.min_p, own.presence_penalty, own.frequency_penalty, own.repetition_penalty
    given = logits, jnp.stack(whole, 1, dtype=jnp.int32), jnp.stack(real, 1), own.drafts, own.allowed, counts, bias
    results = [jax.ShapeDtypeStruct(logits.shape[:2], dtype) for dtype in (jnp.int32, jnp.float32)]
    tokens, totals = native.call("choose_tokens", given, (), results, valid_ids=np.int64(valid_ids))
    return tokens, totals
