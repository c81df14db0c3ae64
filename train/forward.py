"""The decoder over packed rows, keeping little more than each layer's input for the backward pass."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ..kernels.backend import Backend
from ..kernels.expert_ffn.groups import group_by_expert
from ..kernels.numerics import from_storage, to_storage
from ..kernels.routing import Choices
from ..models.architecture import Mixer
from ..models.network.biases import ExpertBiases
from ..models.network.decoder import Decoder
from ..models.network.layers import Routing
from ..models.parallel.exchange import TRAINING_CHUNKS, RowChunk, own_block_rows, plan_chunks
from ..models.parallel.layout import Layout
from ..paging.stream.training import ExpertStream
from .data import TrainingBatch
from .experts import Changes, Fixed, Source, Trained, mix_experts

_KEPT = "kept"


@dataclasses.dataclass(frozen=True)
class TrainingRuntime:
    """Its state is the router's balance loss so far."""

    layout: Layout
    stream: ExpertStream | None
    segments: jax.Array  # [T]
    real: jax.Array  # [rows, length] which tokens are not padding.
    originals: jax.Array | None  # [T] the token whose experts' output each takes, if not all take their own.
    backend: Backend

    @classmethod
    def of(
        cls, layout: Layout, stream: ExpertStream | None, batch: TrainingBatch, backend: Backend, paired: bool
    ) -> Self:
        tokens, positions, segment_ids = map(jnp.asarray, (batch.tokens, batch.positions, batch.segment_ids))
        real = segment_ids != 0
        # A new segment opens with each row, each example and each padding token, which thus attends only to itself.
        opens = jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)), constant_values=True) | ~real
        shared = originals(tokens, positions, segment_ids) if paired else None
        return cls(layout, stream, jnp.cumsum(opens), real, shared, backend)

    def mix(self, state: jax.Array, mixer: Mixer, layer: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        return mixer.train(inputs, self.segments, self.backend), state

    def mix_experts(
        self,
        state: jax.Array,
        layer: jax.Array,
        x: jax.Array,
        routing: Routing,
        adapter: Callable[[jax.Array], Changes] | None,
        biases: ExpertBiases | None,
    ) -> tuple[jax.Array, jax.Array]:
        layout, backend = self.layout, self.backend
        moe, own = layout.architecture.moe, layout.local.moe
        assert moe is not None and own is not None and self.stream is not None
        expert_ids = jnp.where(self.real.reshape(-1, 1), routing.expert_ids, moe.experts)
        computed = expert_ids
        if self.originals is not None:
            computed = jnp.where((self.originals == jnp.arange(len(x)))[:, None], expert_ids, moe.experts)
        chunks = plan_chunks(layout, layer, computed, routing.gates, TRAINING_CHUNKS, backend)
        gate_up, down, matrices, masks = adapter(x) if adapter else Changes()
        rows, own_biases = own_block_rows(layout, len(chunks[0].gates), backend), biases and biases.own(layout, layer)
        trained = [Trained(chunk.send(x), chunk.gates, own_biases, gate_up, down, matrices) for chunk in chunks]
        fixed = [
            Fixed(group_by_expert(chunk.expert_ids, own.experts, rows), *jax.tree.map(chunk.send, masks))
            for chunk in chunks
        ]
        outs = mix_experts(trained, fixed, Source(self.stream, layer), own.width, layout.local.activation, backend)
        mixed = layout.sum(jnp.concatenate(list(map(RowChunk.collect, chunks, outs))), "width")
        mixed = mixed if self.originals is None else mixed[self.originals]
        # Where a norm follows, its gradient needs this. Computing it again would fetch the experts a third time.
        mixed = _keep(mixed, backend.storage_dtype(x.dtype))
        mixed = biases.completed(mixed, Choices(*routing[:2])) if biases else mixed
        return mixed, state + _imbalance(routing.logits, expert_ids, self.real)


def _imbalance(logits: jax.Array, expert_ids: jax.Array, real: jax.Array) -> jax.Array:
    """Switch Transformer's loss for each row, times its tokens, summed. So it adds up over any split of a batch."""
    experts = logits.shape[-1]
    choices = jax.nn.one_hot(expert_ids.reshape(len(real), -1), experts).sum(1)
    probabilities = (jax.nn.softmax(logits).reshape(*real.shape, experts) * real[..., None]).sum(1)
    return experts * ((choices * probabilities).sum(1) / jnp.maximum(real.sum(1), 1)).sum()


@jax.custom_jvp
def _with_value(x: jax.Array, value: jax.Array) -> jax.Array:
    return value


_with_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def _keep(x: jax.Array, storage: np.dtype) -> jax.Array:
    """`x`, marked to be kept for the backward pass if that needs it, as the type of large buffers."""
    return _with_value(x, from_storage(checkpoint_name(to_storage(jax.lax.stop_gradient(x), storage), _KEPT)))


def originals(tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """[T] for rows of pairs: each token itself, or its like in the pair's first example while both are the same so far.

    Two such tokens have the same hidden state, so the experts compute a pair's prompt once.
    """
    index = jnp.arange(tokens.size)
    tokens, positions, segment_ids = (array.reshape(-1) for array in (tokens, positions, segment_ids))
    start = index - positions
    first_length = positions[start - 1] + 1
    is_second = (segment_ids > 0) & (segment_ids % 2 == 0)
    is_same = is_second & (positions < first_length) & (tokens[index - first_length] == tokens)
    return jnp.where(jax.lax.cummax(jnp.where(is_same, -1, index)) < start, index - first_length, index)


def forward(
    decoder: Decoder, stream: ExpertStream | None, batch: TrainingBatch, backend: Backend, paired: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Hidden states [T, H] of all rows, and the balance loss times the count of real tokens."""
    runtime = TrainingRuntime.of(decoder.layout, stream, batch, backend, paired)

    def recomputed(run_layer: Callable[..., Any]) -> Callable[..., Any]:
        return jax.checkpoint(
            lambda x, *rest: run_layer(_keep(x, backend.storage_dtype(x.dtype)), *rest),
            policy=jax.checkpoint_policies.save_only_these_names(_KEPT),
        )

    hidden, imbalance = decoder(
        jnp.ravel(batch.tokens), jnp.ravel(batch.positions), runtime, jnp.float32(0), recomputed
    )
    return hidden, imbalance / max(len(decoder.architecture.expert_layers), 1)
