"""An engine's loop in simulated time, with costs in place of a device.

It keeps the rules of `serve/schedule`, and a test holds it to the real engine's steps. But it tracks the running
answers by their count and total length, so a step takes the same time to simulate however many there are.
"""

import dataclasses
import functools
import heapq
import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ..latency import Timing
from ..workloads import Serving
from .layers import no_costs
from .serving_step import Batch, ServingStep, Span

PHASES = ("decode", "prefill")  # A step with any prompt tokens is a prefill.

_LONGEST_LEAP = 128  # Steps. Their cost is taken at the middle one.


class Requests(NamedTuple):
    arrivals: Sequence[float]
    prompts: Sequence[int]  # Their lengths.
    answers: Sequence[int]
    concurrency: int | None = None  # The client holds the others back.

    @classmethod
    def of(cls, workload: Serving, rate: float, repeat: int = 0) -> Self:
        lengths = ([length] * workload.num_prompts for length in (workload.input_len, workload.output_len))
        return cls(workload.arrivals(rate, repeat).tolist(), *lengths, concurrency=workload.max_concurrency)


@dataclasses.dataclass(eq=False, slots=True)
class _Job:
    sent: float
    prompt: int
    most: int  # The tokens of its prompt and its answer.
    known: int  # Of those, when it last stopped decoding.
    computed: int = 0  # While it is prefilled.
    origin: int = 0  # While it decodes, a step at tick t reads `t - origin` keys.
    # For each stay: the launch that ended its prefill, and the ticks from and to which it decoded.
    stays: list[list[int]] = dataclasses.field(default_factory=list)


class Launch(NamedTuple):
    """So many steps of one batch. Their tokens come `seconds` apart, the last at `end`."""

    batch: Batch
    steps: int
    seconds: float
    end: float
    ticks: bool  # The running answers advance.


@dataclasses.dataclass
class Run:
    step: ServingStep
    launches: list[Launch] = dataclasses.field(default_factory=list)
    jobs: list[_Job] = dataclasses.field(default_factory=list)  # In the order in which they were sent.
    preemptions: int = 0
    short_of: str | None = None  # What kept a request waiting while a step had room for it: `KV cache` or `lanes`.

    @functools.cached_property
    def _batches(self) -> Counter[Batch]:
        counts = Counter[Batch]()
        for launch in self.launches:
            counts[launch.batch] += launch.steps
        return counts

    @property
    def steps(self) -> dict[str, int]:
        return {name: sum(n for x, n in self._batches.items() if PHASES[bool(x.chunks)] == name) for name in PHASES}

    @functools.cached_property
    def costs(self) -> dict[str, np.ndarray]:
        costs = {name: no_costs() for name in PHASES}
        for batch, count in self._batches.items():
            costs[PHASES[bool(batch.chunks)]] += count * self.step.costs(batch)
        return costs

    @functools.cached_property
    def _tick_times(self) -> np.ndarray:
        steps, seconds, ends = np.array([x[1:4] for x in self.launches if x.ticks]).reshape(-1, 3).T
        counts = steps.astype(int)
        later = np.repeat(np.cumsum(counts), counts) - np.arange(counts.sum()) - 1
        return np.repeat(ends, counts) - later * np.repeat(seconds, counts)

    @functools.cached_property
    def moments(self) -> np.ndarray:
        """[3, requests]: when each was sent, and when its first and its last token came."""

        def last(launch: int, first: int, end: int) -> float:
            return self._tick_times[end - 1] if end > first else self.launches[launch].end

        return np.array([(x.sent, self.launches[x.stays[0][0]].end, last(*x.stays[-1])) for x in self.jobs]).T

    def timings(self, part: slice = slice(None)) -> list[Timing]:
        def times(job: _Job) -> np.ndarray:
            stays = (([self.launches[launch].end], self._tick_times[first:end]) for launch, first, end in job.stays)
            return np.concatenate([piece for stay in stays for piece in stay])

        return [Timing(job.sent, times(job), job.prompt, job.most - job.prompt) for job in self.jobs[part]]


