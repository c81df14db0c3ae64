"""Continuous batching with chunked prefill and preemption, first come first served. It holds no tensors."""

import dataclasses
from collections import deque
from collections.abc import Container, Sequence
from typing import NamedTuple

from .kv import Holding, KvManager


@dataclasses.dataclass(eq=False)
class Job:
    """One sequence, as the scheduler sees it."""

    tokens: list[int]  # The prompt, then the answer as far as the host knows it.
    max_length: int  # Of prompt and answer together.
    holding: Holding
    reuse_prefix: bool = True
    adapter: int = -1  # Its number, or -1 for none.
    rank: int = 0  # That of its scheduler.
    drafts: Sequence[int] = ()  # Guesses at the next tokens, to verify in its next step.
    computed: int = 0  # Positions whose KV is written once the scheduled steps have run.
    pending: int = 0  # Tokens that scheduled steps will add.
    lane: int | None = None  # While it runs, its row in the sampler's state.
    cached_tokens: int | None = None  # Found in the prefix cache when it first ran.


class Chunk(NamedTuple):
    """A job's part of a step: positions `start` to `end`, of which the last are its `drafts`."""

    job: Job
    start: int
    end: int
    drafts: Sequence[int]
    samples: bool  # It reaches the job's last token.
    admitted: bool  # The job has just been given its lane.


class Scheduler:
    """A step may be scheduled before the last is `complete`, unless that one has drafts."""

    def __init__(self, kv: KvManager, max_sequences: int, max_step_tokens: int, rank: int = 0) -> None:
        self.rank = rank
        self.kv = kv
        self.max_sequences = max_sequences
        self.max_step_tokens = max_step_tokens
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.preemptions = 0
        self._free_lanes = list(range(max_sequences))

    def add(self, prompt: Sequence[int], max_length: int, reuse_prefix: bool = True, adapter: int = -1) -> Job:
        """The job must fit the KV cache when it is alone there."""
        job = Job(list(prompt), max_length, self._new_holding(adapter), reuse_prefix, adapter, self.rank)
        self.waiting.append(job)
        return job

    def burden(self, prompt: Sequence[int], adapter: int = -1) -> tuple[bool, int]:
        """Of several ranks, the one where this is least should take the prompt.

        It is whether the prompt would wait for a lane, then the tokens already here plus those it has no pages for.
        """
        jobs = [*self.running, *self.waiting]
        unseen = len(prompt) - self.kv.cached_length(self._new_holding(adapter), prompt)
        return len(jobs) >= self.max_sequences, sum(len(job.tokens) for job in jobs) + unseen

    def _new_holding(self, adapter: int) -> Holding:
        return self.kv.new_holding(adapter.to_bytes(32, signed=True))  # An adapter changes keys and values.

    def schedule(self, resting: Container[Job] = ()) -> list[Chunk]:
        """Jobs that are `resting` keep their lanes and pages, but have no part in this step."""
        chunks: list[Chunk] = []
        budget, preemptions = self.max_step_tokens, self.preemptions
        for job in self.running:  # Preemption shortens the list from its end, so no job in `chunks` is a victim.
            ends_in_flight = job.pending and len(job.tokens) + job.pending >= job.max_length
            if budget and not ends_in_flight and job not in resting and (chunk := self._advance(job, budget)):
                chunks.append(chunk)
                budget -= chunk.end - chunk.start
        while budget and self.preemptions == preemptions and (chunk := self._admit(budget)):
            chunks.append(chunk)
            budget -= chunk.end - chunk.start
        return chunks

    def room_to_draft(self, chunk: Chunk, wanted: int) -> int:
        """How many drafts a drafting layer may make in a scheduled chunk. Each but the first needs a position's KV."""
        ahead = min(wanted - 1, chunk.job.max_length - 1 - chunk.end)
        return 1 + self.kv.hold_ahead(chunk.job.holding, chunk.end, ahead) if chunk.samples and ahead >= 0 else 0

    def complete(self, chunk: Chunk, tokens: Sequence[int]) -> None:
        """Takes what a chunk that `samples` gave: the drafts that were right, and one token more."""
        job = chunk.job
        job.tokens.extend(tokens)
        job.pending -= 1
        if job.lane is not None:
            if chunk.drafts:
                job.computed = len(job.tokens) - 1
            self.kv.publish(job.holding, job.tokens, job.computed)

    def remove(self, job: Job) -> None:
        """Frees its pages at once. A step in flight may still write to them, but runs before any that reuses them."""
        if job.lane is None:
            self.waiting.remove(job)
        else:
            self.kv.leave(job.holding, job.tokens, job.computed)
            self._stop(job)

    def preempt(self) -> None:
        """The newest running job gives up its pages, and is the next to be computed again."""
        self.waiting.appendleft(self.running[-1])
        self._stop(self.running[-1])
        self.preemptions += 1

    def _advance(self, job: Job, budget: int) -> Chunk | None:
        """Preempts the newest jobs, and at last this one, until it has its pages."""
        while job.lane is not None:
            if chunk := self._reserve(job, budget, admitted=False):
                return chunk
            self.preempt()
        return None

    def _admit(self, budget: int) -> Chunk | None:
        if not self.waiting or not self._free_lanes or self.waiting[0].pending:
            return None
        job = self.waiting[0]
        cached = self.kv.admit(job.holding, job.tokens, self.max_step_tokens, job.reuse_prefix)
        if cached is None:
            return None
        self.running.append(self.waiting.popleft())
        job.lane, job.computed, job.drafts = self._free_lanes.pop(), cached, ()
        if job.cached_tokens is None:
            job.cached_tokens = cached
        chunk = self._reserve(job, budget, admitted=True)
        assert chunk is not None, "admission counted these pages"
        return chunk

    def _reserve(self, job: Job, budget: int, admitted: bool) -> Chunk | None:
        start, length = job.computed, len(job.tokens) + job.pending
        wanted = min(len(job.drafts), max(min(start + budget, job.max_length - 1) - length, 0))
        drafts = job.drafts[: self.kv.settle(job.holding, start, wanted)]
        end = min(length + len(drafts), start + budget)
        if not self.kv.reserve(job.holding, start, end, len(drafts)):
            return None
        job.computed, job.drafts = end, ()
        job.pending += end >= length
        self.kv.publish(job.holding, job.tokens, end)
        return Chunk(job, start, end, drafts, end >= length, admitted)

    def _stop(self, job: Job) -> None:
        assert job.lane is not None
        self.running.remove(job)
        self.kv.release(job.holding)
        self._free_lanes.append(job.lane)
        job.lane, job.computed = None, 0


def least_burdened(schedulers: Sequence[Scheduler], prompt: Sequence[int], adapter: int = -1) -> Scheduler:
    """That of the rank which should take a prompt."""
    return min(schedulers, key=lambda one: one.burden(prompt, adapter)) if len(schedulers) > 1 else schedulers[0]
