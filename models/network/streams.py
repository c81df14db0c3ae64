"""Layers whose residual is several streams side by side, with gates in the place of their norms."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..architecture import Architecture, LayerSpec
from .layers import Context, Layer, Norm, Runtime, Site, norm_streams
from .linear import Declare, Linear
from .ngrams import Ngrams


class StreamGate(nnx.Module):
    """Mixes the streams into a branch's input. If it `injects`, it also says how much of the output each one takes."""

    def __init__(self, declare: Declare, architecture: Architecture, injects: bool = True) -> None:
        streams = architecture.streams
        assert streams is not None
        matrices = streams.matrices(architecture.hidden)
        self.scale = declare(architecture.residual)
        self.down, self.up = Linear(declare, *matrices["down"]), Linear(declare, *matrices["up"])
        self.inject = Linear(declare, *matrices["inject"]) if injects else None
        for small in [self.inject] if self.inject else [self.down, self.up]:
            small.weight.set_metadata(never_coded=True)
        self.count, self.epsilon, self.offset = streams.number, architecture.norm_epsilon, architecture.norm_offset

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """[T, H] and [T, streams], from `x` [T, streams * H]."""
        normed = norm_streams(x, self.scale, self.count, self.epsilon, self.offset).reshape(x.shape).astype(x.dtype)
        low = jax.nn.silu(self.down.unrounded(normed) / self.count).astype(x.dtype)
        gated = jnp.split(jax.nn.sigmoid(self.up.unrounded(low)) * normed, self.count, 1)
        mixed = (sum(gated[1:], gated[0]) / self.count).astype(x.dtype)  # A CPU is slow at a mean over a middle axis.
        return mixed, 2 * jax.nn.sigmoid(self.inject.unrounded(normed) / self.count) if self.inject else None


class FinalGate(StreamGate):
    """An `Ending` that carries the streams apart, and joins them for the head."""

    def __init__(self, declare: Declare, architecture: Architecture) -> None:
        super().__init__(declare, architecture, injects=False)

    def carried(self, x: jax.Array) -> jax.Array:
        return x

    def hidden(self, carried: jax.Array) -> jax.Array:
        return self(carried)[0]


class _NoNorm(Norm):
    def __init__(self) -> None:
        pass

    def __call__(self, x: jax.Array) -> jax.Array:
        return x

    def project(self, x: jax.Array, *linears: Linear, dtype: Any = jnp.float32) -> tuple[jax.Array, list[jax.Array]]:
        return x, [linear.unrounded(x).astype(dtype) for linear in linears]


class StreamLayer(Layer):
    """It has experts and a shared expert, and may begin by adding the embeddings of n-grams."""

    has_norms = False

    def __init__(self, declare: Declare, architecture: Architecture, spec: LayerSpec) -> None:
        super().__init__(declare, architecture, spec)
        self.attention_gate, self.mlp_gate = (StreamGate(declare, architecture) for _ in range(2))
        self.ngrams = Ngrams(declare, architecture, spec.ngrams) if spec.ngrams else None

    def __call__[S](
        self, x: jax.Array, context: Context, runtime: Runtime[S], state: S, site: Site
    ) -> tuple[jax.Array, S]:
        assert self.mlp is not None and self.moe is not None
        if self.ngrams:
            x, state = self.ngrams(x, context.tokens, runtime, state)
        mixed, shares = self.attention_gate(x)
        attended, state = self.attention(mixed, _NoNorm(), context.encoded[self.mixer], runtime, state, site.mixer)
        x = _injected(x, attended, shares)
        mixed, shares = self.mlp_gate(x)
        routed, state = self.moe(mixed, _NoNorm(), runtime, state, site.experts)
        return _injected(x, self.mlp(mixed, _NoNorm()) + routed, shares), state


def _injected(x: jax.Array, branch: jax.Array, shares: Any) -> jax.Array:
    return (x + (shares[..., None] * branch[:, None]).reshape(x.shape)).astype(x.dtype)
