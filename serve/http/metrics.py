"""Prometheus metrics, under vLLM's names so that its dashboards work."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..engine import Engine
from ..request import Update

_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From joining the queue to the first token.",
    "inter_token_latency_seconds": "Between two steps that give an answer tokens.",
    "request_time_per_output_token_seconds": "An answer's mean time for each token after the first.",
    "e2e_request_latency_seconds": "From joining the queue to the last token.",
    "request_queue_time_seconds": "From joining the queue to the first step.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "The length of a prompt.",
    "request_generation_tokens": "The length of an answer.",
    "request_max_num_generation_tokens": "The length of a request's longest answer.",
    "iteration_tokens_total": "The tokens in a step.",
}


class Metrics:
    def __init__(self, engine: Engine, model_name: str, held_back: Callable[[], int]) -> None:
        """`held_back` counts the answers that wait outside the engine."""
        labels = {"model_name": model_name, "engine": "0"}
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(_EngineCollector(engine, labels, held_back))
        prometheus.ProcessCollector(registry=registry)
        self._histograms = {
            name: prometheus.Histogram(
                f"vllm:{name}", meaning, labels, registry=registry, buckets=_SECONDS if "seconds" in name else _TOKENS
            ).labels(**labels)
            for name, meaning in _HISTOGRAMS.items()
        }
        ended = prometheus.Counter(
            "vllm:request_success", "Answers that have ended.", [*labels, "finished_reason"], registry=registry
        )
        self._ended = {
            reason: ended.labels(**labels, finished_reason=reason) for reason in ("stop", "length", "abort", "error")
        }

    def timer(self, prompt_tokens: int) -> "AnswerTimer":
        return AnswerTimer(self.record, self._ended, prompt_tokens)

    def record(self, **values: float) -> None:
        """By the name of a histogram."""
        for name, value in values.items():
            self._histograms[name].observe(value)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)


class AnswerTimer:
    def __init__(self, record: Callable[..., None], ended: Mapping[str, Any], prompt_tokens: int) -> None:
        self._record = record
        self._ended = ended
        self._prompt_tokens = prompt_tokens
        self.generated = 0
        self._start = self._first = self._last = time.monotonic()

    def observe(self, update: Update) -> None:
        now = time.monotonic()
        if self.generated:
            self._record(inter_token_latency_seconds=now - self._last)
        else:
            self._first = now
            self._record(time_to_first_token_seconds=now - self._start)
        self._last = now
        self.generated += len(update.tokens)
        if not update.finish_reason:
            return
        started = self._start + update.queued_seconds
        self._record(
            e2e_request_latency_seconds=now - self._start,
            request_queue_time_seconds=update.queued_seconds,
            request_inference_time_seconds=now - started,
            request_prefill_time_seconds=self._first - started,
            request_decode_time_seconds=now - self._first,
            request_prompt_tokens=self._prompt_tokens,
            request_generation_tokens=self.generated,
        )
        if self.generated > 1:
            self._record(request_time_per_output_token_seconds=(now - self._first) / (self.generated - 1))
        self.finish(update.finish_reason)

    def finish(self, reason: str) -> None:
        self._ended[reason].inc()


class _EngineCollector(Collector):
    """Reads the engine's own counts when it is scraped, so that a step pays nothing for them."""

    def __init__(self, engine: Engine, labels: Mapping[str, str], held_back: Callable[[], int]) -> None:
        self._held_back = held_back
        self._engine = engine
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        ranks, counters = self._engine.schedulers, self._engine.counters
        usage, preemptions = sum(rank.kv.usage for rank in ranks) / len(ranks), sum(rank.preemptions for rank in ranks)
        plan, streaming = self._engine.executor.model.plan, self._engine.modes.last == "stream"
        waiting = sum(len(rank.waiting) for rank in ranks) + self._held_back()
        gauges = {
            "vllm:num_requests_running": ("Answers in the batch.", sum(len(rank.running) for rank in ranks)),
            "vllm:num_requests_waiting": ("Answers in the queue.", waiting),
            "vllm:kv_cache_usage_perc": ("The share of KV pages in use, from 0 to 1.", usage),
            "vllm:gpu_cache_usage_perc": ("The older name of vllm:kv_cache_usage_perc.", usage),
            "pagedmoe:expert_slots": ("Experts that each device has room for.", plan.slots),
            "pagedmoe:expert_slot_bytes": ("Device memory for expert slots.", plan.slot_bytes),
            "pagedmoe:kv_cache_bytes": ("Device memory for KV pages.", plan.demand.kv),
            "pagedmoe:streaming": ("1 if the last step streamed experts, 0 if it cached them.", streaming),
        }
        totals = {
            "vllm:prompt_tokens": ("Prompt tokens, cached or not.", counters.prompt_tokens),
            "vllm:generation_tokens": ("Generated tokens.", counters.generated_tokens),
            "vllm:prefix_cache_queries": ("Prompt tokens that the prefix cache could hold.", counters.prompt_tokens),
            "vllm:prefix_cache_hits": ("Prompt tokens found in the prefix cache.", counters.cached_tokens),
            "vllm:num_preemptions": ("Answers put back in the queue for lack of KV pages.", preemptions),
            "vllm:spec_decode_num_draft_tokens": ("Drafted tokens.", counters.drafted_tokens),
            "vllm:spec_decode_num_accepted_tokens": ("Drafted tokens that were right.", counters.accepted_tokens),
            "pagedmoe:steps": ("Steps of the engine.", counters.steps),
            "pagedmoe:expert_hits": ("Experts that a step needed and found in a slot.", counters.expert_hits),
            "pagedmoe:expert_misses": ("Experts that a step had to copy.", counters.expert_misses),
            "pagedmoe:expert_copied_bytes": ("Bytes copied from the pool to slots.", counters.expert_bytes_copied),
            "pagedmoe:expert_disk_bytes": ("Bytes of experts read from disk.", counters.expert_bytes_read),
            "pagedmoe:split_moves": ("Moves of memory between slots and KV pages.", counters.split_moves),
        }
        for family, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, totals)):
            for name, (meaning, value) in values.items():
                metric = family(name, meaning, labels=list(self._labels))
                metric.add_metric(list(self._labels.values()), value)
                yield metric
