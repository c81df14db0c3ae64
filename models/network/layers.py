"""The modules of one decoder layer.

A module is built with described parameters, which the loader makes real. Those of a layer have a leading axis over the
layers of its stack, which the decoder takes away before it calls the module. On a mesh, a module computes with one
device's heads and share of each width, and a matrix whose inputs are cut sums its output over the devices.
"""

from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from flax import nnx

from ...kernels.norms import RmsNorm, normalise, project
from ...kernels.numerics import Activation
from ...kernels.routing import Softmax, choose
from ..architecture import Architecture, Axis, LayerSpec, Mixer, MoeSpec
from .biases import ExpertBiases
from .linear import Declare, Linear, read


class Routing(NamedTuple):
    expert_ids: jax.Array  # [T, K], best first.
    gates: jax.Array  # [T, K] float32 weights of their outputs.
    logits: jax.Array  # [T, E] float32.
    rule: Softmax | None = None  # That gave the first two, so that a kernel can work them out in their place.


class Site(NamedTuple):
    """A layer's index among those with its mixer, and among those with experts."""

    mixer: jax.Array
    experts: jax.Array


class Context(NamedTuple):
    """What all layers know of a step's tokens."""

    tokens: jax.Array  # [T]
    encoded: dict[Mixer, Any]  # Their positions, as each mixer takes them.

    @classmethod
    def of(cls, architecture: Architecture, tokens: jax.Array, positions: jax.Array) -> "Context":
        return cls(tokens, {mixer: mixer.encode(positions) for mixer in architecture.mixers})


class Runtime[S](Protocol):
    """The two computations whose memory differs between serving and training. `S` is threaded through the layers."""

    def mix(self, state: S, mixer: Mixer, layer: jax.Array, inputs: Any) -> tuple[jax.Array, S]:
        """`Mixer.serve` or `Mixer.train`."""
        ...

    def mix_experts(
        self, state: S, layer: jax.Array, x: jax.Array, routing: Routing, adapter: Any, biases: ExpertBiases | None
    ) -> tuple[jax.Array, S]:
        """Dispatches `x` [T, H], computes its experts and combines them."""
        ...


class Norm(nnx.Module):
    def __init__(self, declare: Declare, size: int, epsilon: float, offset: float = 0.0) -> None:
        self.weight = declare(size)
        self.epsilon, self.offset = epsilon, offset

    @classmethod
    def of_hidden(cls, declare: Declare, architecture: Architecture) -> Self:
        return cls(declare, architecture.hidden, architecture.norm_epsilon, architecture.norm_offset)

    def bind(self, stack: jax.Array, index: Any) -> None:
        """Before a call, the decoder says where in the stack of `weight` this layer's scale is."""
        self.op = nnx.data(RmsNorm(self.epsilon, stack, index, self.offset))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.op(x)

    def project(self, x: jax.Array, *linears: Linear, dtype: Any = jnp.float32) -> tuple[jax.Array, list[jax.Array]]:
        """`x` normed, and what each of `linears` makes of that, in `dtype`."""
        product_type = dtype if all(linear.is_bare for linear in linears) else jnp.float32
        normed, products = project(x, self.op, [each.matrix for each in linears], product_type, linears[0].backend)
        return normed, [each.completed(normed, y).astype(dtype) for each, y in zip(linears, products, strict=True)]


class Ending(Protocol):
    """The module between the last layer and the head, in two halves. A drafting layer reads what the first gives."""

    def carried(self, x: jax.Array) -> jax.Array: ...

    def hidden(self, carried: jax.Array) -> jax.Array: ...


class FinalNorm(Norm):
    def carried(self, x: jax.Array) -> jax.Array:
        return self(x)

    def hidden(self, carried: jax.Array) -> jax.Array:
        return carried


def norm_streams(x: jax.Array, scale: nnx.Param, count: int, epsilon: float, offset: float) -> jax.Array:
    """float32 [T, count, H]: each of so many streams, normed by itself."""
    scales = read(scale).astype(jnp.float32).reshape(count, -1) + offset
    return normalise(x.reshape(len(x), count, -1), epsilon) * scales


class Mlp(nnx.Module):
    def __init__(self, declare: Declare, hidden: int, width: int, activation: Activation, gated: bool) -> None:
        outer, inner = Axis("hidden", hidden), Axis("width", width)
        self.gate_proj = Linear(declare, outer, inner)
        self.up_proj = Linear(declare, outer, inner)
        self.down_proj = Linear(declare, inner, outer)
        self.output_gate = Linear(declare, outer, Axis(None, 1)) if gated else None
        if self.output_gate:
            self.output_gate.weight.set_metadata(never_coded=True)
        self.activation = activation

    def __call__(self, x: jax.Array, norm: Norm) -> jax.Array:
        _, (gate, up, *scale) = norm.project(x, *filter(None, (self.gate_proj, self.up_proj, self.output_gate)))
        out = self.down_proj(self.activation(gate, up).astype(x.dtype))
        return (out * jax.nn.sigmoid(scale[0])).astype(x.dtype) if scale else out


