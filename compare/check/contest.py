"""The jobs on which our kernels meet their peers, and our own entries."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from ...kernels.backend import Backend
from ...kernels.expert_ffn.groups import Groups
from ...kernels.expert_ffn.routed import choose_plan, start_ffn
from ...kernels.formats.quantised import DTYPE, Quantised, quantised_shape
from ...kernels.numerics import Activation
from ...kernels.paged_attention import page_size, paged_attention
from ...kernels.paged_attention.sequences import Sequences
from ...kernels.plans import ExpertLayer, Plan, skewed_routing
from ...models.architecture import Architecture
from ...models.network.attention import AttentionSpec
from ...models.trials.arrays import Random
from ...models.trials.routed import expert_layer, routed_arguments

OURS = "pagedmoe"
CONTEXT = 4096
MOST_STREAMS = 16


class Entrant(NamedTuple):
    """One way to do a job. Its arguments are `Random`s and index arrays."""

    maker: str
    tiling: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class ExpertJob(NamedTuple):
    """From tokens and their routing to a row for each (token, choice) pair. Every entry gets the pairs ready sorted."""

    layer: ExpertLayer
    activation: Activation

    @property
    def expert_ids(self) -> np.ndarray:
        return skewed_routing(*self.layer[:3])

    @property
    def least_bytes(self) -> int:
        """The weights of the chosen experts."""
        return len(np.unique(self.expert_ids)) * self.layer.expert_bytes

    @property
    def flops(self) -> int:
        return self.expert_ids.size * self.layer.expert_bytes

    def __str__(self) -> str:
        return "experts"

    def chosen(self, backend: Backend, dtype: DTypeLike) -> Entrant:
        """Ours, as a serving step has it."""
        return self.ours(choose_plan(self.layer, dtype, backend), backend)

    def ours(self, plan: Plan, backend: Backend) -> Entrant:
        def run(x: jax.Array, weights: jax.Array, table: jax.Array, groups: Groups) -> jax.Array:
            compute, out = start_ffn(x, groups, plan, self.activation, backend)
            return compute(weights, table, out)

        return Entrant(OURS, str(plan), run, routed_arguments(self.layer, plan))


class QuantisedJob(NamedTuple):
    """An `ExpertJob` on weights of fewer bits, with a scale for every 32."""

    plain: ExpertJob
    bits: int

    @property
    def least_bytes(self) -> int:
        """The weights of the chosen experts, as we store them."""
        words = math.prod(quantised_shape(self.plain.layer.width, self.plain.layer.hidden, self.bits))
        return len(np.unique(self.plain.expert_ids)) * words * DTYPE.itemsize

    @property
    def flops(self) -> int:
        return self.plain.flops

    def __str__(self) -> str:
        return f"experts, int{self.bits}"

    def chosen(self, backend: Backend, dtype: DTypeLike) -> Entrant:
        entry = self.plain.chosen(backend.lacking("tall"), dtype)
        x, weights, *routing = entry.arguments

        def run(x: jax.Array, words: jax.Array, *routing: Any) -> jax.Array:
            return entry.function(x, Quantised(words, self.plain.layer.width, self.bits), *routing)

        return entry._replace(function=run, arguments=(x, dataclasses.replace(weights, bits=self.bits), *routing))


class AttentionJob(NamedTuple):
    """Up to `MOST_STREAMS` tokens each decode a sequence of `context`. More are the last queries of one sequence."""

    kind: AttentionSpec
    tokens: int
    context: int = CONTEXT

    @property
    def streams(self) -> int:
        return self.tokens if self.tokens <= MOST_STREAMS else 1

    @property
    def queries(self) -> int:
        """Of each stream."""
        return self.tokens // self.streams

    @property
    def scale(self) -> float:
        return self.kind.head_size**-0.5

    @property
    def seen(self) -> int:
        """The keys that any query of a stream sees."""
        return min(self.context, (self.kind.window or self.context) + self.queries - 1)

    @property
    def least_bytes(self) -> int:
        """The visible keys and values, the queries and the result."""
        return 4 * self.kind.head_size * (self.streams * self.seen * self.kind.kv_heads + self.tokens * self.kind.heads)

    @property
    def flops(self) -> int:
        keys = np.minimum(self.context - np.arange(self.queries), self.kind.window or self.context)
        return 4 * self.streams * int(keys.sum()) * self.kind.heads * self.kind.head_size

    def __str__(self) -> str:
        return "sliding attention" if self.kind.window else "attention"

    def sequences(self, page: int) -> Sequences:
        table = np.arange(self.streams * -(-self.context // page), dtype=np.int32).reshape(self.streams, -1)
        starts = np.arange(self.streams + 1, dtype=np.int32) * self.queries
        return Sequences._make((starts, np.full(self.streams, self.context, np.int32), table))

    def chosen(self, backend: Backend, dtype: DTypeLike) -> Entrant:
        kind, page = self.kind, page_size(backend)
        sequences = self.sequences(page)
        cache = Random((1, sequences.page_table.size, 2, page, kind.kv_heads * kind.head_size), stored=True)
        attend = partial(paged_attention, scale=self.scale, window=kind.window, backend=backend)
        return Entrant(
            OURS, "", attend, (Random((self.tokens, kind.heads, kind.head_size)), cache, np.int32(0), sequences)
        )


type Job = ExpertJob | QuantisedJob | AttentionJob


def expert_job(architecture: Architecture, tokens: int) -> ExpertJob:
    return ExpertJob(expert_layer(architecture, tokens), architecture.activation)


def jobs(architecture: Architecture, tokens: int, context: int = CONTEXT) -> Iterator[Job]:
    if architecture.moe:
        yield expert_job(architecture, tokens)
    yield from (AttentionJob(kind, tokens, context) for kind in architecture.mixers if isinstance(kind, AttentionSpec))
