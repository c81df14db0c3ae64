"""The mixer of Gated DeltaNet, which keeps a state of one size however long a sequence grows."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from ...kernels import delta_rule, delta_training
from ...kernels.backend import Backend
from ...kernels.delta_rule.chunks import LONGEST_CHUNK
from ...kernels.delta_rule.inputs import Inputs, Sizes
from ...kernels.norms import normalise
from ...kernels.paged_attention.sequences import Sequences
from ..architecture import Axis, MixerCost
from ..state import Blocks
from .layers import Norm, Runtime
from .linear import Declare, Linear, read


@dataclasses.dataclass(frozen=True)
class DeltaSpec:
    """A `Mixer` whose inputs are the delta rule's, and the sizes of the device's share."""

    sizes: Sizes
    sigmoid_gate: bool = False  # Of its output. Otherwise that is a SiLU.

    @property
    def state(self) -> Blocks:
        return Blocks(self.sizes.block_shape)

    def cost(self, training: bool) -> MixerCost:
        sizes, block_bytes = self.sizes, 4 * math.prod(self.sizes.block_shape)
        flops, traffic = 8 * math.prod(sizes.state_shape), 2 * sizes.channels + 5 * sizes.sections[2]
        return MixerCost(sizes.channels, traffic, flops, 0, sizes.value_heads, LONGEST_CHUNK, 1, block_bytes)

    def matrices(self, hidden: Axis) -> dict[str, tuple[Axis, Axis]]:
        sizes = self.sizes
        channels, values, gates = (
            Axis("heads", size, size // sizes.key_heads)
            for size in (sizes.channels, sizes.sections[2], sizes.value_heads)
        )
        outputs = {"in_proj_qkv": channels, "in_proj_z": values, "in_proj_b": gates, "in_proj_a": gates}
        return {name: (hidden, axis) for name, axis in outputs.items()} | {"out_proj": (values, hidden)}

    def build(self, declare: Declare, hidden: Axis, epsilon: float) -> "DeltaNet":
        return DeltaNet(declare, hidden, self, epsilon)

    def encode(self, positions: jax.Array) -> None:
        return None

    def arrange(self, sequences: Sequences, tokens: int, backend: Backend) -> Any:
        return delta_rule.arrange(sequences, tokens, backend)

    def serve(self, inputs: Any, cache: jax.Array, layer: jax.Array, arranged: Any, backend: Backend) -> Any:
        return delta_rule.step(inputs[0], cache, layer, arranged, inputs[1], backend)

    def train(self, inputs: Any, segments: jax.Array, backend: Backend) -> jax.Array:
        return delta_training.over_segments(inputs[0], segments, inputs[1], backend)

    def kernel(self, training: bool) -> tuple[str, tuple[Any, ...]]:
        return "delta_training" if training else "delta_rule", self.sizes

    def unsupported(self, dtype: DTypeLike, backend: Backend, training: bool) -> str | None:
        return (delta_training if training else delta_rule).unsupported(self.sizes, dtype, backend)

    def why_indivisible(self, tensor: int) -> str | None:
        heads = self.sizes.key_heads
        return f"tensor={tensor} does not divide the model's {heads} recurrent key heads" if heads % tensor else None

    def part(self, size: Callable[[str, int], int]) -> Self:
        keys, values = (size("heads", heads) for heads in self.sizes[:2])
        return dataclasses.replace(self, sizes=self.sizes._replace(key_heads=keys, value_heads=values))


class DeltaNet(nnx.Module):
    def __init__(self, declare: Declare, hidden: Axis, spec: DeltaSpec, epsilon: float) -> None:
        matrices, sizes = spec.matrices(hidden), spec.sizes
        self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a, self.out_proj = (
            Linear(declare, *axes) for axes in matrices.values()
        )
        self.convolution = declare(sizes.channels, sizes.taps)
        self.log_rate, self.rate_bias = (declare(matrices["in_proj_a"][1], own_dtype=jnp.float32) for _ in range(2))
        self.output_scale = declare(sizes.value_size, own_dtype=jnp.float32)
        for small in (self.convolution, self.in_proj_b.weight, self.in_proj_a.weight):
            small.set_metadata(never_coded=True)
        self.spec, self.epsilon = spec, epsilon

    def __call__[S](
        self, x: jax.Array, norm: Norm, encoded: None, runtime: Runtime[S], state: S, layer: Any
    ) -> tuple[jax.Array, S]:
        _, (channels, gate, b, a) = norm.project(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        channels, weights, parts = channels.astype(x.dtype), read(self.convolution).T.astype(jnp.float32), 1
        if axis := self.out_proj.summed_over:  # A device's rows of that matrix are not those of its heads.
            whole, parts = lax.all_gather(channels, axis, axis=1, tiled=True), lax.axis_size(axis)
            channels, weights = (_own_heads(each, self.spec.sizes, axis) for each in (whole, weights))
        log_decay = -jnp.exp(read(self.log_rate)) * jax.nn.softplus(a + read(self.rate_bias))
        sizes = self.spec.part(lambda _, heads: heads // parts).sizes
        out, state = runtime.mix(
            state, self.spec, layer, (Inputs(channels, weights, log_decay, jax.nn.sigmoid(b)), sizes)
        )
        normed = (normalise(out, self.epsilon) * read(self.output_scale)).reshape(gate.shape)
        activation = jax.nn.sigmoid if self.spec.sigmoid_gate else jax.nn.silu
        return self.out_proj((normed * activation(gate)).astype(x.dtype)), state


def _own_heads(channels: jax.Array, sizes: Sizes, axis: Any) -> jax.Array:
    """This device's part of the queries, the keys and the values."""
    sections = jnp.split(channels, [sizes.sections[0], sum(sizes.sections[:2])], 1)
    return jnp.concatenate([x.reshape(len(x), lax.axis_size(axis), -1)[:, lax.axis_index(axis)] for x in sections], 1)
