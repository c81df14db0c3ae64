"""From the times of requests, real or simulated, to the figures of `vllm bench serve`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from .results import Point
from .workloads import LatencyTarget


@dataclasses.dataclass(frozen=True)
class Timing:
    """One request, in seconds on one clock."""

    sent: float
    chunks: Sequence[float] | np.ndarray  # When each piece of the answer came. A piece may hold several tokens.
    input_tokens: int
    output_tokens: int
    error: str | None = None  # A failed request counts for nothing but its time.

    @property
    def latencies_ms(self) -> dict[str, float]:
        """An answer of one token has no TPOT."""
        first, last = self.chunks[0], self.chunks[-1]
        latencies = {"ttft": first - self.sent, "e2el": last - self.sent}
        if self.output_tokens > 1:
            latencies["tpot"] = (last - first) / (self.output_tokens - 1)
        return {name: 1000 * seconds for name, seconds in latencies.items()}


def summarise(
    timings: Sequence[Timing], rate: float, goodput: LatencyTarget, duration: float | None = None, peaks: bool = True
) -> Point:
    """`duration` is by default from the first request to the last token."""
    done = [timing for timing in timings if timing.error is None]
    start = min(timing.sent for timing in timings)
    if duration is None:
        duration = float(max(timing.chunks[-1] for timing in done) - start)
    latencies = [timing.latencies_ms for timing in done]
    good = sum(all(one.get(name, 0) <= limit for name, limit in goodput.limits.items()) for one in latencies)
    inputs, outputs = sum(timing.input_tokens for timing in done), sum(timing.output_tokens for timing in done)
    fields: dict[str, Any] = {}
    for name in ("ttft", "tpot", "e2el"):
        fields |= _spread(name, [one[name] for one in latencies if name in one])
    if done:
        fields |= _spread("itl", 1000 * np.concatenate([np.diff(timing.chunks) for timing in done]))
        fields |= peaks_of(done, start) if peaks else {}
    return Point(
        request_rate=rate,
        duration=duration,
        completed=len(done),
        failed=len(timings) - len(done),
        total_input_tokens=inputs,
        total_output_tokens=outputs,
        request_throughput=len(done) / duration,
        request_goodput=good / duration if goodput.limits else None,
        output_throughput=outputs / duration,
        total_token_throughput=(inputs + outputs) / duration,
        errors=tuple(dict.fromkeys(timing.error for timing in timings if timing.error is not None)),
        **fields,
    )


def _spread(name: str, values: Sequence[float] | np.ndarray) -> dict[str, float]:
    if not len(values):
        return {}
    median, p90, p99 = np.percentile(values, [50, 90, 99])
    figures = {"mean": np.mean(values), "median": median, "std": np.std(values), "p90": p90, "p99": p99}
    return {f"{statistic}_{name}_ms": float(value) for statistic, value in figures.items()}


def peaks_of(done: Sequence[Timing], start: float) -> dict[str, float]:
    seconds = np.concatenate([np.asarray(timing.chunks) - start for timing in done]).astype(int)
    tokens = np.concatenate([[timing.output_tokens / len(timing.chunks)] * len(timing.chunks) for timing in done])
    sent, ended = np.sort([timing.sent for timing in done]), np.sort([timing.chunks[-1] for timing in done])
    in_flight = np.arange(1, len(done) + 1) - np.searchsorted(ended, sent, side="right")
    return {
        "max_output_tokens_per_s": float(np.bincount(seconds, tokens).max()),
        "max_concurrent_requests": max(int(in_flight.max()), 1),
    }
