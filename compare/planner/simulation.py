"""The engine's loop in simulated time: its own scheduler and KV pages, with costs in place of a device."""

import dataclasses
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.paged_attention import page_size
from ...serve.schedule.kv import Holding, KvManager
from ...serve.schedule.pages import PagePool
from ...serve.schedule.scheduler import Chunk, Job, Scheduler, least_burdened
from ..latency import Timing
from ..workloads import Serving
from .layers import no_costs
from .roofline import SECONDS
from .serving_step import ServingStep

PHASES = ("decode", "prefill")  # A step with any prompt tokens is a prefill.

_LONGEST_LEAP = 128  # Steps. Their cost is taken at the middle one.


@dataclasses.dataclass
class Run:
    timings: list[Timing] = dataclasses.field(default_factory=list)
    costs: dict[str, np.ndarray] = dataclasses.field(default_factory=lambda: {name: no_costs() for name in PHASES})
    steps: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(PHASES, 0))
    preemptions: int = 0
    short_of: str | None = None  # What kept a request waiting while a step had room for it: `KV cache` or `lanes`.


class _QuickKv(KvManager):
    """The engine's, without the calls that would do nothing, which take most of a simulation's time."""

    def reserve(self, holding: Holding, start: int, end: int) -> bool:
        # A page that has left a sliding window is then freed when the next is needed, instead of a few tokens sooner.
        return (end == start + 1 and start % self.page_size != 0) or super().reserve(holding, start, end)

    def publish(self, holding: Holding, tokens: Sequence[int], computed: int) -> None:
        """No two prompts begin alike, so the prefix cache would find nothing."""


class _InFlight(NamedTuple):
    chunks: list[list[Chunk]]  # For each rank.
    end: float
    seconds: float
    decoding: bool


def simulate(step: ServingStep, workload: Serving, arrivals: np.ndarray, host_seconds: float, leap: bool = True) -> Run:
    """`host_seconds` is the host's work for a step, which the device waits for only if it has nothing else to do."""
    return _Simulator(step, workload, arrivals, host_seconds).run(leap)


