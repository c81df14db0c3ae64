"""What each sequence of a step asks of the sampler."""

from typing import Any, NamedTuple

GREEDY_BELOW = 1e-5  # Of the temperature.


class SamplerSettings(NamedTuple):
    """Each field is [R], unless it says otherwise."""

    lanes: Any  # The row of the counts and the bias; one past the last for a sequence that samples nothing.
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
