"""The modules of one decoder layer.

A module is built with described parameters, which the loader makes real. Those of a layer have a leading axis over the
layers of its stack, which the decoder takes away before it calls the module. On a mesh, a module computes with one
device's heads and share of each width, and a matrix whose inputs are cut sums its output over the devices.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from ...kernels.numerics import Activation, activate
from ..architecture import Architecture, Axis, LayerSpec, Mixer, MoeSpec
from .linear import Declare, Linear, read


class Routing(NamedTuple):
    expert_ids: jax.Array  # [T, K], best first.
    gates: jax.Array  # [T, K] float32 weights of their outputs.
    logits: jax.Array  # [T, E] float32.


class Site(NamedTuple):
    """A layer's index among those with its mixer, and among those with experts."""

    mixer: jax.Array
    experts: jax.Array


class Runtime[S](Protocol):
    """The two computations whose memory differs between serving and training. `S` is threaded through the layers."""

    def mix(self, state: S, mixer: Mixer, layer: jax.Array, inputs: Any) -> tuple[jax.Array, S]:
        """`Mixer.serve` or `Mixer.train`."""
        ...

    def mix_experts(
        self, state: S, layer: jax.Array, x: jax.Array, routing: Routing, adapter: Any
    ) -> tuple[jax.Array, S]:
        """Dispatches `x` [T, H], computes its experts and combines them."""
        ...


def normalise(x: jax.Array, epsilon: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


class Norm(nnx.Module):
    def __init__(self, declare: Declare, size: int, epsilon: float) -> None:
        self.weight = declare(size)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return (normalise(x, self.epsilon) * read(self.weight)).astype(x.dtype)


class Mlp(nnx.Module):
    def __init__(self, declare: Declare, hidden: int, width: int, activation: Activation) -> None:
        outer, inner = Axis("hidden", hidden), Axis("width", width)
        self.gate_proj = Linear(declare, outer, inner)
        self.up_proj = Linear(declare, outer, inner)
        self.down_proj = Linear(declare, inner, outer)
        self.activation: Activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        inner = activate(self.gate_proj.unrounded(x), self.activation) * self.up_proj.unrounded(x)
        return self.down_proj(inner.astype(x.dtype))


class Moe(nnx.Module):
    """The router. The experts' weights are in an `ExpertStore`, which the runtime holds."""

    def __init__(self, declare: Declare, hidden: int, spec: MoeSpec, epsilon: float) -> None:
        self.router = Linear(declare, Axis("hidden", hidden), Axis(None, spec.experts))
        for name, size in spec.router.vectors(hidden, spec.experts).items():
            setattr(self, name, declare(size))
        self.adapter: Any = nnx.data(None)  # Handed to the runtime with the experts' input.
        self.spec, self.epsilon = spec, epsilon

    def route(self, residual: jax.Array, normed: jax.Array) -> Routing:
        router, own = self.spec.router, lambda name: read(getattr(self, name))
        logits = self.router.unrounded(router.input(own, residual, normed, self.epsilon))
        return Routing(*router.choose(own, logits, self.spec.top_k), logits)


class Layer(nnx.Module):
    """A mixer, then a dense MLP, experts, or both side by side. Adapters know any mixer's module as `attention`."""

    def __init__(self, declare: Declare, architecture: Architecture, spec: LayerSpec) -> None:
        hidden, epsilon, sandwich = architecture.hidden, architecture.norm_epsilon, architecture.sandwich_norms
        moe = architecture.moe if spec.has_experts else None

        def norm(present: object = True) -> Norm | None:
            return Norm(declare, hidden, epsilon) if present else None

        self.attention_norm = norm()
        self.attention = spec.mixer.build(declare, Axis("hidden", hidden), epsilon)
        self.attention_out_norm = norm(sandwich)
        self.mlp_norm = norm(spec.mlp_width)
        self.mlp = Mlp(declare, hidden, spec.mlp_width, architecture.activation) if spec.mlp_width else None
        self.mlp_out_norm = norm(sandwich and spec.mlp_width and moe)
        self.moe_norm = norm(moe)
        self.moe = Moe(declare, hidden, moe, epsilon) if moe else None
        self.moe_out_norm = norm(sandwich and spec.mlp_width and moe)
        self.ffn_out_norm = norm(sandwich)
        self.output_scale = declare(1) if sandwich else None
        self.mixer, self.residual_scale = spec.mixer, architecture.residual_scale

    def __call__[S](self, x: jax.Array, encoded: Any, runtime: Runtime[S], state: S, site: Site) -> tuple[jax.Array, S]:
        attended, state = self.attention(apply(self.attention_norm, x), encoded, runtime, state, site.mixer)
        x = self._add(x, apply(self.attention_out_norm, attended))
        branches = []
        if self.mlp is not None:
            branches.append(apply(self.mlp_out_norm, self.mlp(apply(self.mlp_norm, x))))
        if self.moe is not None:
            normed = apply(self.moe_norm, x)
            mixed, state = runtime.mix_experts(state, site.experts, normed, self.moe.route(x, normed), self.moe.adapter)
            branches.append(apply(self.moe_out_norm, mixed))
        x = self._add(x, apply(self.ffn_out_norm, sum(branches[1:], branches[0])))
        return x if self.output_scale is None else x * read(self.output_scale), state

    def _add(self, x: jax.Array, branch: jax.Array) -> jax.Array:
        return (x + branch.astype(jnp.float32) * self.residual_scale).astype(x.dtype)


def apply(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)
