"""The trained parameters, stacked like the decoder's own so that its scans take them apart, and their host form."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ..models.adapter import Adapter
from ..models.architecture import Architecture
from ..paging.errors import UserError
from .settings import LoraSettings


class Pair(NamedTuple):
    """As in `Factors`, in float32."""

    a: Any
    b: Any


type Stacked = list[dict[str, Pair]]  # For each of `Decoder.stacks`, by target, with a leading axis over its layers.
type ByLayer = Mapping[tuple[int, str], Pair]


def describe_factors(architecture: Architecture, lora: LoraSettings, sharding: Any = None) -> Stacked:
    def describe(count: int, shapes: tuple[tuple[int, ...], ...]) -> Pair:
        return Pair(*(jax.ShapeDtypeStruct((count, *shape), np.float32, sharding=sharding) for shape in shapes))

    return [
        {
            name: describe(len(layers), adapted.target.shapes(adapted.rank))
            for name, adapted in lora.adapted(architecture, layers[0]).items()
        }
        for layers in architecture.stacked_layers
    ]


def stack(factors: ByLayer, architecture: Architecture, place: Callable[[np.ndarray], Any]) -> Stacked:
    """`place` moves each array to the device as soon as it is stacked."""
    return [
        {
            name: jax.tree.map(lambda *parts: place(np.stack(parts)), *(factors[layer, name] for layer in layers))
            for first, name in factors
            if first == layers[0]
        }
        for layers in architecture.stacked_layers
    ]


def unstack(stacked: Stacked, architecture: Architecture) -> ByLayer:
    """On the host."""
    return {
        (layer, name): Pair(pair.a[index], pair.b[index])
        for layers, pairs in zip(architecture.stacked_layers, jax.device_get(stacked), strict=True)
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