class Moe(nnx.Module):
    """The router, and any biases of the experts. Their weights are in an `ExpertStore`, which the runtime holds."""

    def __init__(self, declare: Declare, hidden: int, spec: MoeSpec, epsilon: float) -> None:
        self.router = Linear(declare, Axis("hidden", hidden), Axis(None, spec.experts), spec.biased)
        self.gate_bias, self.up_bias, self.down_bias = (
            declare(spec.experts, size) if spec.biased else None for size in (spec.width, spec.width, hidden)
        )
        for name, size in spec.router.vectors(hidden, spec.experts).items():
            setattr(self, name, declare(size, own_dtype=spec.router.vector_dtype))
        self.adapter: Any = nnx.data(None)  # Handed to the runtime with the experts' input.
        self.spec, self.epsilon = spec, epsilon

    def __call__[S](self, x: jax.Array, norm: Norm, runtime: Runtime[S], state: S, layer: Any) -> tuple[jax.Array, S]:
        normed, routing = self._route(x, norm)
        biases = [read(bias) for bias in (self.gate_bias, self.up_bias, self.down_bias) if bias is not None]
        return runtime.mix_experts(
            state, layer, normed, routing, self.adapter, ExpertBiases(*biases) if biases else None
        )

    def _route(self, x: jax.Array, norm: Norm) -> tuple[jax.Array, Routing]:
        """The experts' input too."""
        router, own = self.spec.router, lambda name: read(getattr(self, name))
        if (its_input := router.input(own, x, self.epsilon)) is None:
            normed, (logits,) = norm.project(x, self.router)
        else:
            normed, logits = norm(x), self.router.unrounded(its_input)
        rule = router.choose(own, logits, self.spec.top_k)
        return normed, Routing(*choose(rule), logits, rule) if isinstance(rule, Softmax) else Routing(*rule, logits)


class Layer(nnx.Module):
    """A mixer, then a dense MLP, experts, or both side by side. Adapters know any mixer's module as `attention`."""

    has_norms = True

    def __init__(self, declare: Declare, architecture: Architecture, spec: LayerSpec) -> None:
        hidden, epsilon, sandwich = architecture.hidden, architecture.norm_epsilon, architecture.sandwich_norms
        moe = architecture.moe if spec.has_experts else None

        def norm(present: object = True) -> Norm | None:
            return Norm.of_hidden(declare, architecture) if present and self.has_norms else None

        self.attention_norm = norm()
        self.attention = spec.mixer.build(declare, Axis("hidden", hidden), epsilon)
        self.attention_out_norm = norm(sandwich)
        self.mlp_norm = norm(spec.mlp_width)
        self.mlp = (
            Mlp(declare, hidden, spec.mlp_width, architecture.activation, spec.gated_mlp) if spec.mlp_width else None
        )
        self.mlp_out_norm = norm(sandwich and spec.mlp_width and moe)
        self.moe_norm = norm(moe and (sandwich or not spec.mlp_width))  # A shared expert has the same input.
        self.moe = Moe(declare, hidden, moe, epsilon) if moe else None
        self.moe_out_norm = norm(sandwich and spec.mlp_width and moe)
        self.ffn_out_norm = norm(sandwich)
        self.output_scale = declare(1) if sandwich else None
        self.drafter: Any = nnx.data(None)  # Of a drafting layer. The decoder builds and calls it.
        self.mixer, self.residual_scale = spec.mixer, architecture.residual_scale

    def __call__[S](
        self, x: jax.Array, context: Context, runtime: Runtime[S], state: S, site: Site
    ) -> tuple[jax.Array, S]:
        attended, state = self.attention(
            x, self.attention_norm, context.encoded[self.mixer], runtime, state, site.mixer
        )
        x = self._add(x, apply(self.attention_out_norm, attended))
        branches = []
        if self.mlp and self.mlp_norm:
            branches.append(apply(self.mlp_out_norm, self.mlp(x, self.mlp_norm)))
        if self.moe and (norm := self.moe_norm or self.mlp_norm):
            mixed, state = self.moe(x, norm, runtime, state, site.experts)
            branches.append(apply(self.moe_out_norm, mixed))
        x = self._add(x, apply(self.ffn_out_norm, sum(branches[1:], branches[0])))
        if self.output_scale is not None:  # transformers does not train it.
            x *= jax.lax.stop_gradient(read(self.output_scale))
        return x, state

    def _add(self, x: jax.Array, branch: jax.Array) -> jax.Array:
        return (x + branch.astype(jnp.float32) * self.residual_scale).astype(x.dtype)


def apply(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)
