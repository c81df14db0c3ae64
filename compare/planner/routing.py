"""Routing to plan with: drawn from a few statistics, or taken from a trace. NumPy only."""

import dataclasses
import functools
import math
import statistics
from typing import NamedTuple, Protocol

import numpy as np

from ...models.architecture import MoeSpec
from ...paging.trace import Trace

STEPS, STREAMS = 128, 32


class RoutingSample(NamedTuple):
    """One layer's routing for `STREAMS` sequences that decode `STEPS` tokens together."""

    expert_ids: np.ndarray  # [STEPS, STREAMS, K]
    logits: np.ndarray  # [STEPS, STREAMS, E] float32.

    @property
    def chosen(self) -> np.ndarray:
        chosen = np.zeros(self.logits.shape, bool)
        np.put_along_axis(chosen, self.expert_ids, True, 2)
        return chosen


class RoutingModel(Protocol):
    """Hashable, so that what follows from it is worked out once."""

    @property
    def name(self) -> str: ...

    def samples(self, moe: MoeSpec) -> list[RoutingSample]:
        """One for each of some layers."""
        ...


@dataclasses.dataclass(frozen=True)
class Drawn:
    """Router logits are Gaussian. The fields are shares of their variance, which carry over to any count of experts."""

    name: str
    popular: float = 0.0  # The same for every token.
    topical: float = 0.0  # The same within a sequence.
    adjacent: float = 0.0  # Half is shared with the token before, and half with the token after.

    def samples(self, moe: MoeSpec) -> list[RoutingSample]:
        generator, experts = np.random.default_rng(0), moe.experts
        # Quantiles, as a few draws would be too noisy.
        popularity = np.array([statistics.NormalDist().inv_cdf((rank + 0.5) / experts) for rank in range(experts)])
        popularity /= popularity.std() or 1
        samples = []
        for _ in range(4):
            noise, links = generator.standard_normal((2, STEPS + 1, STREAMS, experts), np.float32)
            logits = (
                math.sqrt(self.popular) * generator.permutation(popularity)
                + math.sqrt(self.topical) * generator.standard_normal((STREAMS, experts))
                + math.sqrt(self.adjacent / 2) * (links[1:] + links[:-1])
                + math.sqrt(1 - self.popular - self.topical - self.adjacent) * noise[1:]
            ).astype(np.float32)
            samples.append(RoutingSample(np.argpartition(-logits, moe.top_k - 1)[..., : moe.top_k], logits))
        return samples


UNIFORM = Drawn("uniform")
# Fitted by benchmarks/plan_routing.py to eight chat answers of Granite 3.1 1B-A400M.
GRANITE_LIKE = Drawn("Granite-like", popular=0.21, topical=0.12, adjacent=0.36)


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    trace: Trace
    name: str = "traced"

    def samples(self, moe: MoeSpec) -> list[RoutingSample]:
        """Sequences are windows of the decoded tokens, spread over the trace. Each layer's windows start elsewhere."""
        steps = [step for step in self.trace.steps if step.decoding]
        # A sequence keeps its row from step to step, so this order has its tokens one after another.
        tokens = sorted((row, at) for at, step in enumerate(steps) for row in range(step.expert_ids.shape[1]))
        samples, layers = [], self.trace.layers
        for layer in range(layers):
            # Bit-reversed offsets keep any first few streams far apart.
            offsets = np.array([int(f"{stream:05b}"[::-1], 2) / STREAMS for stream in range(STREAMS)]) + layer / layers
            places = (np.arange(STEPS)[:, None] + (offsets * len(tokens)).astype(int)) % len(tokens)
            used, back = np.unique(places, return_inverse=True)
            picked = [(steps[tokens[place][1]], tokens[place][0]) for place in used]
            ids = np.array([step.expert_ids[layer, row] for step, row in picked], int)
            logits = np.array([step.logits[layer, row] for step, row in picked])
            samples.append(RoutingSample(ids[back], logits[back]))
        return samples


@functools.lru_cache(8)
def samples_of(routing: RoutingModel, moe: MoeSpec) -> list[RoutingSample]:
    return routing.samples(moe)


class Coverage:
    """How many of a layer's experts a step needs."""

    def __init__(self, routing: RoutingModel, moe: MoeSpec) -> None:
        chosen = np.stack([sample.chosen for sample in samples_of(routing, moe)])
        self._experts = moe.experts
        self._across = np.logical_or.accumulate(chosen, 2).sum(3).mean((0, 1))  # By the count of sequences.
        self._along = np.logical_or.accumulate(chosen, 1).sum(3).mean((0, 2))  # By the count of one's tokens.

    def needed(self, sequences: int, tokens: int) -> float:
        """More sequences leave fewer experts idle than more tokens of one do."""
        idle_one, idle_across = self._idle(self._along, 1), self._idle(self._across, sequences)
        if idle_across == 0 or tokens == sequences:
            return self._experts * (1 - idle_across)
        worth = math.log(idle_across) / math.log(idle_one)  # As so many independent sequences.
        return self._experts * (1 - self._idle(self._along, round(tokens / sequences)) ** worth)

    def _idle(self, needed: np.ndarray, count: int) -> float:
        """Beyond the samples, the share of idle experts goes on falling as the power of the count that it did last."""
        if count <= len(needed):
            return 1 - float(needed[count - 1]) / self._experts
        before, last = (self._idle(needed, known) for known in (len(needed) // 2, len(needed)))
        return last and last * (last / before) ** math.log2(count / len(needed))


coverage_of = functools.lru_cache(8)(Coverage)
