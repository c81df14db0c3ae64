"""The mixer of grouped-query attention, over all earlier tokens or a sliding window of them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ...kernels import flash_attention, paged_attention
from ...kernels.backend import Backend
from ...kernels.norms import Heads, RmsNorm
from ...kernels.paged_attention.sequences import Sequences
from ..architecture import Axis, MixerCost
from ..state import Pages
from .layers import Norm, Runtime
from .linear import Declare, Linear, read
from .rope import Rope, rotation


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """A `Mixer` whose inputs are `Heads`, and sinks or None."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    window: int | None = None
    bias: bool = False  # Of queries, keys and values.
    output_bias: bool = False
    qk_norm: bool = False
    v_norm: bool = False  # Without a learnt scale.
    values_from_keys: bool = False  # No value projection: values are the keys before their norm and RoPE.
    sinks: bool = False  # Each head has a learnt score that takes a share of the softmax, and has no value.
    gated: bool = False  # Each query is followed by a gate, whose sigmoid scales the head's output.
    norm_offset: float = 0.0  # As `Architecture`'s, for `qk_norm`.

    @property
    def state(self) -> Pages:
        return Pages(2, self.kv_heads * self.head_size, self.window, self.head_size)

    def cost(self, training: bool) -> MixerCost:
        queries, kv, group = self.heads * self.head_size, 2 * self.state.width, self.heads // self.kv_heads
        return MixerCost(queries, 2 * (queries + kv), 4 * queries, kv, self.kv_heads, group, self.window)

    def matrices(self, hidden: Axis) -> dict[str, tuple[Axis, Axis]]:
        size = self.head_size
        queries, keys = Axis("heads", self.heads * size, size), Axis("kv_heads", self.kv_heads * size, size)
        values = {} if self.values_from_keys else {"v_proj": (hidden, keys)}
        with_gates = Axis("heads", 2 * queries.size, 2 * size) if self.gated else queries
        return {"q_proj": (hidden, with_gates), "k_proj": (hidden, keys), **values, "o_proj": (queries, hidden)}

    def build(self, declare: Declare, hidden: Axis, epsilon: float) -> "Attention":
        return Attention(declare, hidden, self, epsilon)

    def encode(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        return rotation(self.rope, positions)

    def arrange(self, sequences: Sequences, tokens: int, backend: Backend) -> Any:
        return paged_attention.arrange(sequences, (tokens, self.heads, self.head_size), self.kv_heads, backend)

    def serve(self, inputs: Any, cache: jax.Array, layer: jax.Array, arranged: Any, backend: Backend) -> Any:
        options = {"scale": self.scale, "window": self.window, "sinks": inputs[1]}
        return paged_attention.attend_step(inputs[0], cache, layer, arranged, backend=backend, **options)

    def train(self, inputs: Any, segments: jax.Array, backend: Backend) -> jax.Array:
        (q, k, v), options = inputs[0].finished(), {"scale": self.scale, "window": self.window, "sinks": inputs[1]}
        return flash_attention.flash_attention(q, k, v, segments, backend=backend, **options)

    def kernel(self, training: bool) -> tuple[str, tuple[Any, ...]]:
        sizes = self.heads, self.kv_heads, self.head_size, self.window, self.sinks
        return "flash_attention" if training else "paged_attention", sizes

    def unsupported(self, dtype: DTypeLike, backend: Backend, training: bool) -> str | None:
        op = flash_attention if training else paged_attention
        return op.unsupported(self.heads, self.kv_heads, self.head_size, dtype, backend)

    def why_indivisible(self, tensor: int) -> str | None:
        if self.heads % tensor:
            return f"tensor={tensor} does not divide the model's {self.heads} attention heads"
        if self.kv_heads % tensor and tensor % self.kv_heads:
            return f"tensor={tensor} is neither a divisor nor a multiple of the model's {self.kv_heads} KV heads"
        return None

    def part(self, size: Callable[[str, int], int]) -> Self:
        return dataclasses.replace(self, heads=size("heads", self.heads), kv_heads=size("kv_heads", self.kv_heads))


class Attention(nnx.Module):
    def __init__(self, declare: Declare, hidden: Axis, spec: AttentionSpec, epsilon: float) -> None:
        own = {
            name: Linear(declare, *axes, spec.output_bias if name == "o_proj" else spec.bias)
            for name, axes in spec.matrices(hidden).items()
        }
        self.q_proj, self.k_proj, self.o_proj = own["q_proj"], own["k_proj"], own["o_proj"]
        self.v_proj = own.get("v_proj")
        self.q_norm, self.k_norm = (
            Norm(declare, spec.head_size, epsilon, spec.norm_offset) if spec.qk_norm else None for _ in "qk"
        )
        self.sinks = declare(Axis("heads", spec.heads), own_dtype=jnp.float32) if spec.sinks else None
        self.spec, self.epsilon = spec, epsilon

    def __call__[S](
        self, x: jax.Array, norm: Norm, encoded: Any, runtime: Runtime[S], state: S, layer: Any
    ) -> tuple[jax.Array, S]:
        heads, gate = self._heads(x, norm, encoded)
        attended, state = runtime.mix(
            state, self.spec, layer, (heads, None if self.sinks is None else read(self.sinks))
        )
        return self._output(attended, gate), state

    def _heads(self, x: jax.Array, norm: Norm, encoded: Any) -> tuple[Heads, jax.Array | None]:
        """And their gates, if they have any."""
        _, projected = norm.project(x, *filter(None, (self.q_proj, self.k_proj, self.v_proj)), dtype=x.dtype)
        q, k, v = (projected[index].reshape(len(x), -1, self.spec.head_size) for index in (0, 1, -1))
        q, gate = (q[:, ::2], q[:, 1::2]) if self.spec.gated else (q, None)
        norms = (
            *(each and each.op for each in (self.q_norm, self.k_norm)),
            RmsNorm(self.epsilon) if self.spec.v_norm else None,
        )
        return Heads((q, k, v), norms, *encoded), gate

    def _output(self, attended: jax.Array, gate: jax.Array | None) -> jax.Array:
        if gate is not None:
            attended = (attended * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(gate.dtype)
        return self.o_proj(attended.reshape(len(attended), -1))
