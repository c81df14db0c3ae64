"""Turns scheduled chunks into a step's inputs, and launches it without waiting for it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..answer import Answer
from ..memory.limits import SCORED_ROWS
from ..memory.paging_mode import Mode
from ..request import Token
from ..schedule.scheduler import Chunk
from .bundle import Bundle
from .executor import Executor
from .on_device import StepInput
from .sampler import Scores

_COPIED_PARAMS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


class Launch(NamedTuple):
    """A step that the device may still be running."""

    parts: Sequence[tuple[Chunk, Answer]]
    rows: Sequence[int]  # Of each part, in the output.
    draft_counts: Sequence[int]  # Of each part: how many of `output.drafts` count.
    bucket: int
    output: Bundle  # Of a `StepOutput`.
    prompt_scores: Sequence[tuple[Answer, int, Scores]]  # The first so many of each count.


def launch_step(
    executor: Executor, parts: Sequence[tuple[Chunk, Answer]], draft_counts: Sequence[int], bucket: int, mode: Mode
) -> Launch:
    """No rank has more than `bucket` tokens in `parts`. A drafting layer makes `draft_counts` for each."""
    inputs, ranks = executor.programs.blank_input(bucket), executor.model.mesh.ranks
    by_rank = [_rank_view(inputs, rank, ranks) for rank in range(ranks)]
    taken, rows, starts = [0] * ranks, [], []
    for (chunk, answer), drafts in zip(parts, draft_counts, strict=True):
        rank = chunk.job.rank
        own, row = by_rank[rank], taken[rank]
        if chunk.admitted and _adjusted(answer):
            _load_lane(executor, answer)
        _fill_tokens(own, row, chunk, answer)
        if chunk.samples:
            _fill_settings(own, row, chunk, answer)
        if own.drafting:
            own.drafting.following[row] = -1 if chunk.samples else chunk.job.tokens[chunk.end]
            own.drafting.counts[row] = drafts
        taken[rank] += 1
        rows.append(rank * len(own.logit_tokens) + row)
        starts.append(own.batch.query_starts[row])
    output = executor.step(inputs, mode)
    prompt_scores = [
        scored for start, part in zip(starts, parts, strict=True) for scored in _score_prompt(executor, start, *part)
    ]
    return Launch(parts, rows, draft_counts, bucket, jax.copy_to_host_async(output), prompt_scores)


def _load_lane(executor: Executor, answer: Answer) -> None:
    vocabulary, logit_bias = executor.model.architecture.vocabulary, answer.params.logit_bias
    bias = np.zeros(vocabulary, np.float32)
    bias[list(logit_bias)] = list(logit_bias.values())
    executor.load_lane(answer.job.rank, answer.job.lane or 0, answer.penalty_counts(vocabulary), bias)


def _score_prompt(executor: Executor, first_row: int, chunk: Chunk, answer: Answer) -> list[tuple[Answer, int, Scores]]:
    """Scores the prompt tokens that follow the chunk's, but for those scored before a preemption."""
    scored, end = [], min(chunk.end, answer.prompt_length - 1)
    for start in range(answer.scored, end, SCORED_ROWS):
        answer.scored = min(start + SCORED_ROWS, end)
        following = np.array(answer.job.tokens[start + 1 : answer.scored + 1], np.int32)
        scores = executor.score(chunk.job.rank, first_row + start - chunk.start, np.resize(following, SCORED_ROWS))
        scored.append((answer, len(following), scores))
    return scored


def _rank_view(inputs: StepInput, rank: int, ranks: int) -> StepInput:
    return (
        inputs
        if ranks == 1
        else jax.tree.map(lambda rows: rows[rank * len(rows) // ranks :][: len(rows) // ranks], inputs)
    )


def read_tokens(scores: Scores, where: Any, alternatives: int | None) -> list[Token]:
    """The tokens at the index `where` of scores that are on the host."""
    ids, logprobs = scores.tokens[where].tolist(), scores.logprobs[where].tolist()
    if not alternatives:
        return [Token(*token) for token in zip(ids, logprobs, strict=True)]
    others = (part[where][:, :alternatives].tolist() for part in (scores.alternatives, scores.alternative_logprobs))
    return [
        Token(token, logprob, tuple(zip(*likeliest, strict=True)))
        for token, logprob, *likeliest in zip(ids, logprobs, *others, strict=True)
    ]


def _adjusted(answer: Answer) -> bool:
    return answer.params.penalised or bool(answer.params.logit_bias)


def _fill_tokens(inputs: StepInput, row: int, chunk: Chunk, answer: Answer) -> None:
    batch, job = inputs.batch, chunk.job
    first = batch.query_starts[row]
    last = first + chunk.end - chunk.start
    # A chunk past the tokens that the host knows is the one token that the step in flight is sampling.
    batch.tokens[first:last] = [*job.tokens[chunk.start : chunk.end], *chunk.drafts] or -1 - (job.lane or 0)
    batch.query_starts[row + 1 :] = last
    batch.unread[first : last - 1 - len(chunk.drafts)] = answer.params.prompt_logprobs is None
    batch.kv_lengths[row] = chunk.end
    batch.adapters[row] = answer.adapter_place
    for pages, table in zip(batch.page_tables, job.holding.tables, strict=True):
        pages[row, : len(table.row)] = table.row


def _fill_settings(inputs: StepInput, row: int, chunk: Chunk, answer: Answer) -> None:
    settings, params, drafts = inputs.settings, answer.params, len(chunk.drafts)
    last = inputs.batch.query_starts[row + 1]
    inputs.logit_tokens[row, : drafts + 1] = range(last - drafts - 1, last)
    settings.lanes[row] = chunk.job.lane
    settings.seeds[row] = answer.seed
    settings.positions[row] = position = chunk.end - drafts - answer.prompt_length
    settings.drafts[row, :drafts] = chunk.drafts
    settings.top_k[row] = min(params.top_k, np.iinfo(np.int32).max)
    settings.adjusted[row] = _adjusted(answer)
    settings.wants_alternatives[row] = bool(params.logprobs)
    for name in _COPIED_PARAMS:
        getattr(settings, name)[row] = getattr(params, name)
    answer.fill_mask(settings.allowed[row], position)