class _Rank:
    """A scheduler and its KV cache, which is counted by the pages of a layer with no sliding window."""

    def __init__(self, step: ServingStep) -> None:
        limits, self._page, self._prefill_first = step.limits, step.page_size, step.prefill_first
        self.lanes, self._budget = min(limits.max_num_seqs, limits.max_step_tokens), limits.max_step_tokens
        self._pages = -(-limits.kv_tokens // self._page)
        self.waiting: deque[_Job] = deque()
        self.prefilling: _Job | None = None
        self.decoding: dict[_Job, None] = {}  # The oldest first.
        self.ends: list[tuple[int, int, _Job]] = []  # A heap by the last tick. It keeps the entries of preempted jobs.
        self.ending: list[_Job] = []  # Their last step is in flight, so they still have their lanes and pages.
        self.origins = self.promised = self.preemptions = 0  # The second is the pages of all that run, at their end.

    @property
    def running(self) -> int:
        return len(self.decoding) + len(self.ending) + (self.prefilling is not None)

    def burden(self, tick: int) -> tuple[bool, int]:
        queued = len(self.waiting) and len(self.waiting) * self.waiting[-1].known
        others = self.prefilling.known if self.prefilling else 0
        for job in self.ending:
            others += job.known
        return self.running + len(self.waiting) >= self.lanes, self.keys(tick) + queued + others

    def keys(self, tick: int) -> int:
        return len(self.decoding) * tick - self.origins

    def pages_of(self, tokens: int) -> int:
        return -(-tokens // self._page)

    def has_room(self, tick: int, more: int = 0) -> bool:
        """For the step at `tick`, and `more` pages."""
        if self.promised + more <= self._pages:
            return True
        free = self._pages - more - sum(self.pages_of(job.most - 1) for job in self.ending)
        free -= self.pages_of(self.prefilling.computed) if self.prefilling else 0
        least = self.keys(tick) / self._page
        if least + len(self.decoding) <= free or least > free:
            return least <= free
        return sum([-((job.origin - tick) // self._page) for job in self.decoding]) <= free

    def schedule(self, tick: int) -> list[tuple[_Job, Span]]:
        """The parts of prompts in the next step."""
        if not (self.waiting or self.prefilling) and self.promised <= self._pages:
            return []
        before, chunks = self.preemptions, []
        while self.running > len(self.ending) and not self.has_room(tick):
            self._preempt(tick)
        budget = self._budget - (0 if self._prefill_first else len(self.decoding))
        taken = 0  # Pages, by prompts that end in this step.
        while budget > 0 and (job := self.prefilling or self._admit(tick, len(chunks), taken, before)):
            end = min(job.known, job.computed + budget)
            if job.computed and not self.has_room(tick, self.pages_of(end) - self.pages_of(job.computed)):
                self._preempt(tick)
                break
            chunks.append((job, (job.computed, end)))
            budget, job.computed, taken = budget - (end - job.computed), end, taken + self.pages_of(end)
            self.prefilling = job if end < job.known else None
        return chunks

    def _admit(self, tick: int, starting: int, taken: int, preemptions: int) -> _Job | None:
        if not self.waiting or self.running + starting >= self.lanes or self.preemptions > preemptions:
            return None
        whole = self.pages_of(self.waiting[0].most - 1)
        if self.promised + whole > self._pages and (
            self._prefill_first or not self.has_room(tick, taken + self.pages_of(self.waiting[0].known))
        ):
            return None
        self.promised += whole
        return self.waiting.popleft()

    def _preempt(self, tick: int) -> None:
        job, self.prefilling = self.prefilling, None
        if job is None:
            job = next(reversed(self.decoding))
            self._stop(job, tick)
        job.computed = 0
        self.waiting.appendleft(job)
        self.promised, self.preemptions = self.promised - self.pages_of(job.most - 1), self.preemptions + 1

    def _stop(self, job: _Job, tick: int) -> None:
        del self.decoding[job]
        self.origins -= job.origin
        job.known, job.stays[-1][2] = tick - job.origin, tick

    def start(self, job: _Job, launch: int, tick: int) -> None:
        """The `launch` gives its next token, and it decodes from `tick` on."""
        job.origin = tick - job.known - 1
        job.stays.append([launch, tick, tick])
        self.decoding[job] = None
        self.origins += job.origin
        heapq.heappush(self.ends, (job.origin + job.most, id(job), job))

    def finish(self, tick: int) -> list[_Job]:
        """The jobs that need no step from `tick` on."""
        ended = []
        while self.ends and self.ends[0][0] <= tick:
            if (job := heapq.heappop(self.ends)[2]) in self.decoding and job.origin + job.most <= tick:
                self._stop(job, tick)
                ended.append(job)
        self.ending += ended
        return ended

    def release(self, job: _Job) -> None:
        self.ending.remove(job)
        self.promised -= self.pages_of(job.most - 1)


def simulate(step: ServingStep, requests: Requests, leap: bool = True) -> Run:
    return _Simulator(step, requests, _LONGEST_LEAP if leap else 1).run()


class _Simulator:
    def __init__(self, step: ServingStep, requests: Requests, longest_leap: int) -> None:
        self._step, self._longest_leap, self._result = step, longest_leap, Run(step)
        self._ranks = [_Rank(step) for _ in range(step.ranks)]
        self._unsent = deque(zip(*requests[:3], strict=True))
        self._free_since = deque([0.0] * min(requests.concurrency or len(self._unsent), len(self._unsent)))
        self._now, self._tick, self._open = 0.0, 0, 0
        self._ending: list[tuple[_Rank, _Job]] = []  # With the launch that is in flight.

    def run(self) -> Run:
        launches, in_flight = self._result.launches, False
        while self._unsent or self._open:
            if not self._open:
                self._now = max(self._now, self._next_arrival())
            self._submit()
            ending, device_free = self._ending, launches[-1].end if in_flight else 0
            launch = self._launch(device_free, collecting=in_flight and not self._step.runs_ahead)
            self._now = max(self._now, device_free)
            for rank, job in ending:
                rank.release(job)
                self._free_since.append(self._now)
                self._open -= 1
            if in_flight := launch is not None:
                launches.append(launch)
                self._now = max(self._now, launch.end - launch.seconds)
        self._result.preemptions = sum(rank.preemptions for rank in self._ranks)
        return self._result

    def _next_arrival(self) -> float:
        if not (self._unsent and self._free_since):
            return math.inf
        arrival, prompt, _ = self._unsent[0]
        return max(arrival, self._free_since[0]) + self._step.arriving(prompt)

    def _submit(self) -> None:
        while self._next_arrival() <= self._now:
            arrival, prompt, answer = self._unsent.popleft()
            job = _Job(max(arrival, self._free_since.popleft()), prompt, prompt + answer, prompt)
            ranks = self._ranks
            (min(ranks, key=lambda x: x.burden(self._tick)) if len(ranks) > 1 else ranks[0]).waiting.append(job)
            self._result.jobs.append(job)
            self._open += 1

    def _launch(self, device_free: float, collecting: bool) -> Launch | None:
        step, ranks, may_leap, self._ending = self._step, self._ranks, not self._ending, []
        if collecting:
            return None
        preemptions = sum(rank.preemptions for rank in ranks)
        chunks = [rank.schedule(self._tick) for rank in ranks]
        prefilling, steps = any(chunks), 1
        if not prefilling and not any(rank.decoding for rank in ranks):
            return None
        ticks = not (prefilling and step.prefill_first)
        self._now += step.host_seconds
        start, batch = max(self._now, device_free), self._batch(chunks, ticks, self._tick)
        seconds = step.seconds(batch)
        if not prefilling:
            if full := next((rank for rank in ranks if rank.waiting), None):
                self._result.short_of = "lanes" if full.running >= full.lanes else "KV cache"
            if may_leap and preemptions == sum(rank.preemptions for rank in ranks):
                steps = self._leap(start, max(seconds, step.host_seconds))
        if steps > 1:
            batch = self._batch(chunks, ticks, self._tick + steps // 2)
            seconds = step.seconds(batch)
            seconds = max(seconds, step.host_seconds) if step.runs_ahead else seconds + step.host_seconds
        self._tick += steps * ticks
        for rank, own in zip(ranks, chunks, strict=True):
            for job, (_, end) in own:
                if end == job.known:
                    rank.start(job, len(self._result.launches), self._tick)
            self._ending += [(rank, job) for job in rank.finish(self._tick)]
        return Launch(batch, steps, seconds, start + steps * seconds, ticks)

    def _batch(self, chunks: list[list[tuple[_Job, Span]]], ticks: bool, tick: int) -> Batch:
        busiest, most, tokens, sequences = 0, 0, 0, 0
        for index, (rank, own) in enumerate(zip(self._ranks, chunks, strict=True)):
            count = decoding = ticks * len(rank.decoding)
            for _, (start, end) in own:
                count += end - start
            tokens, sequences = tokens + count, sequences + decoding + len(own)
            busiest, most = (index, count) if count > most else (busiest, most)
        rank = self._ranks[busiest]
        decoding = ticks * len(rank.decoding)
        length = decoding and rank.keys(tick) // decoding
        return Batch(decoding, length, tuple([span for _, span in chunks[busiest]]), tokens, sequences)

    def _leap(self, start: float, seconds: float) -> int:
        """How many decode steps leave the scheduler no choice: no request arrives, ends or lacks pages."""
        steps = min(self._longest_leap, *(rank.ends[0][0] - self._tick for rank in self._ranks if rank.ends))
        if not all(rank.waiting for rank in self._ranks) and (arrival := self._next_arrival()) < math.inf:
            steps = min(steps, math.ceil((arrival - start) / seconds) + 1)
        while steps > 1 and not all(rank.has_room(self._tick + steps - 1) for rank in self._ranks):
            steps //= 2
        return max(steps, 1)
