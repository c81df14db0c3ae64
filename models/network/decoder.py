"""The decoder of every family. It knows nothing of paging, KV pages or LoRA."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ...kernels.backend import Backend
from ...kernels.formats.coded.decode import decode_outputs
from ...kernels.linear import linear
from ...kernels.linear.matrix import Dense
from ...kernels.numerics import from_storage
from ..architecture import Architecture
from ..parallel.layout import Axis, Layout
from ..parallel.spreading import cut_by
from .coded import describe_coded
from .layers import Layer, Norm, Runtime, Site
from .linear import Linear

ANY_CPU = Backend("reference", "cpu")  # For a decoder that is only described, to learn its names and sizes.


class Stack(NamedTuple):
    """The parameters of the layers numbered `layers`, stacked on their first axis."""

    module: Layer
    layers: tuple[int, ...]


class Decoder(nnx.Module):
    """Each parameter carries its logical `axes`, and in `parts` the mesh axes that cut them.

    A quantised matrix is words, and carries in `coded` their layout for each of its layers.
    """

    def __init__(
        self,
        architecture: Architecture,
        dtype: np.dtype,
        sharding: Any = None,
        backend: Backend = ANY_CPU,
        layout: Layout | None = None,
    ) -> None:
        """Describes the parameters, all but the experts, without making them."""
        self.layout = layout = layout or Layout(architecture)

        def declare(*given: Axis | int) -> nnx.Param:
            axes = tuple(axis if isinstance(axis, Axis) else Axis(None, axis) for axis in given)
            shape, parts = [cut.size * len(cut.starts) for cut in layout.cuts(axes)], layout.spec(axes)
            described = jax.ShapeDtypeStruct(shape, backend.storage_dtype(dtype), sharding=cut_by(sharding, parts))
            return nnx.Param(described, axes=axes, parts=parts, coded=())

        def stack(layers: tuple[int, ...]) -> Layer:
            return Layer(partial(declare, len(layers)), architecture, architecture.layers[layers[0]])

        table = Axis("vocabulary", architecture.vocabulary), Axis("hidden", architecture.hidden)
        self.architecture, self.dtype, self.backend = architecture, np.dtype(dtype), backend
        self.embedding = declare(*table)
        self.groups = nnx.List(nnx.List(map(stack, segment.runs)) for segment in architecture.segments)
        self.norm = Norm(declare, architecture.hidden, architecture.norm_epsilon)
        self.head = None if architecture.tied_head else declare(*table)
        for layers, path, parameter in self.parameters() if architecture.encodings else ():
            describe_coded(parameter, [(layer, path) for layer in layers], layout, dtype, backend, sharding)

    @property
    def specs(self) -> Any:
        """For `Layout.run`."""
        return jax.tree.map(lambda parameter: parameter.parts, self, is_leaf=_is_parameter)

    def stacks(self) -> Iterator[Stack]:
        return map(Stack, itertools.chain.from_iterable(self.groups), self.architecture.stacked_layers)

    def parameters(self) -> Iterator[tuple[tuple[int | None, ...], str, nnx.Param]]:
        """Each with its layers and its path in one. The decoder's own have the one layer None, and no axis for it."""
        yield from (((None,), *named) for named in named_parameters(self) if not named[0].startswith("groups."))
        for module, layers in self.stacks():
            yield from ((layers, *named) for named in named_parameters(module))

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
        encoded = {mixer: mixer.encode(positions) for mixer in architecture.mixers}

        def run_layer(stack: Layer, x: jax.Array, state: S, turn: _Turn) -> tuple[jax.Array, S]:
            layer = self._take_layer(stack, turn)
            return layer(x, encoded[layer.mixer], runtime, state, turn.site)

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
        table = self._dense(self.embedding)
        rows = tokens - self.layout.index("vocabulary") * table.outputs
        if table.coded:
            own = decode_outputs(table.stack[0], table.coded[0], rows.clip(0, table.outputs - 1)).astype(self.dtype)
        else:
            own = from_storage(table.stack[0].at[rows].get(mode="clip"))
        if self.layout.parts("vocabulary") == 1:
            return own
        return self.layout.sum(jnp.where(((rows >= 0) & (rows < table.outputs))[:, None], own, 0), "vocabulary")

    def _turns(self, stack: Layer, layers: tuple[int, ...], repeats: int) -> "_Turn":
        """With leading axes over the repeats, and over the layers of a run."""
        architecture = self.architecture
        alike = architecture.layers_of(architecture.layers[layers[0]].mixer), architecture.expert_layers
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
            return jax.tree.map(lambda _: self._gathered(leaf, turn.place), leaf)

        layer = jax.tree.map(take, stack, is_leaf=_is_parameter)
        for module, stacked in zip(_linears(layer), _linears(stack), strict=True):
            module.bind(self._dense(stacked.weight, turn.place), self.backend)
        return layer

    def _gathered(self, parameter: nnx.Param, place: jax.Array | None) -> jax.Array:
        """A layer's part of a parameter, or one that has no layers, with all that `fsdp` cut."""
        values = parameter.get_value()
        if place is not None:
            values = jax.lax.dynamic_index_in_dim(values, place, 0, False, allow_negative_indices=False)
        if parameter.coded:
            return self.layout.join(values, "hidden")
        return self.layout.gathered(values, parameter.axes[place is not None :])

    def _dense(self, parameter: nnx.Param, place: jax.Array | None = None) -> Dense:
        """Our kernels read a matrix in its stack. XLA's product, or a gather, takes a slice."""
        if place is None:
            return Dense(self._gathered(parameter, None)[None], 0, parameter.coded)
        if (parameter.coded or self.backend.name == "native") and self.layout.parts("hidden") == 1:
            return Dense(parameter.get_value(), place, parameter.coded, place)
        return Dense(self._gathered(parameter, place)[None], 0, parameter.coded, place)

    def own_head(self) -> Dense:
        """The matrix [V, H] that gives the logits of this device's part of the vocabulary."""
        return self._dense(self.embedding if self.head is None else self.head)

    def own_logits(self, hidden: jax.Array, head: Dense) -> jax.Array:
        """float32 [T, V], from `own_head`."""
        logits = linear(hidden, head, self.backend) / self.architecture.logit_divisor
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
