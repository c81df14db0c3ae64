"""Chooses a token from each row of logits, with its sequence's own settings. Only a CPU has a kernel for it.

The order is: bias, penalties, the mask, temperature, `truncate`, and Gumbel-max.
"""

import jax

from ..backend import Backend
from . import native, xla
from .settings import SamplerSettings

__all__: list[str] = []


def choose(
    logits: jax.Array, settings: SamplerSettings, counts: jax.Array, bias: jax.Array, valid_ids: int, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    """The tokens [R, C], and the log-sum-exp of each row of `logits` [R, C, V].

    Both may be anything in range for a sequence that samples nothing, and for a row that follows no draft.

    Args:
      counts: int32 [lanes, V]: twice a token's uses in the answer, plus one if it is in the prompt.
      bias: float32 [lanes, V]
      valid_ids: Ids from this on, which the tokenizer lacks, are never chosen.
    """
    return (native if backend.family(__name__) == "native" else xla).choose(logits, settings, counts, bias, valid_ids)
