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
from ...models.network.layers import Layer, Norm
from ...models.network.linear import Linear, read
from ...models.parallel.layout import Layout
from ..experts import Changes
from .units import Kind, Weights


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
    for path in probes.keys() - set(EXPERT_MATRICES):
        *names, name = path.split(".")
        module: Any = functools.reduce(getattr, names, layer)
        parameter, probe = getattr(module, name), probes[path]
        if isinstance(module, Norm):
            module.bind((read(parameter) + probe)[None], 0)
        elif isinstance(module, Linear) and name == "weight":
            module.adapter = functools.partial(change, probe)
        else:
            parameter.set_value(read(parameter) + probe.astype(read(parameter).dtype))
    if layer.moe:
        layer.moe.adapter = lambda _: Changes(matrices=tuple(probes[path] for path in EXPERT_MATRICES))