class _Simulator:
    def __init__(self, step: ServingStep, workload: Serving, arrivals: np.ndarray, host_seconds: float) -> None:
        self._step, self._workload, self._host_seconds = step, workload, host_seconds
        deployment, limits = step.deployment, step.limits
        mixers, size = deployment.architecture.mixers, page_size(deployment.backend)
        self._length = workload.input_len + workload.output_len
        # Pages beyond what all requests could hold change nothing, and take time to make.
        most = workload.num_prompts * (self._length // size + 1)
        pools = [(min(n, most), mixer.state.window) for n, mixer in zip(limits.pages(deployment), mixers, strict=True)]
        managers = (_QuickKv([PagePool(*pool) for pool in pools], size, False) for _ in range(deployment.mesh.ranks))
        self._schedulers = [Scheduler(kv, limits.max_num_seqs, limits.max_step_tokens) for kv in managers]
        self._arrivals = deque(arrivals.tolist())
        self._free_since = deque([0.0] * min(workload.max_concurrency or len(arrivals), len(arrivals)))
        self._requests: dict[Job, tuple[float, list[float]]] = {}  # When each was sent, and when its tokens came.
        self._now, self._result = 0.0, Run()

    def run(self, leap: bool) -> Run:
        """As `Engine.step` does, it launches a step before it collects the one before."""
        before: _InFlight | None = None
        while self._arrivals or self._requests:
            if not self._requests:
                self._now = max(self._now, self._next_arrival())
            self._submit()
            launch = self._launch(before.end if before else 0)
            ended = self._collect(before) if before else False
            may_admit = ended and any(scheduler.waiting for scheduler in self._schedulers)
            if leap and launch and launch.decoding and not may_admit:
                launch = self._leap(launch)
            before = launch
        self._result.preemptions = sum(scheduler.preemptions for scheduler in self._schedulers)
        return self._result

    def _next_arrival(self) -> float:
        return max(self._arrivals[0], self._free_since[0]) if self._arrivals and self._free_since else np.inf

    def _submit(self) -> None:
        while (sent := self._next_arrival()) <= self._now:
            self._arrivals.popleft()
            self._free_since.popleft()
            prompt = [0] * self._workload.input_len
            self._requests[least_burdened(self._schedulers, prompt).add(prompt, self._length)] = sent, []

    def _launch(self, device_free: float) -> _InFlight | None:
        chunks = [scheduler.schedule() for scheduler in self._schedulers]
        if not any(chunks):
            return None
        spans = [[(chunk.start, chunk.end) for chunk in rank] for rank in chunks]
        prompt = self._workload.input_len
        decoding = all(start >= prompt and end == start + 1 for rank in spans for start, end in rank)
        if decoding and (full := next((one for one in self._schedulers if one.waiting), None)):
            self._result.short_of = "lanes" if len(full.running) == full.max_sequences else "KV cache"
        seconds = self._charge(self._step.costs(spans), 1, decoding)
        self._now += self._host_seconds
        return _InFlight(chunks, max(self._now, device_free) + seconds, seconds, decoding)

    def _charge(self, costs: np.ndarray, steps: int, decoding: bool) -> float:
        phase = PHASES[not decoding]
        self._result.costs[phase] += costs if steps == 1 else steps * costs
        self._result.steps[phase] += steps
        return float(costs[:, SECONDS].sum())

    def _collect(self, launch: _InFlight) -> bool:
        """Returns whether a request ended."""
        self._now, ended = max(self._now, launch.end), False
        for scheduler, chunks in zip(self._schedulers, launch.chunks, strict=True):
            for chunk in chunks:
                if chunk.samples:
                    scheduler.complete(chunk, (0,))
                    sent, times = self._requests[job := chunk.job]
                    times.append(self._now)
                    if len(job.tokens) == self._length:
                        scheduler.remove(job)
                        del self._requests[job]
                        self._free_since.append(self._now)
                        self._result.timings.append(Timing(sent, times, self._workload.input_len, len(times)))
                        ended = True
        return ended

    def _leap(self, launch: _InFlight) -> _InFlight:
        """Passes over decode steps that leave the scheduler no choice: no request arrives, ends or lacks pages."""
        ranks = list(zip(self._schedulers, launch.chunks, strict=True))
        if any(len(chunks) != len(scheduler.running) for scheduler, chunks in ranks):
            return launch
        jobs = [chunk.job for _, chunks in ranks for chunk in chunks]
        until_arrival = (self._next_arrival() - self._now) / max(launch.seconds, self._host_seconds)
        steps = int(min(self._length - 1 - max(len(job.tokens) for job in jobs), until_arrival, _LONGEST_LEAP))
        while steps > 1 and not all(_has_pages(scheduler, steps) for scheduler, _ in ranks):
            steps //= 2
        if steps < 2:
            return launch
        half = (steps + 1) // 2
        costs = self._step.costs([[(one.start + half, one.end + half) for one in chunks] for _, chunks in ranks])
        seconds = max(self._charge(costs, steps, decoding=True), self._host_seconds)
        times = [launch.end + index * seconds for index in range(steps)]
        for scheduler, chunks in ranks:
            for job in (chunk.job for chunk in chunks):
                scheduler.kv.reserve(job.holding, job.computed, job.computed + steps)
                job.computed += steps
                job.tokens += [0] * steps
                self._requests[job][1].extend(times)
        self._now = times[-1]
        return launch._replace(end=self._now + seconds)


def _has_pages(scheduler: Scheduler, steps: int) -> bool:
    size = scheduler.kv.page_size
    wanted = sum(-(-(job.computed + steps) // size) + (-job.computed // size) for job in scheduler.running)
    return all(wanted <= pool.free for pool in scheduler.kv.pools)
