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
from ..architecture import Architecture, AttentionSpec, LayerSpec, MoeSpec
from ..parallel.layout import Axis, head_axes
from .linear import Declare, Linear, read
from .rope import rotate


class Routing(NamedTuple):
    expert_ids: jax.Array  # [T, K], best first.
    gates: jax.Array  # [T, K] float32 weights of their outputs.
    logits: jax.Array  # [T, E] float32.


class Site(NamedTuple):
    """A layer's index among those with its kind of attention, and among those with experts."""

    attention: jax.Array
    experts: jax.Array


class Runtime[S](Protocol):
    """The two computations whose memory differs between serving and training. `S` is threaded through the layers."""

    def attend(
        self, state: S, kind: AttentionSpec, layer: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array
    ) -> tuple[jax.Array, S]:
        """[T, Q, D] from queries [T, Q, D] and this step's keys and values [T, G, D]."""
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


class Attention(nnx.Module):
    def __init__(self, declare: Declare, hidden: int, spec: AttentionSpec, epsilon: float) -> None:
        outer, (queries, keys) = Axis("hidden", hidden), head_axes(spec)
        self.q_proj = Linear(declare, outer, queries, spec.bias)
        self.k_proj = Linear(declare, outer, keys, spec.bias)
        self.v_proj = None if spec.values_from_keys else Linear(declare, outer, keys, spec.bias)
        self.o_proj = Linear(declare, queries, outer, spec.bias)
        self.q_norm = Norm(declare, spec.head_size, epsilon) if spec.qk_norm else None
        self.k_norm = Norm(declare, spec.head_size, epsilon) if spec.qk_norm else None
        self.spec = spec
        self.epsilon = epsilon

    def __call__[S](
        self, x: jax.Array, rotation: tuple[jax.Array, jax.Array], runtime: Runtime[S], state: S, layer: jax.Array
    ) -> tuple[jax.Array, S]:
        heads = (len(x), -1, self.spec.head_size)
        q, k = self.q_proj(x).reshape(heads), self.k_proj(x).reshape(heads)
        v = k if self.v_proj is None else self.v_proj(x).reshape(heads)
        if self.spec.v_norm:
            v = normalise(v, self.epsilon).astype(v.dtype)
        q, k = rotate(_apply(self.q_norm, q), *rotation), rotate(_apply(self.k_norm, k), *rotation)
        attended, state = runtime.attend(state, self.spec, layer, q, k, v)
        return self.o_proj(attended.reshape(len(x), -1)), state


class Moe(nnx.Module):
    """The router. The experts' weights are in an `ExpertStore`, which the runtime holds."""

    def __init__(self, declare: Declare, hidden: int, spec: MoeSpec, epsilon: float) -> None:
        self.router = Linear(declare, Axis("hidden", hidden), Axis(None, spec.experts))
        self.input_scale = declare(hidden) if spec.scaled_router else None
        self.expert_scale = declare(spec.experts) if spec.scaled_router else None
        self.adapter: Any = nnx.data(None)  # Handed to the runtime with the experts' input.
        self.spec = spec
        self.epsilon = epsilon

    def route(self, residual: jax.Array, normed: jax.Array) -> Routing:
        x = normed
        if self.input_scale is not None:
            x = (normalise(residual, self.epsilon) * read(self.input_scale) * x.shape[-1] ** -0.5).astype(x.dtype)
        logits = self.router.unrounded(x)
        best, expert_ids = jax.lax.top_k(logits, self.spec.top_k)
        gates = jnp.exp(best - jax.nn.logsumexp(best if self.spec.renormalise else logits, -1, keepdims=True))
        if self.expert_scale is not None:
            gates *= read(self.expert_scale)[expert_ids]
        return Routing(expert_ids, gates, logits)


class Layer(nnx.Module):
    """Attention, then a dense MLP, experts, or both side by side."""

    def __init__(self, declare: Declare, architecture: Architecture, spec: LayerSpec) -> None:
        hidden, epsilon, sandwich = architecture.hidden, architecture.norm_epsilon, architecture.sandwich_norms
        moe = architecture.moe if spec.has_experts else None

        def norm(present: object = True) -> Norm | None:
            return Norm(declare, hidden, epsilon) if present else None

        self.attention_norm = norm()
        self.attention = Attention(declare, hidden, spec.attention, epsilon)
        self.attention_out_norm = norm(sandwich)
        self.mlp_norm = norm(spec.mlp_width)
        self.mlp = Mlp(declare, hidden, spec.mlp_width, architecture.activation) if spec.mlp_width else None
        self.mlp_out_norm = norm(sandwich and spec.mlp_width and moe)
        self.moe_norm = norm(moe)
        self.moe = Moe(declare, hidden, moe, epsilon) if moe else None
        self.moe_out_norm = norm(sandwich and spec.mlp_width and moe)
        self.ffn_out_norm = norm(sandwich)
        self.output_scale = declare(1) if sandwich else None
        self.residual_scale = architecture.residual_scale

    def __call__[S](
        self, x: jax.Array, rotation: tuple[jax.Array, jax.Array], runtime: Runtime[S], state: S, site: Site
    ) -> tuple[jax.Array, S]:
        attended, state = self.attention(_apply(self.attention_norm, x), rotation, runtime, state, site.attention)
        x = self._add(x, _apply(self.attention_out_norm, attended))
        branches = []
        if self.mlp is not None:
            branches.append(_apply(self.mlp_out_norm, self.mlp(_apply(self.mlp_norm, x))))
        if self.moe is not None:
            normed = _apply(self.moe_norm, x)
            mixed, state = runtime.mix_experts(state, site.experts, normed, self.moe.route(x, normed), self.moe.adapter)
            branches.append(_apply(self.moe_out_norm, mixed))
        x = self._add(x, _apply(self.ffn_out_norm, sum(branches[1:], branches[0])))
        return x if self.output_scale is None else x * read(self.output_scale), state

    def _add(self, x: jax.Array, branch: jax.Array) -> jax.Array:
        return (x + branch.astype(jnp.float32) * self.residual_scale).astype(x.dtype)


def _apply(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)
