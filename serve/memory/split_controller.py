"""Chooses how to split device memory between expert slots and KV pages as the load changes (MV-WSA). Plain Python.

Each split is costed in seconds for a generated token. More slots save misses. More KV lets more answers share each
step's copies, and keeps conversations from being prefilled again. At the cheapest split, moving bytes either way loses.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...paging.reuse import ExpertReuse
from ..schedule.scheduler import Job, Scheduler

_INTERVAL_STEPS = 4
_PAYBACK_STEPS = 64  # A move refills the slots, and must earn that back in this many steps.
_HOLD_STEPS = 256  # After a move has failed, no other is tried for this long unless it is needed.
_LOOKAHEAD_TOKENS = 64  # An answer is given room to grow by this many, and taken to end after twice as many.
_DECAY = 0.5 ** (1 / 256)  # For each step.
_REMEMBERED_CONVERSATIONS = 4096


class Split(NamedTuple):
    kv_tokens: int
    slots: int


class Costs(NamedTuple):
    """In seconds."""

    copy: float  # Of one expert from the host.
    read: float  # Of one expert in device memory.
    step: float  # Of reading all the other weights.


class SplitController:
    def __init__(self, splits: Sequence[Split], costs: Costs, reuse: ExpertReuse, scheduler: Scheduler) -> None:
        """`splits` go from the least KV to the most."""
        self.splits = splits
        self._costs = costs
        self._reuse = reuse
        self._scheduler = scheduler
        self._steps = self._held_until = 0
        self._wanted: int | None = None
        self._generated = 1.0
        self._prefilled = np.zeros(len(splits))  # The tokens that each split would have prefilled again lately.
        self._written = 0  # Tokens of KV so far. It is the clock that a conversation's pages age by.
        self._ended: OrderedDict[bytes, int] = OrderedDict()  # By the name of its last full page.

    def arrived(self, job: Job) -> None:
        names, size = self._scheduler.kv.page_names(job.holding, job.tokens), self._scheduler.kv.page_size
        known = next((count for count in range(len(names), 0, -1) if names[count - 1] in self._ended), 0)
        distance = self._written - self._ended[names[known - 1]] + known * size if known else 0
        self._prefilled += [known * size * (distance > split.kv_tokens) for split in self.splits]
        self._written += len(job.tokens)

    def ended(self, job: Job) -> None:
        kv = self._scheduler.kv
        # The next turn may spell the last few tokens differently, so a few last pages stand for the conversation.
        for name in kv.page_names(job.holding, job.tokens)[-3:] if kv.prefix_caching else ():
            self._ended[name] = self._written
            self._ended.move_to_end(name)
        while len(self._ended) > 3 * _REMEMBERED_CONVERSATIONS:
            self._ended.popitem(last=False)

    def observe(self, sizes: np.ndarray, generated: int, decoding: bool) -> None:
        """After each step. `sizes` is as in `ExpertReuse.observe`."""
        if decoding:
            self._reuse.observe(sizes)
        self._generated = self._generated * _DECAY + generated
        self._prefilled *= _DECAY
        self._written += generated

    def hold_off(self) -> None:
        self._held_until = self._steps + _HOLD_STEPS

    def choose(self, current: int, streaming: bool = False) -> int:
        """The split for the next step. A move is made once it is wanted twice in a row, or at once if it is needed."""
        scheduler = self._scheduler
        jobs = list(itertools.islice(itertools.chain(scheduler.running, scheduler.waiting), scheduler.max_sequences))
        if not jobs:
            return current
        lengths = [min(len(job.tokens) + len(job.drafts) + _LOOKAHEAD_TOKENS, job.max_length) for job in jobs]
        floor = next(index for index, split in enumerate(self.splits) if split.kv_tokens >= max(lengths))
        self._steps += 1
        if current >= floor and (self._steps % _INTERVAL_STEPS or self._steps < self._held_until):
            return current
        size = scheduler.kv.page_size
        totals = np.cumsum([-(-length // size) * size for length in lengths])
        batches = [max(int(np.searchsorted(totals, split.kv_tokens, "right")), 1) for split in self.splits]
        seconds = [self._token_seconds(index, jobs, batch, streaming) for index, batch in enumerate(batches)]
        best = min(range(floor, len(self.splits)), key=seconds.__getitem__)
        saved = (seconds[current] - seconds[best]) * batches[best] * _PAYBACK_STEPS
        before, self._wanted = self._wanted, best if saved > self.splits[best].slots * self._costs.copy else None
        return best if current < floor or before == self._wanted == best else current

    def _token_seconds(self, index: int, jobs: Sequence[Job], batch: int, streaming: bool) -> float:
        costs, slots, chunk = self._costs, self.splits[index].slots, self._scheduler.max_step_tokens

        def step_seconds(tokens: int) -> float:
            parts = costs.step + self._reuse.needed(tokens) * costs.read, self._reuse.misses(tokens, slots) * costs.copy
            return max(parts) if streaming and tokens > 1 else sum(parts)

        # Prompts that fit now share their steps. Each later one turns a decode step into a prefill of its own.
        decode, unread = step_seconds(batch), [max(len(job.tokens) - job.computed, 0) for job in jobs]
        prefill = sum(unread[:batch]) * step_seconds(chunk) / chunk
        later = [tokens for tokens in unread[batch:] if tokens]
        if later:
            mean = sum(later) // len(later)
            prefill += len(later) * (max(mean / chunk, 1) * step_seconds(min(mean + batch, chunk)) - decode)
        ahead = sum(min(job.max_length - len(job.tokens), 2 * _LOOKAHEAD_TOKENS) for job in jobs)
        again = self._prefilled[index] / self._generated * step_seconds(chunk) / chunk
        return decode / batch + prefill / max(ahead, 1) + again
