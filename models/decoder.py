"""The decoder of every family. It knows nothing of paging, KV pages or LoRA."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..kernels.linear import native_linear
from ..kernels.numerics import einsum, from_storage
from .architecture import Architecture
from .layers import Layer, Linear, Norm, Runtime, Site, read
from .rope import rotation


class Stack(NamedTuple):
    """The parameters of the layers numbered `layers`, stacked on their first axis."""

    module: Layer
    layers: range


class Decoder(nnx.Module):
    def __init__(
        self, architecture: Architecture, storage_dtype: np.dtype, sharding: Any = None, native: bool = False
    ) -> None:
        """Describes the parameters, all but the experts, without making them."""

        def declare(*shape: int) -> nnx.Param:
            return nnx.Param(jax.ShapeDtypeStruct(shape, storage_dtype, sharding=sharding))

        self.architecture = architecture
        self.native = native
        self.embedding = declare(architecture.vocabulary, architecture.hidden)
        self.groups = nnx.List(
            nnx.List(Layer(partial(declare, segment.repeats), architecture, spec) for spec in segment.pattern)
            for segment in architecture.segments
        )
        self.norm = Norm(declare, architecture.hidden, architecture.norm_epsilon)
        self.head = None if architecture.tied_head else declare(architecture.vocabulary, architecture.hidden)

    def stacks(self) -> Iterator[Stack]:
        for segment, group in zip(self.architecture.segments, self.groups, strict=True):
            for place, module in enumerate(group):
                yield Stack(module, segment.layers(place))

    def __call__[S](
        self,
        tokens: jax.Array,
        positions: jax.Array,
        runtime: Runtime[S],
        state: S,
        wrap_layer: Callable[[Any], Any] = lambda run: run,
    ) -> tuple[jax.Array, S]:
        """Final hidden states [T, H]. `wrap_layer`, such as `jax.checkpoint`, wraps the function of a layer."""
        architecture = self.architecture
        x = from_storage(self.embedding.get_value().at[tokens].get(mode="clip"))
        # Gemma rounds its scale to the model's type first, and was trained so.
        x *= jnp.asarray(architecture.embedding_scale, x.dtype)
        rotations = {kind: rotation(kind.rope, positions) for kind in architecture.attention_kinds}

        @wrap_layer
        def run_layer(x: jax.Array, state: S, layer: Layer, site: Site) -> tuple[jax.Array, S]:
            return layer(x, rotations[layer.attention.spec], runtime, state, site)

        def run_group(stacks: Any, carry: tuple[jax.Array, S], sliced: Any) -> tuple[tuple[jax.Array, S], None]:
            repeat, group = sliced
            for (layer, site), stack in zip(group, stacks, strict=True):
                if self.native:  # The scan's slices of the matrices then go unused, and are never made.
                    for linear, stacked in zip(_linears(layer), _linears(stack), strict=True):
                        linear.place = stacked.weight.get_value(), repeat
                carry = run_layer(*carry, layer, site)
            return carry, None

        for segment, group in zip(architecture.segments, self.groups, strict=True):
            stacked = [(layer, self._sites(segment.layers(place))) for place, layer in enumerate(group)]
            (x, state), _ = jax.lax.scan(partial(run_group, group), (x, state), (jnp.arange(segment.repeats), stacked))
        return self.norm(x), state

    def _sites(self, layers: range) -> Site:
        architecture = self.architecture
        alike = architecture.layers_of(architecture.layers[layers[0]].attention), architecture.expert_layers
        return Site(*(jnp.asarray(np.searchsorted(indices, layers), jnp.int32) for indices in alike))

    def logits(self, hidden: jax.Array) -> jax.Array:
        """float32 [T, V]."""
        head = self.embedding if self.head is None else self.head
        if self.native:
            logits = native_linear(hidden, head.get_value(), jnp.int32(0))
        else:
            logits = einsum("th,vh->tv", hidden, read(head))
        logits /= self.architecture.logit_divisor
        cap = self.architecture.logit_cap
        return logits if cap is None else jnp.tanh(logits / cap) * cap


def _linears(layer: Layer) -> list[Linear]:
    return [node for _, node in nnx.iter_graph(layer) if isinstance(node, Linear)]


def named_parameters(module: nnx.Module) -> Iterator[tuple[str, nnx.Param]]:
    """The parameters under `module`, by dotted path."""
    for path, node in nnx.iter_graph(module):
        if type(node) is nnx.Param:
            yield ".".join(map(str, path)), node
