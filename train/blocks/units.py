"""What a block is made of, and whose turn a step is.

A *unit* is a layer, the embedding or an untied head. A *block* is the units that are trained together.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from ...models.architecture import EXPERT_MATRICES, Architecture, Axis
from ...models.network.decoder import Decoder, named_parameters
from ...models.network.linear import Linear
from ...models.parallel.layout import Layout
from ...models.parallel.spreading import cut_by, device_bytes
from ...models.tuned.files import Unit

EMBEDDING, HEAD = "embedding", "head"
ENDING = "norm."  # How the paths of the decoder's `Ending` begin.

type Weights = dict[str, Any]  # A unit's arrays by path, in the shapes that they have with no mesh.


class Weight(NamedTuple):
    axes: tuple[Axis, ...]
    own_dtype: Any  # None for the model's.
    is_matrix: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    """Units with weights of the same shapes, which so share their compiled programs."""

    units: tuple[Unit, ...]
    weights: Mapping[str, Weight]
    stack: int | None = None  # For layers, its place in `Decoder.stacks`.

    @property
    def size(self) -> int:
        """The parameters in one unit."""
        return sum(math.prod(axis.size for axis in weight.axes) for weight in self.weights.values())

    @property
    def gives_logits(self) -> bool:
        return any(path.startswith(ENDING) for path in self.weights)

    def parameters(self, decoder: Decoder) -> dict[str, nnx.Param]:
        """Those that hold its weights, but for the experts'."""
        module = decoder if self.stack is None else list(decoder.stacks())[self.stack].module
        return {path: parameter for path, parameter in named_parameters(module) if path in self.weights}

    def describe(self, layout: Layout, sharding: Any = None) -> Weights:
        """In float32."""
        return {
            path: jax.ShapeDtypeStruct(
                [axis.size for axis in axes], np.float32, sharding=cut_by(sharding, layout.plain_spec(axes))
            )
            for path, (axes, *_) in self.weights.items()
        }

    def device_bytes(self, layout: Layout) -> int:
        """Of one unit in float32."""
        specs = {path: layout.plain_spec(weight.axes) for path, weight in self.weights.items()}
        return device_bytes(self.describe(layout), layout.shape, specs)


@functools.lru_cache(16)
def kinds_of(architecture: Architecture) -> dict[Unit, Kind]:
    """The ending goes with whichever matrix gives the logits."""
    decoder, kinds, moe = Decoder(architecture, np.dtype(np.float32)), [], architecture.moe
    for index, (module, layers) in enumerate(decoder.stacks()):
        weights = _weights_of(module, stacked=True)
        if moe and module.moe:
            axes = Axis("experts", moe.experts), Axis("width", moe.width), Axis(None, architecture.hidden)
            weights |= dict.fromkeys(EXPERT_MATRICES, Weight(axes, None, True))
        kinds.append(Kind(layers, weights, index))
    table = Weight(decoder.embedding.axes, None, True)
    ending = {ENDING + path: weight for path, weight in _weights_of(decoder.norm, stacked=False).items()}
    if architecture.tied_head:
        kinds.append(Kind((EMBEDDING,), {EMBEDDING: table} | ending))
    else:
        kinds += [Kind((EMBEDDING,), {EMBEDDING: table}), Kind((HEAD,), {HEAD: table} | ending)]
    return {unit: kind for kind in kinds for unit in kind.units}


def _weights_of(module: nnx.Module, stacked: bool) -> dict[str, Weight]:
    """Those that the loss has a gradient in. Weight decay alone would wear the others down."""
    matrices = {id(node.weight) for _, node in nnx.iter_graph(module) if isinstance(node, Linear)}
    trained = ((path, x) for path, x in named_parameters(module) if x.has_gradient)
    return {path: Weight(x.axes[stacked:], x.own_dtype, id(x) in matrices) for path, x in trained}


class Block(NamedTuple):
    units: tuple[Unit, ...]  # In the order of the backward pass.
    passed: int  # The layers above it, which that pass goes through first.

    @property
    def name(self) -> str:
        first, last = self.units[-1], self.units[0]
        return first if isinstance(first, str) else f"layer {first}" if first == last else f"layers {first}-{last}"


def blocks_of(architecture: Architecture, block_layers: int) -> list[Block]:
    """In the order of their turns. The last layers come first, as their steps are the cheapest."""
    layers = len(architecture.layers)
    batches = itertools.batched(reversed(range(layers)), block_layers)
    blocks = [*(Block(units, layers - 1 - units[0]) for units in batches), Block((EMBEDDING,), layers)]
    return blocks if architecture.tied_head else [*blocks, Block((HEAD,), 0)]
