"""One forward step over a flat ragged batch, with paged KV and paged experts."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...kernels import packing
from ...kernels.backend import Backend
from ...kernels.paged_attention.sequences import Sequences, locate_tokens
from ...paging.policies.static import Static
from ...paging.slots import SlotCache
from ...paging.store import ExpertStore, PagedExperts
from ...paging.stream.serving import LayerStream, fill_slots, run_streamed, start_stream
from ..architecture import Architecture, Mixer
from ..deployment import Outline
from ..lora.bank import Bank
from ..lora.chosen import ExpertAdapters, with_adapters
from ..model import Model
from ..network.biases import ExpertBiases
from ..network.decoder import Decoder
from ..network.layers import Routing
from ..network.routing_script import RoutingScript
from ..parallel.layout import Layout
from ..parallel.spreading import cut_by, describe_spread
from .experts import start_layer
from .shifted import Shifting

_KV_AXES = None, "tokens", None, None, "kv_heads"


class Batch(NamedTuple):
    """The tokens of a step. See `Sequences` for the three after the first."""

    tokens: Any  # [T]
    query_starts: Any  # [R + 1]
    kv_lengths: Any  # [R]
    page_tables: tuple[Any, ...]  # [R, pages], for each of `Architecture.mixers`.
    adapters: Any = None  # [R] each sequence's place in the bank of adapters, if there is one.
    unread: Any = None  # [T] the tokens whose final hidden states may be left wrong, as nothing reads them.


class Caches(NamedTuple):
    """What a step updates in place. Donate it."""

    kv: tuple[jax.Array, ...]  # For each of `Architecture.mixers`.
    experts: SlotCache | None


class Activity(NamedTuple):
    """What a step did with its experts. Hits and misses count an expert once for each layer."""

    hits: Any
    misses: Any
    copies: Any  # More than the misses if the step streamed.
    sizes: Any  # [L, E] the tokens that chose each expert.
    expert_ids: Any = None  # [L, T, K] and...
    logits: Any = None  # ...[L, T, E], if routing is recorded.

    def with_counts_of(self, other: "Activity") -> "Activity":
        return Activity._make([*map(jnp.add, self[:4], other[:4]), *self[4:]])


class _Carry(NamedTuple):
    kv: tuple[jax.Array, ...]
    experts: Any  # The `SlotCache`, in a `LayerStream` if the step streams.
    activity: Activity


def describe_kv(outline: Outline, pages: Sequence[int]) -> tuple[jax.ShapeDtypeStruct, ...]:
    """One device's cache for each mixer, of so many `pages`. Every count of the KV cache's bytes comes from here."""
    own = outline.layout.local
    return tuple(
        mixer.state.describe(len(own.layers_of(mixer)), count, outline.kv_dtype, outline.backend)
        for mixer, count in zip(own.mixers, pages, strict=True)
    )


def cache_specs(layout: Layout) -> Caches:
    """For `Layout.run`."""
    kv, experts = layout.named_spec(*_KV_AXES), layout.named_spec("pager")
    return Caches._make([kv, experts])


def describe_caches(model: Model, pages: Sequence[int]) -> Caches:
    """With `pages` KV pages of each mixer for each rank."""
    layout, store, kv = model.layout, model.experts, describe_kv(model.deployment, pages)
    slots = jax.eval_shape(lambda: _new_slots(model, store)) if isinstance(store, PagedExperts) else None
    kv, slots = jax.tree.map(lambda x: x.update(sharding=model.memories.device), (kv, slots))
    return Caches(describe_spread(layout, kv, *_KV_AXES), describe_spread(layout, slots, "pager"))


def slot_maker(model: Model, filled: bool = False, name: str = "new_slots") -> Any:
    """Jitted: (experts, a policy's state or None for its first) -> a `SlotCache` of the model's plan."""

    def make(store: PagedExperts, policy_state: Any) -> SlotCache:
        cache = _new_slots(model, store, policy_state, model.layout.index("experts"))
        return fill_slots(store, cache, model.backend) if filled else cache

    own, make.__name__ = model.layout.named_spec("pager"), name
    return jax.jit(model.layout.run(make, own, own), out_shardings=cut_by(model.memories.device, own))


def _new_slots(model: Model, store: PagedExperts, policy_state: Any = None, part: Any = 0) -> SlotCache:
    layout, moe = model.layout, model.architecture.moe
    if policy_state is None and isinstance(store.policy, Static) and moe:  # Its ranking is of the whole layer.
        ranking = store.policy.init(model.plan.demand.layers, moe.experts)
        placed = jnp.take_along_axis(ranking, layout.placed_experts, 1, mode="fill", fill_value=-jnp.inf)
        policy_state = placed.reshape(len(placed), layout.parts("experts"), -1)[:, part]
    return store.new_cache(model.plan, policy_state)


@dataclasses.dataclass(frozen=True)
class _PagedRuntime:
    layout: Layout
    store: ExpertStore | None
    arranged: list[Any]  # By each of `Architecture.mixers`.
    real_tokens: jax.Array  # [] Padding follows them.
    backend: Backend
    reroute: Callable[[Routing, jax.Array], Routing] | None

    def mix(self, state: _Carry, mixer: Mixer, layer: jax.Array, inputs: Any) -> tuple[jax.Array, _Carry]:
        kv, index = list(state.kv), self.layout.architecture.mixers.index(mixer)
        out, kv[index] = mixer.serve(inputs, kv[index], layer, self.arranged[index], self.backend)
        return out, state._replace(kv=tuple(kv))

    def mix_experts(
        self,
        state: _Carry,
        layer: jax.Array,
        x: jax.Array,
        routing: Routing,
        adapter: ExpertAdapters | None,
        biases: ExpertBiases | None,
    ) -> tuple[jax.Array, _Carry]:
        layout, backend, store, activity = self.layout, self.backend, self.store, state.activity
        assert store is not None
        routing = self.reroute(routing, layer) if self.reroute else routing
        shifting = Shifting(adapter, biases and biases.own(layout, layer)) if adapter is not None or biases else None
        started = start_layer(x, routing, self.real_tokens, layer, activity.sizes, shifting, layout, backend)
        need, (compute, results, finish), usage = started.need, started.mixing, started.need.usage
        if store.packing is not None:
            fused, most = packing.fuses(backend, shifting is not None), min(usage.expert_ids.size, len(usage.sizes))
            needed = usage.sizes > 0
            rest, compute, results = store.packing.adapt(layer, needed, compute, results, backend, most, fused)
            need = need if rest is needed else need._replace(usage=usage._replace(sizes=usage.sizes * rest))
        run: Any = partial(run_streamed, store) if isinstance(state.experts, LayerStream) else store.run  # pyright: ignore[reportArgumentType]
        results, cache, misses = run(state.experts, need, compute, results, backend)
        activity = activity._replace(misses=activity.misses + misses, sizes=started.sizes)
        if activity.logits is not None:
            ids = activity.expert_ids.at[layer].set(started.choices.expert_ids)
            activity = activity._replace(expert_ids=ids, logits=activity.logits.at[layer].set(routing.logits))
        mixed = layout.sum(finish(results), "width")
        return biases.completed(mixed, started.choices) if biases else mixed, _Carry(state.kv, cache, activity)


def forward(
    decoder: Decoder,
    store: ExpertStore | None,
    caches: Caches,
    batch: Batch,
    backend: Backend,
    bank: Bank | None = None,
    *,
    streaming: bool = False,
    record_routing: bool = False,
    script: RoutingScript | None = None,
    through: Callable[..., tuple[Any, Any]] = Decoder.__call__,
) -> tuple[Any, Caches, Activity]:
    """Final hidden states [T, H], or what `through`, another such method of the decoder, gives.

    Call it under `Layout.run`, and compile it with `COMPILER_OPTIONS`.
    """
    sequences = [Sequences(batch.query_starts, batch.kv_lengths, table) for table in batch.page_tables]
    owners, positions, real = locate_tokens(sequences[0], len(batch.tokens))
    if bank is not None:
        decoder = with_adapters(decoder, bank, batch.adapters[owners])
    reroute = script and partial(script.reroute, sequences=batch.page_tables[0][owners, 0], positions=positions)
    if not (reroute or record_routing or caches.experts or batch.unread is None) and backend.platform == "cpu":
        reroute = partial(_skip_unread, decoder.layout.architecture, batch.unread)
    mixers = zip(decoder.layout.local.mixers, sequences, strict=True)
    arranged = [mixer.arrange(own, len(real), backend) for mixer, own in mixers]
    runtime = _PagedRuntime(decoder.layout, store, arranged, batch.query_starts[-1], backend, reroute)
    experts: Any = start_stream(caches.experts) if streaming and caches.experts else caches.experts
    state = _Carry(caches.kv, experts, _no_activity(decoder.layout, len(real) if record_routing else None))
    hidden, (kv, experts, activity) = through(decoder, batch.tokens, positions, runtime, state)
    activity = activity._replace(hits=(activity.sizes > 0).sum(dtype=jnp.int32) - activity.misses)
    if isinstance(experts, LayerStream):
        return hidden, Caches(kv, experts.cache), activity._replace(copies=experts.copies)
    return hidden, Caches(kv, experts), activity._replace(copies=activity.misses)


def _skip_unread(architecture: Architecture, unread: jax.Array, routing: Routing, layer: jax.Array) -> Routing:
    """The last layer's experts change only those states. With a pager or a trace, every choice must still be made."""
    layers, experts, _ = architecture.routing_sizes
    last = (layer == layers - 1) & architecture.layers[-1].has_experts
    return Routing(jnp.where(last & unread[:, None], experts, routing.expert_ids), routing.gates, routing.logits)


def whole_activity(layout: Layout, activity: Activity) -> Activity:
    """That of the whole mesh, on every device: counts are summed, and the ranks' experts and tokens lie in turn."""
    if layout.architecture.moe is None:  # XLA gathers no empty array.
        return activity
    return Activity(*layout.sum(activity[:3], "pager"), *layout.join(activity[3:], "tokens", axis=1))


def _no_activity(layout: Layout, recorded_tokens: int | None) -> Activity:
    layers, moe, own = len(layout.architecture.expert_layers), layout.architecture.moe, layout.local.moe
    zero = jnp.int32(0)
    activity = Activity(zero, zero, zero, jnp.zeros((layers, own.experts if own else 0), jnp.int32))
    if moe is None or recorded_tokens is None:
        return activity
    ids = jnp.zeros((layers, recorded_tokens, moe.top_k), jnp.int32)
    return activity._replace(expert_ids=ids, logits=jnp.zeros((layers, recorded_tokens, moe.experts)))
