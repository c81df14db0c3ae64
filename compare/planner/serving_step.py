"""What a step of the serving engine costs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from ...kernels.paged_attention import page_size
from ...models.deployment import Deployment
from ...models.parallel.exchange import SERVING_CHUNKS, chunk_count
from ...paging.stream.double_buffer import overlaps_copies
from ...paging.stream.serving import wave_size
from ...serve.memory.paging_mode import bucket_modes
from .layers import Layers, Part, no_costs
from .pager import blind_curve, hit_curve
from .roofline import Column, Cost, Roofline, cost, hidden_behind, seconds
from .routing import RoutingModel, coverage_of

type Span = tuple[int, int]  # The positions of one sequence that a step computes.

_QUERY_TILE = 128  # Tokens that share one reading of the keys.
_LOGIT_PASSES = 4  # Of the greedy sampler: masks, the best token and its log-probability.
_SAMPLER_LAUNCHES, _WAVE_LAUNCHES, _POLICY_LAUNCHES = 30, 12, 10
_PLANNED_LAUNCHES = 3  # For each wave, where one kernel plans them all.
_STREAMING_SHARE = 0.9  # Of the experts, that a step needs if the engine streams it.


class Batch(NamedTuple):
    """A step, as its busiest rank has it."""

    decoding: int  # The sequences that add one token...
    length: int  # ...and their mean length.
    chunks: tuple[Span, ...]  # Of prompts.
    all_tokens: int  # Of every rank.
    all_sequences: int

    @classmethod
    def alike(cls, decoding: int = 0, length: int = 0, chunks: tuple[Span, ...] = (), ranks: int = 1) -> Self:
        """With the same on so many ranks."""
        tokens = decoding + sum(end - start for start, end in chunks)
        return cls(decoding, length, chunks, ranks * tokens, ranks * (decoding + len(chunks)))


def _coarse(count: int, bits: int = 6) -> int:
    """Rounded up to so many bits, so that most steps find their costs worked out."""
    dropped = max(count.bit_length() - bits, 0)
    return -(-count >> dropped) << dropped


def _with_seconds[**P](costs: Callable[P, np.ndarray]) -> Callable[..., tuple[np.ndarray, float]]:
    def both(*arguments: P.args, **keywords: P.kwargs) -> tuple[np.ndarray, float]:
        return (found := costs(*arguments, **keywords)), seconds(found)

    return functools.cache(both)


class ServingStep:
    """With `replay` false, slots are taken to hold any experts, which is enough to rank meshes."""

    prefill_first = False  # Prompts then have steps of their own, for which the running answers wait.
    runs_ahead = True  # The host launches a step before it collects the one before.
    layers_type = Layers

    def __init__(self, deployment: Deployment, roofline: Roofline, routing: RoutingModel, replay: bool = True) -> None:
        assert deployment.limits is not None
        self.deployment, self._roofline = deployment, roofline
        self.limits = dataclasses.replace(deployment.limits, max_num_seqs=deployment.limits.lanes(deployment))
        self.ranks, self.page_size = deployment.mesh.ranks, page_size(deployment.backend)
        # The host's work for a step, which an accelerator waits for only if it has nothing else to do.
        self.host_seconds = 0 if roofline.platform.kind == "cpu" else roofline.efficiency.step_seconds
        self.arriving = roofline.efficiency.arriving
        self._layers = layers = self.layers_type(deployment, roofline)
        self._padded = functools.cache(self._bucket_costs)
        self._fixed, self._attention = _with_seconds(self._fixed_costs), _with_seconds(self._attention_costs)
        if moe := layers.whole.moe:
            plan, self._coverage = deployment.plan, coverage_of(routing, moe)
            quota = moe.experts * plan.slots / plan.demand.count
            self._hits = blind_curve(moe, quota)
            if plan.paged and replay and self.limits.paging_mode != "stream":
                self._hits = hit_curve(routing, moe, deployment.policy, quota, layers.moe_layers)

    def costs(self, batch: Batch) -> np.ndarray:
        """[Part, Column] of the busiest device."""
        return sum((costs for costs, _ in self._parts(batch)), no_costs())

    def seconds(self, batch: Batch) -> float:
        return sum([time for _, time in self._parts(batch)])

    def _parts(self, batch: Batch) -> Iterator[tuple[np.ndarray, float]]:
        decoding, length, chunks, all_tokens, all_sequences = batch
        tokens = min(_coarse(decoding + sum([end - start for start, end in chunks])), self.limits.max_step_tokens)
        sequences = min(_coarse(decoding + len(chunks), 4 if chunks else 6), self.limits.max_num_seqs, tokens)
        if self.ranks == 1:
            yield self._fixed(tokens, sequences, tokens, sequences)
        else:
            yield self._fixed(tokens, sequences, _coarse(all_tokens, 3), _coarse(all_sequences, 3))
        for index, (mixer, _) in enumerate(self._layers.mixers):
            if decoding:
                keys = _coarse(decoding * min(length, mixer.reach or length))
                yield self._attention(index, keys, keys, 1)
            if chunks:
                sizes = [(mixer.pairs(start, end), min(end - start, _QUERY_TILE)) for start, end in chunks]
                pairs = _coarse(round(sum([pairs for pairs, _ in sizes])))
                keys = _coarse(round(sum([pairs / rows for pairs, rows in sizes])), 4)
                yield self._attention(index, pairs, keys, max([rows for _, rows in sizes]))

    def _attention_costs(self, index: int, pairs: int, keys: int, rows: int) -> np.ndarray:
        (mixer, count), costs = (self._layers.mixers if rows == 1 else self._layers.prompt_mixers)[index], no_costs()
        costs[Part.ATTENTION] = count * self._layers.mixing(mixer, pairs, keys, rows)
        return costs

    def _bucket(self, tokens: int) -> int:
        return next(size for size in self.limits.buckets if size >= tokens)

    def _sampled_rows(self, bucket: int, sequences: int) -> int:
        return self.limits.sequences(bucket)

    def _host(self, tokens: int, sequences: int, device: np.ndarray) -> float:
        """The seconds that it adds to a step with those costs. On a CPU its work takes the same cores."""
        on_cpu = self._roofline.platform.kind == "cpu"
        return on_cpu * self._roofline.efficiency.step_seconds * (1 + sequences / 4)

    def _bucket_costs(self, bucket: int, sequences: int) -> np.ndarray:
        """Of a full bucket. Padding costs these kernels as much as real tokens do."""
        layers, roofline, costs = self._layers, self._roofline, no_costs()
        rows = sequences * (1 + self.limits.speculative_tokens)
        logits = rows * layers.whole.vocabulary * 4
        costs[Part.PROJECTIONS] = layers.projections(bucket, bucket)
        costs[Part.HEAD] = layers.head(sequences, rows)
        costs[Part.ELEMENTWISE] = layers.elementwise(bucket)
        costs[Part.ELEMENTWISE] += roofline.elementwise(_LOGIT_PASSES * logits, _SAMPLER_LAUNCHES)
        costs[Part.COLLECTIVES] = layers.sums(bucket) + layers.weight_gathers()
        costs[Part.COLLECTIVES] += roofline.gather(logits, layers.mesh.tensor)
        return costs

    def _fixed_costs(self, tokens: int, sequences: int, all_tokens: int, all_sequences: int) -> np.ndarray:
        """All that does not depend on the sequences' lengths."""
        layers, bucket = self._layers, self._bucket(tokens)
        rows = self._sampled_rows(bucket, sequences)
        costs = self._padded(bucket, rows).copy()
        costs[Part.PROJECTIONS, Column.FLOPS] *= tokens / bucket
        costs[Part.HEAD, Column.FLOPS] *= sequences / rows
        if moe := layers.whole.moe:
            copies = layers.mesh.ranks // layers.expert_parts  # Of every expert, each for its own ranks.
            shared, sharers = max(all_tokens // copies, tokens), max(all_sequences // copies, sequences)
            needed = self._coverage.needed(sharers, shared)
            own, pairs = layers.busiest(needed, moe.experts), layers.busiest(shared * moe.top_k)
            costs[Part.EXPERTS] = layers.moe_layers * layers.experts(max(pairs, own), own, bucket)
            costs[Part.EXPERTS, Column.FLOPS] *= shared * moe.top_k / layers.expert_parts / max(pairs, own)
            costs[Part.EXPERTS, Column.NEEDED] = layers.moe_layers * needed
            chunks = chunk_count(self.deployment.layout, bucket, SERVING_CHUNKS)
            costs[Part.COLLECTIVES] += layers.exchanges(tokens, chunks, seconds(costs[Part.EXPERTS]))
            if self.deployment.plan.paged:
                costs[Part.COPIES] = self._paging(bucket, needed, own, costs)
        costs[Part.HOST, Column.HOST] = self._host(tokens, sequences, costs)
        return costs

    def _paging(self, bucket: int, needed: float, own: float, costs: np.ndarray) -> Cost:
        layers, roofline, plan = self._layers, self._roofline, self.deployment.plan
        moe, demand, kind = layers.whole.moe, plan.demand, roofline.platform.kind
        assert moe is not None
        backend = self.deployment.backend
        quota, modes = plan.slots / demand.layers, bucket_modes(self.limits.paging_mode, bucket, self.deployment.layout)
        streams = modes[-1 if needed > _STREAMING_SHARE * moe.experts else 0] == "stream"
        misses = needed * (1 - plan.slots / demand.count) if streams else self._hits.misses(needed)
        # With fewer than one miss in a layer, most layers have none and the busiest device has them all.
        copies = layers.busiest(misses, moe.experts - quota * layers.expert_parts) if misses else 0.0
        if streams:  # Copies come in whole waves, and the first is made before the routing is known.
            wave = wave_size(demand.experts)
            waves = math.ceil(copies / wave) + (needed < moe.experts)
            copies = waves * wave
        elif kind == "gpu":  # Its count of waves is fixed when it compiles.
            most = math.ceil(min(demand.experts, bucket * layers.expert_parts * moe.top_k) / min(plan.quotas))
            waves = most + (most > 1)
        else:
            waves = min(copies, 1) if own <= quota else math.ceil(own / quota) + 1
        link = demand.layers * roofline.fetch(copies * demand.expert_bytes, plan)
        planned = layers.routes_in_kernel(bucket) and backend.miss_copy == "kernel" and not streams
        if streams and overlaps_copies(backend):
            link = hidden_behind(link, seconds(costs))
        elif plan.on_disk:
            link = hidden_behind(link, seconds(costs[Part.EXPERTS]))
        elif planned and own <= quota and layers.reads_in_place(bucket):  # A layer with no miss has nothing to hide.
            link = hidden_behind(link, min(copies, 1) * seconds(costs[Part.EXPERTS]))
        link[Column.COPIED] *= layers.mesh.devices * (
            1 if streams or not copies else misses / layers.expert_parts / copies
        )
        launches = _PLANNED_LAUNCHES * waves if planned else _POLICY_LAUNCHES + waves * _WAVE_LAUNCHES
        total = link + roofline.elementwise(0, demand.layers * launches)
        if backend.miss_copy == "loop" and not streams:
            total += roofline.loop(demand.layers * copies, 2)
        return total + cost(misses=demand.layers * misses)
