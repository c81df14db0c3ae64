"""Gradients of weights that the kernels take as frozen.

A *probe* is float32 zeros that stand for a change to one weight, so its gradient is that weight's. A matrix's probe is
never read, so the forward pass is the model's own, and the compiler gives the zeros no memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ...kernels.numerics import einsum
from ...models.architecture import EXPERT_MATRICES
from ...models.network.layers import Ending, Layer, Norm
from ...models.network.linear import Linear, read
from ...models.parallel.layout import Layout
from ..experts import Changes
from .units import ENDING, Kind, Weights


def own_probes(kind: Kind, layout: Layout) -> Weights:
    """A device's parts."""
    return {path: jnp.zeros([cut.size for cut in layout.cuts(x.axes)]) for path, x in kind.weights.items()}


@jax.custom_vjp
def change(probe: jax.Array, x: jax.Array) -> jax.Array:
    """`x @ probe.T`."""
    return jnp.zeros((len(x), len(probe)))


change.defvjp(
    lambda probe, x: (change(probe, x), x), lambda x, d_y: (einsum("to,ti->oi", d_y.astype(x.dtype), x), None)
)


def attach(layer: Layer, probes: Weights) -> None:
    """To a layer from `Decoder.layer`."""
    _attach(layer, {path: probe for path, probe in probes.items() if path not in EXPERT_MATRICES})
    if layer.moe:
        layer.moe.adapter = lambda _: Changes(matrices=tuple(probes[path] for path in EXPERT_MATRICES))


def attach_to_ending(ending: Ending, probes: Weights) -> None:
    _attach(ending, {path.removeprefix(ENDING): probe for path, probe in probes.items() if path.startswith(ENDING)})


def _attach(root: Layer | Ending, probes: Weights) -> None:
    for path, probe in probes.items():
        *names, name = path.split(".")
        module: Any = functools.reduce(getattr, names, root)
        parameter = getattr(module, name)
        if isinstance(module, Norm):
            module.bind((read(parameter) + probe)[None], 0)
        elif isinstance(module, Linear) and name == "weight":
            module.adapter = functools.partial(change, probe)
        else:
            parameter.set_value(read(parameter) + probe.astype(read(parameter).dtype))
