"""The decoder of every family. It knows nothing of paging, KV pages or LoRA."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ...kernels.linear import native_linear
from ...kernels.numerics import einsum, from_storage
from ..architecture import Architecture
from ..parallel.layout import Axis, Layout
from ..parallel.spreading import cut_by
from .layers import Layer, Norm, Runtime, Site
from .linear import Linear
from .rope import rotation


class Stack(NamedTuple):
    """The parameters of the layers numbered `layers`, stacked on their first axis."""

    module: Layer
    layers: tuple[int, ...]


class Decoder(nnx.Module):
    """Each parameter carries its logical `axes`, and in `parts` the mesh axes that cut them."""

    def __init__(
        self,
        architecture: Architecture,
        storage_dtype: np.dtype,
        sharding: Any = None,
        native: bool = False,
        layout: Layout | None = None,
    ) -> None:
        """Describes the parameters, all but the experts, without making them."""
        self.layout = layout = layout or Layout(architecture)

        def declare(*given: Axis | int) -> nnx.Param:
            axes = tuple(axis if isinstance(axis, Axis) else Axis(None, axis) for axis in given)
            shape, parts = [cut.size * len(cut.starts) for cut in layout.cuts(axes)], layout.spec(axes)
            described = jax.ShapeDtypeStruct(shape, storage_dtype, sharding=cut_by(sharding, parts))
            return nnx.Param(described, axes=axes, parts=parts)

        def stack(layers: tuple[int, ...]) -> Layer:
            return Layer(partial(declare, len(layers)), architecture, architecture.layers[layers[0]])

        table = Axis("vocabulary", architecture.vocabulary), Axis("hidden", architecture.hidden)
        self.architecture = architecture
        self.native = native
        self.embedding = declare(*table)
        self.groups = nnx.List(nnx.List(map(stack, segment.runs)) for segment in architecture.segments)
        self.norm = Norm(declare, architecture.hidden, architecture.norm_epsilon)
        self.head = None if architecture.tied_head else declare(*table)

    @property
    def specs(self) -> Any:
        """For `Layout.run`."""
        return jax.tree.map(lambda parameter: parameter.parts, self, is_leaf=_is_parameter)

    def stacks(self) -> Iterator[Stack]:
        return map(Stack, itertools.chain.from_iterable(self.groups), self.architecture.stacked_layers)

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
        x = self._embed(tokens)
        # Gemma rounds its scale to the model's type first, and was trained so.
        x *= jnp.asarray(architecture.embedding_scale, x.dtype)
        rotations = {kind: rotation(kind.rope, positions) for kind in architecture.attention_kinds}

        def run_layer(stack: Layer, x: jax.Array, state: S, turn: _Turn) -> tuple[jax.Array, S]:
            layer = self._take_layer(stack, turn)
            return layer(x, rotations[layer.attention.spec], runtime, state, turn.site)

        def run_group(stacks: Any, carry: tuple[jax.Array, S], runs: list[_Turn]) -> tuple[tuple[jax.Array, S], None]:
            for stack, turns in zip(stacks, runs, strict=True):
                run = wrap_layer(partial(run_layer, stack))
                if len(turns.place) == 1:
                    carry = run(*carry, jax.tree.map(lambda values: values[0], turns))
                else:
                    carry, _ = jax.lax.scan(lambda carry, turn, run=run: (run(*carry, turn), None), carry, turns)
            return carry, None

        for segment, group in zip(architecture.segments, self.groups, strict=True):
            runs = [self._turns(*stack, segment.repeats) for stack in zip(group, segment.runs, strict=True)]
            (x, state), _ = jax.lax.scan(partial(run_group, group), (x, state), runs)
        return self.norm(x), state

    def _embed(self, tokens: jax.Array) -> jax.Array:
        table = self.layout.gathered(self.embedding.get_value(), self.embedding.axes)
        if self.layout.parts("vocabulary") == 1:
            return from_storage(table.at[tokens].get(mode="clip"))
        rows = tokens - self.layout.index("vocabulary") * len(table)
        own = table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return self.layout.sum(from_storage(own), "vocabulary")

    def _turns(self, stack: Layer, layers: tuple[int, ...], repeats: int) -> "_Turn":
        """With leading axes over the repeats, and over the layers of a run."""
        architecture = self.architecture
        alike = architecture.layers_of(architecture.layers[layers[0]].attention), architecture.expert_layers
        site = Site(*(jnp.asarray(np.searchsorted(indices, layers), jnp.int32) for indices in alike))
        attached = [leaf for leaf in jax.tree.leaves(stack, is_leaf=_is_parameter) if not _is_parameter(leaf)]
        turns = _Turn(jnp.arange(len(layers)), site, attached)
        return jax.tree.map(lambda values: values.reshape(repeats, -1, *values.shape[1:]), turns)

    def _take_layer(self, stack: Layer, turn: "_Turn") -> Layer:
        """The weights are indexed here because a run's share of them, as an inner scan's input, would be copied."""
        attached = iter(turn.attached)

        def take(leaf: Any) -> Any:
            if not _is_parameter(leaf):
                return next(attached)
            values = jax.lax.dynamic_index_in_dim(leaf.get_value(), turn.place, 0, False, allow_negative_indices=False)
            return jax.tree.map(lambda _: self.layout.gathered(values, leaf.axes[1:]), leaf)

        layer = jax.tree.map(take, stack, is_leaf=_is_parameter)
        if self.native:  # With no `fsdp`, the slices of the matrices then go unused, and are never made.
            whole = self.layout.parts("hidden") == 1
            for linear, stacked in zip(_linears(layer), _linears(stack), strict=True):
                matrices = stacked.weight.get_value() if whole else linear.weight.get_value()
                linear.place = matrices, turn.place if whole else jnp.int32(0)
        return layer

    def own_head(self) -> jax.Array:
        """The stored matrix [V, H] that gives the logits of this device's part of the vocabulary."""
        head = self.embedding if self.head is None else self.head
        return self.layout.gathered(head.get_value(), head.axes)

    def own_logits(self, hidden: jax.Array, head: jax.Array) -> jax.Array:
        """float32 [T, V], from `own_head`."""
        if self.native:
            logits = native_linear(hidden, head, jnp.int32(0))
        else:
            logits = einsum("th,vh->tv", hidden, from_storage(head))
        logits /= self.architecture.logit_divisor
        cap = self.architecture.logit_cap
        return logits if cap is None else jnp.tanh(logits / cap) * cap

    def logits(self, hidden: jax.Array) -> jax.Array:
        """float32 [T, V], of the whole vocabulary."""
        own = self.own_logits(hidden, self.own_head())
        return self.layout.join(own, "vocabulary", axis=1)[:, : self.architecture.vocabulary]


class _Turn(NamedTuple):
    """What a scan hands to one layer."""

    place: jax.Array  # In its stack.
    site: Site
    attached: list[jax.Array]  # Its adapters' arrays. As a scan's inputs, their gradients are written once.


def _is_parameter(node: Any) -> bool:
    return isinstance(node, nnx.Param)


def _linears(layer: Layer) -> list[Linear]:
    return [node for _, node in nnx.iter_graph(layer) if isinstance(node, Linear)]


def named_parameters(module: nnx.Module) -> Iterator[tuple[str, nnx.Param]]:
    """The parameters under `module`, by dotted path."""
    for path, node in nnx.iter_graph(module):
        if type(node) is nnx.Param:
            yield ".".join(map(str, path)), node
