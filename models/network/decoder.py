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
from ...kernels.numerics import from_storage, row_major
from ..architecture import Architecture
from ..parallel.layout import Axis, Layout
from ..parallel.spreading import cut_by
from .coded import describe_coded
from .drafter import Drafter, StreamDrafter
from .layers import Context, Ending, FinalNorm, Layer, Norm, Runtime, Site
from .linear import Declare, Linear
from .streams import FinalGate, StreamLayer

ANY_CPU = Backend("reference", "cpu")  # For a decoder that is only described, to learn its names and sizes.


class _Residual(NamedTuple):
    """The modules that depend on whether the residual is one stream or several."""

    layer: type[Layer]
    drafter: Callable[[Declare, Architecture], nnx.Module]
    ending: Callable[[Declare, Architecture], Ending]


_ONE_STREAM = _Residual(Layer, Drafter, FinalNorm.of_hidden)
_SEVERAL_STREAMS = _Residual(StreamLayer, StreamDrafter, FinalGate)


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
        residual = _SEVERAL_STREAMS if architecture.streams else _ONE_STREAM

        def declare(*given: Axis | int, own_dtype: Any = None) -> nnx.Param:
            axes = tuple(axis if isinstance(axis, Axis) else Axis(None, axis) for axis in given)
            shape, parts = layout.whole_shape(axes), layout.spec(axes)
            stored = backend.storage_dtype(own_dtype or dtype)
            described = jax.ShapeDtypeStruct(shape, stored, sharding=cut_by(sharding, parts))
            usually = {"coded": (), "never_coded": False, "has_gradient": True}
            return nnx.Param(described, axes=axes, parts=parts, own_dtype=own_dtype, **usually)

        def stack(layers: tuple[int, ...]) -> Layer:
            stacked, spec = partial(declare, len(layers)), architecture.layers[layers[0]]
            layer = residual.layer(stacked, architecture, spec)
            if spec.drafts:
                layer.drafter = residual.drafter(stacked, architecture)
            return layer

        table = Axis("vocabulary", architecture.vocabulary), Axis("hidden", architecture.hidden)
        self.architecture, self.dtype, self.backend = architecture, np.dtype(dtype), backend
        self.embedding = declare(*table)
        self.groups = nnx.List(nnx.List(map(stack, segment.runs)) for segment in architecture.segments)
        self.norm: Any = residual.ending(declare, architecture)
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
        carried, state = self.carried(tokens, positions, runtime, state, wrap_layer)
        return self.hidden(carried), state

    def carried[S](
        self,
        tokens: jax.Array,
        positions: jax.Array,
        runtime: Runtime[S],
        state: S,
        wrap_layer: Callable[[Any], Any] = lambda run: run,
    ) -> tuple[jax.Array, S]:
        """What the layers carry out of each token: its final hidden state, or its streams before they are joined."""
        architecture = self.architecture
        x, context = self.first_input(tokens), Context.of(architecture, tokens, positions)

        def run_layer(stack: Layer, x: jax.Array, state: S, turn: _Turn) -> tuple[jax.Array, S]:
            return self._take_layer(stack, turn)(x, context, runtime, state, turn.site)

        def run_in_stack(stack: Stack, repeats: int, repeat: Any, carry: Any, in_run: Any, attached: Any) -> Any:
            turn = self._turn(stack.layers, repeats, repeat, in_run, attached)
            return wrap_layer(partial(run_layer, stack.module))(*carry, turn)

        def run_group(stacks: list[Stack], repeats: int, carry: Any, repeat: jax.Array, attached: list[Any]) -> Any:
            for stack, arrays in zip(stacks, attached, strict=True):
                step = partial(run_in_stack, stack, repeats, repeat)
                carry = _count_through(step, carry, len(stack.layers) // repeats, arrays)
            return carry

        for segment, group in zip(architecture.segments, self.groups, strict=True):
            if segment.first == architecture.drafter:
                break
            step = partial(run_group, list(map(Stack, group, segment.runs)), segment.repeats)
            attached = [_attached(stack, segment.repeats) for stack in group]
            x, state = _count_through(step, (x, state), segment.repeats, attached)
        return self.ending().carried(x), state

    def hidden(self, carried: jax.Array) -> jax.Array:
        return self.ending().hidden(carried)

    def predict_ahead[S](
        self, tokens: jax.Array, positions: jax.Array, runtime: Runtime[S], state: S, carried: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], S]:
        """A pass of the drafting layer, as `Drafter.leave` gives it. `carried` is of the tokens before `tokens`."""
        *_, stack = self.stacks()
        layer, site = self.layer(stack, jnp.int32(stack.layers[0]))
        context = Context.of(self.architecture, tokens, positions)
        x, state = layer(layer.drafter.enter(self.embed(tokens), carried), context, runtime, state, site)
        return layer.drafter.leave(x), state

    def remember[S](
        self, tokens: jax.Array, positions: jax.Array, runtime: Runtime[S], state: S, carried: jax.Array
    ) -> tuple[None, S]:
        """Only writes the drafting layer's KV. The compiler drops what follows that, and no expert is asked for."""
        return None, self.predict_ahead(tokens, positions, _WithoutExperts(runtime), state, carried)[1]

    def ending(self) -> Ending:
        """Ready to be called."""
        ending = jax.tree.map(lambda values: values, self.norm)
        self._bind(ending, self.norm, None)
        return ending

    def layer(self, stack: Stack, number: jax.Array) -> tuple[Layer, Site]:
        """One layer of the stack, ready to be called. It has no adapters."""
        architecture = self.architecture
        alike = stack.layers, architecture.layers_of(stack.module.mixer), architecture.expert_layers
        place, *site = ((np.array(layers, np.int32) < number).sum(dtype=jnp.int32) for layers in alike)
        return self._take_layer(stack.module, _Turn(place, Site(*site), [])), Site(*site)

    def embed(self, tokens: jax.Array, table: Dense | None = None) -> jax.Array:
        """From this device's part of the embedding, or from `table` in its place."""
        # Gemma rounds its scale to the model's type first, and was trained so.
        scale = jnp.asarray(self.architecture.embedding_scale, self.dtype)
        return self._look_up(tokens, table or self._dense(self.embedding)) * scale

    def first_input(self, tokens: jax.Array, table: Dense | None = None) -> jax.Array:
        """Every stream starts as the embedding."""
        return jnp.tile(self.embed(tokens, table), self.architecture.residual // self.architecture.hidden)

    def _look_up(self, tokens: jax.Array, table: Dense) -> jax.Array:
        rows = tokens - self.layout.index("vocabulary") * table.outputs
        if table.coded:
            own = decode_outputs(table.stack[0], table.coded[0], rows.clip(0, table.outputs - 1)).astype(self.dtype)
        else:
            own = from_storage(table.stack[0].at[rows].get(mode="clip"))
        if self.layout.parts("vocabulary") == 1:
            return own
        return self.layout.sum(jnp.where(((rows >= 0) & (rows < table.outputs))[:, None], own, 0), "vocabulary")

    def _turn(self, layers: tuple[int, ...], repeats: int, repeat: Any, in_run: Any, attached: Any) -> "_Turn":
        """Its indices are sums of the loops' counters. Looking one up would cost a GPU a launch."""
        architecture, run = self.architecture, len(layers) // repeats

        def index_among(alike: tuple[int, ...]) -> jax.Array:
            first, following = np.searchsorted(alike, [layers[0], layers[run % len(layers)]]).tolist()
            return jnp.int32(first + repeat * (following - first) + in_run)

        alike = architecture.layers_of(architecture.layers[layers[0]].mixer), architecture.expert_layers
        return _Turn(index_among(layers), Site(*map(index_among, alike)), attached)

    def _take_layer(self, stack: Layer, turn: "_Turn") -> Layer:
        """The weights are indexed here because a run's share of them, as an inner scan's input, would be copied."""
        attached = iter(turn.attached)

        def take(leaf: Any) -> Any:
            if not _is_parameter(leaf):
                return next(attached)
            return jax.tree.map(lambda _: self._gathered(leaf, turn.place), leaf)

        layer = jax.tree.map(take, stack, is_leaf=_is_parameter)
        self._bind(layer, stack, turn.place)
        return layer

    def _bind(self, copy: nnx.Module, original: nnx.Module, place: jax.Array | None) -> None:
        """Points the copy's norms and matrices to the original's weights, at `place` if those are a stack."""
        for module, held in zip(_bound_modules(copy), _bound_modules(original), strict=True):
            if isinstance(module, Linear):
                module.bind(self._dense(held.weight, place), self.backend)
            elif place is None:
                module.bind(held.weight.get_value()[None], 0)
            else:
                module.bind(held.weight.get_value(), place)

    def _gathered(self, parameter: nnx.Param, place: jax.Array | None) -> jax.Array:
        """A layer's part of a parameter, or one that has no layers, with all that `fsdp` cut."""
        values = parameter.get_value()
        if place is not None:
            values = jax.lax.dynamic_index_in_dim(values, place, 0, False, allow_negative_indices=False)
        if parameter.coded:
            return self.layout.join(values, "hidden")
        return self.layout.gathered(values, parameter.axes[place is not None :])

    def _dense(self, parameter: nnx.Param, place: jax.Array | None = None) -> Dense:
        """Our kernels read a matrix in its stack. A gather takes a slice."""
        if place is None:
            return Dense(self._gathered(parameter, None)[None], 0, parameter.coded)
        if self.layout.parts("hidden") == 1:
            return Dense(parameter.get_value(), place, parameter.coded, place)
        return Dense(self._gathered(parameter, place)[None], 0, parameter.coded, place)

    def own_head(self) -> Dense:
        """The matrix [V, H] that gives the logits of this device's part of the vocabulary."""
        return self._dense(self.embedding if self.head is None else self.head)

    def own_logits(self, hidden: jax.Array, head: Dense) -> jax.Array:
        """float32 [T, V], from `own_head`."""
        return self.scaled(linear(hidden, head, self.backend))

    def scaled(self, products: jax.Array) -> jax.Array:
        """The logits, from the head's products."""
        logits, cap = products / self.architecture.logit_divisor, self.architecture.logit_cap
        return logits if cap is None else jnp.tanh(logits / cap) * cap

    def logits(self, hidden: jax.Array) -> jax.Array:
        """float32 [T, V], of the whole vocabulary."""
        logits = self.own_logits(hidden, self.own_head())
        if self.layout.parts("vocabulary") > 1:  # By columns, as a GPU gathers them, the sampler would make 15 copies.
            logits = row_major(self.layout.join(logits, "vocabulary", axis=1))
        return logits[:, : self.architecture.vocabulary]


class _Turn(NamedTuple):
    """What a scan hands to one layer."""

    place: jax.Array  # In its stack.
    site: Site
    attached: list[jax.Array]  # Its adapters' arrays. As a scan's inputs, their gradients are written once.


class _WithoutExperts:
    def __init__(self, runtime: Runtime[Any]) -> None:
        self.mix = runtime.mix

    def mix_experts[S](self, state: S, layer: jax.Array, x: jax.Array, *_: Any, **__: Any) -> tuple[jax.Array, S]:
        return x, state


def _is_parameter(node: Any) -> bool:
    return isinstance(node, nnx.Param)


def _attached(stack: Layer, repeats: int) -> list[jax.Array]:
    """With leading axes over the repeats, and over the layers of a run, where there are several.

    To drop an axis inside a scan would make the backward pass keep a copy of every layer's arrays.
    """
    leaves = (leaf for leaf in jax.tree.leaves(stack, is_leaf=_is_parameter) if not _is_parameter(leaf))
    return [leaf.reshape((*(n for n in (repeats, len(leaf) // repeats) if n > 1), *leaf.shape[1:])) for leaf in leaves]


def _count_through[C](step: Callable[[C, Any, Any], C], carry: C, count: int, inputs: Any) -> C:
    """Folds `step(carry, i, inputs[i])` over each i below `count`. For a single one, `inputs` have no such axis."""
    if count == 1:
        return step(carry, 0, inputs)
    (_, carry), _ = jax.lax.scan(
        lambda own, x: ((own[0] + 1, step(own[1], own[0], x)), None), (0, carry), inputs, count
    )
    return carry


def _bound_modules(module: nnx.Module) -> list[Linear | Norm]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, Linear | Norm)]


def named_parameters(module: nnx.Module) -> Iterator[tuple[str, nnx.Param]]:
    """The parameters under `module`, by dotted path."""
    for path, node in nnx.iter_graph(module):
        if type(node) is nnx.Param:
            yield ".".join(map(str, path)), node
