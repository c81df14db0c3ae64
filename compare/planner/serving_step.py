"""What a step of the serving engine costs."""

import functools
import math
from collections.abc import Sequence

import numpy as np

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


class ServingStep:
    """With `replay` false, slots are taken to hold any experts, which is enough to rank meshes."""

    def __init__(self, deployment: Deployment, roofline: Roofline, routing: RoutingModel, replay: bool = True) -> None:
        assert deployment.limits is not None
        self.deployment, self.limits, self._roofline = deployment, deployment.limits, roofline
        self._layers = layers = Layers(deployment, roofline)
        self._buckets = self.limits.buckets
        self._fixed = functools.cache(self._fixed_costs)
        self._padded = functools.cache(self._bucket_costs)
        self._decoding = functools.cache(self._decode_attention)
        if moe := layers.whole.moe:
            plan, self._coverage = deployment.plan, coverage_of(routing, moe)
            quota = moe.experts * plan.slots / plan.demand.count
            self._hits = blind_curve(moe, quota)
            if plan.paged and replay and self.limits.paging_mode != "stream":
                self._hits = hit_curve(routing, moe, deployment.policy, quota, layers.moe_layers)

    def costs(self, ranks: Sequence[Sequence[Span]]) -> np.ndarray:
        """[Part, Column] of the busiest device, given each rank's sequences."""
        counts = [sum([end - start for start, end in spans]) for spans in ranks]
        tokens = max(counts)
        spans = ranks[counts.index(tokens)]
        costs = self._fixed(tokens, len(spans), sum(counts), sum(map(len, ranks))).copy()
        lengths = [end for start, end in spans if end - start == 1]
        for index, (mixer, count) in enumerate(self._layers.mixers):
            if lengths:
                keys = mixer.decoding_pairs(lengths)
                dropped = max(keys.bit_length() - 7, 0)  # Within 1%, so that most steps find theirs worked out.
                costs[Part.ATTENTION] += self._decoding(index, round(keys / 2**dropped) << dropped)
            if len(lengths) < len(spans):
                chunks = [(mixer.pairs(start, end), end - start) for start, end in spans if end - start > 1]
                keys = sum(pairs / min(size, _QUERY_TILE) for pairs, size in chunks)
                rows = min(max(size for _, size in chunks), _QUERY_TILE)
                costs[Part.ATTENTION] += count * self._layers.mixing(mixer, sum(p for p, _ in chunks), keys, rows)
        return costs

    def _decode_attention(self, index: int, keys: int) -> Cost:
        mixer, count = self._layers.mixers[index]
        return count * self._layers.mixing(mixer, keys, keys, 1)

    def _bucket_costs(self, bucket: int) -> np.ndarray:
        """Of a full bucket. Padding costs these kernels as much as real tokens do."""
        layers, roofline, costs = self._layers, self._roofline, no_costs()
        rows = self.limits.sequences(bucket) * (1 + self.limits.speculative_tokens)
        logits = rows * layers.whole.vocabulary * 4
        costs[Part.PROJECTIONS] = layers.projections(bucket, bucket)
        costs[Part.HEAD] = layers.head(self.limits.sequences(bucket), rows)
        costs[Part.ELEMENTWISE] = layers.elementwise(bucket)
        costs[Part.ELEMENTWISE] += roofline.elementwise(_LOGIT_PASSES * logits, _SAMPLER_LAUNCHES)
        costs[Part.COLLECTIVES] = layers.sums(bucket) + layers.weight_gathers()
        costs[Part.COLLECTIVES] += roofline.gather(logits, layers.mesh.tensor)
        return costs

    def _fixed_costs(self, tokens: int, sequences: int, all_tokens: int, all_sequences: int) -> np.ndarray:
        """All that does not depend on the sequences' lengths."""
        layers, bucket = self._layers, next(size for size in self._buckets if size >= tokens)
        costs = self._padded(bucket).copy()
        costs[Part.PROJECTIONS, Column.FLOPS] *= tokens / bucket
        costs[Part.HEAD, Column.FLOPS] *= sequences / self.limits.sequences(bucket)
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
        if self._roofline.platform.kind == "cpu":  # The host's work takes the same cores. Elsewhere it runs ahead.
            costs[Part.HOST, Column.HOST] = self._roofline.efficiency.step_seconds * (1 + sequences / 4)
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
        link = demand.layers * roofline.copy(copies * demand.expert_bytes)
        if streams and overlaps_copies(backend):
            link = hidden_behind(link, seconds(costs))
        elif roofline.platform.coherent_host_link:
            link = hidden_behind(link, seconds(costs[Part.EXPERTS]))
        link[Column.COPIED] *= layers.mesh.devices * (
            1 if streams or not copies else misses / layers.expert_parts / copies
        )
        planned = layers.routes_in_kernel(bucket) and backend.miss_copy == "kernel" and not streams
        launches = _PLANNED_LAUNCHES * waves if planned else _POLICY_LAUNCHES + waves * _WAVE_LAUNCHES
        total = link + roofline.elementwise(0, demand.layers * launches)
        if backend.miss_copy == "loop" and not streams:
            total += roofline.loop(demand.layers * copies, 2)
        return total + cost(misses=demand.layers * misses)
