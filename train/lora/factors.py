"""The trained parameters, stacked like the decoder's own so that its scans take them apart, and their host form."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...common.errors import UserError
from ...models.architecture import Architecture, Axis
from ...models.lora.adapter import Adapter
from ...models.parallel.layout import Layout
from ...models.parallel.spreading import cut_by, fetch, put
from ..experts import Pair
from ..settings import Adapted, LoraSettings

type Stacked = list[dict[str, Pair]]  # For each of `Decoder.stacks`, by target, with a leading axis over its layers.
type ByLayer = Mapping[tuple[int, str], Pair]


def map_factors(
    function: Callable[..., Any], architecture: Architecture, lora: LoraSettings, *stacked: Stacked
) -> Stacked:
    """`function(layers, axes, *arrays)` for each factor of each stack. `axes` leave out that of the layers."""

    def pair(index: int, layers: tuple[int, ...], name: str, adapted: Adapted) -> Pair:
        sides = zip(adapted.target.axes(adapted.rank), *(each[index][name] for each in stacked), strict=True)
        return Pair(*(function(layers, *side) for side in sides))

    return [
        {name: pair(index, layers, name, adapted) for name, adapted in lora.adapted(architecture, layers[0]).items()}
        for index, layers in enumerate(architecture.stacked_layers)
    ]


def stored_specs(layout: Layout, lora: LoraSettings) -> Stacked:
    """Between steps the factors have the same shapes on every mesh."""
    return map_factors(lambda _, axes: jax.P(None, *layout.plain_spec(axes)), layout.architecture, lora)


def describe_factors(
    architecture: Architecture, lora: LoraSettings, sharding: Any = None, layout: Layout | None = None
) -> Stacked:
    def describe(layers: tuple[int, ...], axes: Sequence[Axis], spec: jax.P) -> jax.ShapeDtypeStruct:
        shape = len(layers), *(axis.size * axis.sections for axis in axes)
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=cut_by(sharding, spec))

    return map_factors(describe, architecture, lora, stored_specs(layout or Layout(architecture), lora))


def stack(factors: ByLayer, architecture: Architecture, described: Stacked) -> Stacked:
    """Each array goes to its devices as soon as it is stacked."""

    def place(spec: jax.ShapeDtypeStruct, *parts: np.ndarray) -> jax.Array:
        return put(np.stack(parts), spec.sharding)

    return [
        {name: jax.tree.map(place, pair, *(factors[layer, name] for layer in layers)) for name, pair in pairs.items()}
        for layers, pairs in zip(architecture.stacked_layers, described, strict=True)
    ]


def unstack(stacked: Stacked, architecture: Architecture) -> ByLayer:
    """On the host. In a job of several processes, all must call it."""
    return {
        (layer, name): Pair(pair.a[index], pair.b[index])
        for layers, pairs in zip(architecture.stacked_layers, jax.tree.map(fetch, stacked), strict=True)
        for name, pair in pairs.items()
        for index, layer in enumerate(layers)
    }


def new_factors(architecture: Architecture, lora: LoraSettings, seed: int) -> ByLayer:
    """PEFT's start: A is uniform within 1 / sqrt(inputs), and B is zero."""
    factors = {}
    for (layer, name), (target, rank, _) in lora.all_adapted(architecture).items():
        a_shape, b_shape = target.shapes(rank)
        uniform = np.random.default_rng([seed, layer, zlib.crc32(name.encode())]).random(a_shape, np.float32)
        factors[layer, name] = Pair((2 * uniform - 1) * target.inputs**-0.5, np.zeros(b_shape, np.float32))
    return factors


def adopt_factors(adapter: Adapter, architecture: Architecture, lora: LoraSettings, seed: int) -> ByLayer:
    """Factors that compute what `adapter` does. Targets that it lacks start anew; nothing of it is dropped."""
    adapter.check(architecture)
    adapted, factors = lora.all_adapted(architecture), dict(new_factors(architecture, lora, seed))
    for (layer, name), (a, b, scale) in adapter.factors.items():
        if (layer, name) not in adapted:
            raise UserError(f"{adapter.origin} adapts {name}, which this run would drop; add it to --lora_targets")
        target, rank, own_scale = adapted[layer, name]
        if a.shape[-2] > rank:
            flag = f"--{'expert' if target.experts else 'lora'}_rank={a.shape[-2]}"
            raise UserError(f"{adapter.origin} has a higher rank for {name} than this run's {rank}; use {flag}")
        used = np.s_[..., : a.shape[-2], :]  # Further ranks keep their zero B.
        factors[layer, name].a[used], factors[layer, name].b[used] = a, b * np.float32(scale / own_scale)
    return factors
