"""Runs scheduled steps on the device without waiting for them."""

import functools
import itertools
import operator
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..models.inference import Caches, new_caches
from ..models.model import Model, Progress
from .answer import Answer
from .limits import SCORED_ROWS
from .paging_mode import Mode, bucket_modes
from .programs import DeviceState, Programs, StepInput, StepOutput
from .request import Token
from .sampler import Scores
from .scheduler import Chunk

_COMPILING_THREADS = 4  # Each takes memory of its own.
_COPIED_PARAMS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


class Launch(NamedTuple):
    """A step that the device may still be running."""

    parts: Sequence[tuple[Chunk, Answer]]
    bucket: int
    output: StepOutput
    prompt_scores: Sequence[tuple[Answer, int, Scores]]  # The first so many of each count.


class Runner:
    """`splits` has the programs of each of `EngineLimits.splits`, and `split` is the index of those in use."""

    def __init__(self, programs: Programs) -> None:
        self.splits = splits = [programs.at_split(kv_tokens) for kv_tokens in programs.limits.splits]
        self.split = 0
        self._step_program = functools.cache(lambda split, bucket, mode: splits[split].compile_step(bucket, mode))
        self._move_program = functools.cache(lambda old, new: splits[new].compile_page_move(splits[old]))
        self._slots_program = functools.cache(lambda split: splits[split].compile_new_slots())
        self._scoring_program = functools.cache(splits[0].compile_scoring)
        self._lane_program = functools.cache(splits[0].compile_lane_loading)
        sampler = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), splits[0].state_spec.sampler)
        self._state = DeviceState(new_caches(self.model, splits[0].pages), sampler)
        if programs.limits.paging_mode != "cache":
            self._renew_slots(self._free_slots())

    @property
    def model(self) -> Model:
        """With the plan of the split in use."""
        return self._programs.model

    def bucket(self, tokens: int) -> int:
        return next(size for size in self._programs.limits.buckets if size >= tokens)

    def warm_up(self, progress: Progress, step_tokens: Sequence[int] | None = None) -> None:
        """Compiles the steps of these sizes, or else every program. What is not compiled here is on first use."""
        limits, moe, splits = self._programs.limits, self.model.architecture.moe, range(len(self.splits))
        buckets = sorted({self.bucket(tokens) for tokens in step_tokens or limits.buckets})
        steps: list[tuple[int, Mode]] = [
            (bucket, mode) for bucket in buckets for mode in bucket_modes(limits.paging_mode, bucket, moe)
        ]
        tasks: list[Any] = [partial(self._step_program, split, *step) for split in splits for step in steps]
        if step_tokens is None:
            tasks += [self._scoring_program, self._lane_program]
        if len(splits) > 1:
            tasks += [partial(self._move_program, *pair) for pair in itertools.permutations(splits, 2)]
            tasks += [partial(self._slots_program, split) for split in splits]
        progress("Compiling", 0, len(tasks))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _COMPILING_THREADS)) as threads:
            for done, _ in enumerate(threads.map(operator.call, tasks), 1):
                progress("Compiling", done, len(tasks))
        for bucket, mode in steps:  # A program's first run loads its kernels.
            jax.block_until_ready(self._run(self._programs.blank_input(bucket), mode))

    def move(self, split: int, kept_pages: Sequence[Sequence[int]]) -> None:
        """Changes to another split, with `KvManager.resize`'s pages. Each buffer is freed before the next is made."""
        policy_state, old = self._free_slots(), self._state.caches.kv
        sizes = zip(kept_pages, self.splits[split].pages, strict=True)
        sources = [np.pad(np.array(kept, np.int32), (0, size - len(kept))) for kept, size in sizes]
        kv = self._move_program(self.split, split)(old, sources, [np.int32(len(kept)) for kept in kept_pages])
        self.split, self._state = split, self._state._replace(caches=Caches(jax.block_until_ready(kv), None))
        for cache in old:
            cache.delete()
        self._renew_slots(policy_state)

    @property
    def _programs(self) -> Programs:
        return self.splits[self.split]

    def _free_slots(self) -> Any:
        """Returns the policy's state, which outlives them."""
        cache = jax.block_until_ready(self._state.caches.experts)
        cache.slots.delete()
        return cache.policy_state

    def _renew_slots(self, policy_state: Any) -> None:
        cache = self._slots_program(self.split)(self.model.experts, policy_state)
        self._state = self._state._replace(caches=self._state.caches._replace(experts=cache))

    def launch(self, parts: Sequence[tuple[Chunk, Answer]], bucket: int, mode: Mode) -> Launch:
        inputs = self._programs.blank_input(bucket)
        for row, (chunk, answer) in enumerate(parts):
            if chunk.admitted and _adjusted(answer):
                self._load_lane(answer)
            _fill_tokens(inputs, row, chunk)
            if chunk.samples:
                _fill_settings(inputs, row, chunk, answer)
        output, hidden = self._run(inputs, mode)
        prompt_scores = [
            scored
            for first_row, (chunk, answer) in zip(inputs.batch.query_starts, parts, strict=False)
            for scored in self._score_prompt(hidden, first_row, chunk, answer)
        ]
        return Launch(parts, bucket, jax.copy_to_host_async(output), prompt_scores)

    def _run(self, inputs: StepInput, mode: Mode) -> tuple[StepOutput, jax.Array]:
        program, model = self._step_program(self.split, len(inputs.batch.tokens), mode), self.model
        self._state, output, hidden = program(model.decoder, model.experts, self._programs.bank, self._state, inputs)
        return output, hidden

    def _load_lane(self, answer: Answer) -> None:
        vocabulary, logit_bias = self.model.architecture.vocabulary, answer.params.logit_bias
        bias = np.zeros(vocabulary, np.float32)
        bias[list(logit_bias)] = list(logit_bias.values())
        lane = np.int32(answer.job.lane or 0)
        sampler = self._lane_program()(self._state.sampler, lane, answer.penalty_counts(vocabulary), bias)
        self._state = self._state._replace(sampler=sampler)

    def _score_prompt(
        self, hidden: jax.Array, first_row: int, chunk: Chunk, answer: Answer
    ) -> list[tuple[Answer, int, Scores]]:
        """Scores the prompt tokens that follow the chunk's, but for those scored before a preemption."""
        scored, end = [], min(chunk.end, answer.prompt_length - 1)
        for start in range(answer.scored, end, SCORED_ROWS):
            answer.scored = min(start + SCORED_ROWS, end)
            following = np.array(answer.job.tokens[start + 1 : answer.scored + 1], np.int32)
            row = np.int32(first_row + start - chunk.start)
            scores = self._scoring_program()(self.model.decoder, hidden, row, np.resize(following, SCORED_ROWS))
            scored.append((answer, len(following), scores))
        return scored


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


def _fill_tokens(inputs: StepInput, row: int, chunk: Chunk) -> None:
    batch, job = inputs.batch, chunk.job
    first = batch.query_starts[row]
    last = first + chunk.end - chunk.start
    # A chunk past the tokens that the host knows is the one token that the step in flight is sampling.
    batch.tokens[first:last] = [*job.tokens[chunk.start : chunk.end], *chunk.drafts] or -1 - (job.lane or 0)
    batch.query_starts[row + 1 :] = last
    batch.kv_lengths[row] = chunk.end
    batch.adapters[row] = job.adapter
    for pages, table in zip(batch.page_tables, job.holding.tables, strict=True):
        pages[row, : len(table.pages)] = table.pages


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
