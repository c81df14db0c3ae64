"""Embeddings of the n-grams that end at each token, which are added to every stream. Their table stays on disk."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from ...common import checksums
from ...kernels import recall
from ...kernels.backend import Backend
from ...kernels.native.host_call import host_call
from ...kernels.paged_attention.sequences import Sequences
from ..architecture import Architecture, Axis, MixerCost, NgramSpec
from ..state import Blocks
from .layers import Runtime, norm_streams
from .linear import Declare, Linear, read

type LookUp = Callable[[np.ndarray], np.ndarray]  # From tokens [T, n], the latest first, to float32 [T, width].


@dataclasses.dataclass(frozen=True)
class RecallSpec:
    """A `Mixer` that gives each token its input at so many tokens before. It has no module of its own."""

    layer: int  # The only one that has it.
    distances: tuple[int, ...]
    width: int

    @property
    def state(self) -> Blocks:
        return Blocks((1, max(self.distances), self.width))

    def cost(self, training: bool) -> MixerCost:
        rows = len(self.distances) + 1
        return MixerCost(
            self.width, rows * self.width, 2 * rows * self.width, 0, 1, 1, 1, 4 * max(self.distances) * self.width
        )

    def matrices(self, hidden: Axis) -> dict[str, tuple[Axis, Axis]]:
        return {}

    def build(self, declare: Declare, hidden: Axis, epsilon: float) -> None:
        return None

    def encode(self, positions: jax.Array) -> None:
        return None

    def arrange(self, sequences: Sequences, tokens: int, backend: Backend) -> Sequences:
        return sequences

    def serve(self, inputs: Any, cache: jax.Array, layer: jax.Array, arranged: Any, backend: Backend) -> Any:
        return recall.step(inputs, cache, layer, arranged, self.distances)

    def train(self, inputs: Any, segments: jax.Array, backend: Backend) -> jax.Array:
        return recall.over_segments(inputs, segments, self.distances)

    def kernel(self, training: bool) -> tuple[str, tuple[Any, ...]]:
        return "recall", ()

    def unsupported(self, dtype: DTypeLike, backend: Backend, training: bool) -> None:
        return None

    def why_indivisible(self, tensor: int) -> None:
        return None

    def part(self, size: Callable[[str, int], int]) -> Self:
        return self


class Ngrams(nnx.Module):
    """An embedding gives one value, and a key for each stream that gates it. A short convolution follows."""

    def __init__(self, declare: Declare, architecture: Architecture, spec: NgramSpec) -> None:
        wide = architecture.residual
        self.key_proj, self.value_proj = (Linear(declare, *axes) for axes in spec.matrices(architecture).values())
        self.key_scale, self.query_scale, self.convolution_scale = (declare(wide) for _ in range(3))
        self.convolution = declare(wide, spec.taps)
        self.convolution.set_metadata(never_coded=True)
        self.look_up: LookUp = _not_loaded
        self.spec, self.hidden = spec, architecture.hidden
        self.epsilon, self.offset = architecture.norm_epsilon, architecture.norm_offset

    def __call__[S](self, x: jax.Array, tokens: jax.Array, runtime: Runtime[S], state: S) -> tuple[jax.Array, S]:
        def normed(values: jax.Array, scale: nnx.Param) -> jax.Array:
            return norm_streams(values, scale, x.shape[1] // self.hidden, self.epsilon, self.offset)

        # Before a sequence's start, a recall gives zeros, which thus stand for the end token.
        end, first = self.spec.end_token, jnp.int32(0)
        earlier, state = runtime.mix(state, self.spec.earlier_tokens, first, tokens[:, None] - end)
        embedded = self._embedded(jnp.hstack([tokens[:, None], earlier[..., 0] + end])).astype(x.dtype)
        match = (normed(self.key_proj.unrounded(embedded), self.key_scale) * normed(x, self.query_scale)).sum(-1)
        gate = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt((abs(match) * self.hidden**-0.5).clip(1e-6)))
        values = gate[..., None] * self.value_proj.unrounded(embedded)[:, None]
        own = normed(values, self.convolution_scale).reshape(x.shape).astype(x.dtype)
        earlier, state = runtime.mix(state, self.spec.earlier_values, first, own)
        convolved = (jnp.hstack([earlier, own[:, None]]) * read(self.convolution).T.astype(jnp.float32)).sum(1)
        return (x + values.reshape(x.shape) + jax.nn.silu(convolved)).astype(x.dtype), state

    def sample_checksum(self, vocabulary: int) -> str:
        """Of a few thousand rows of the table, which is too large to read whole."""
        ngrams = np.random.default_rng(0).integers(vocabulary, size=(256, self.spec.length))
        return checksums.of_array(self.look_up(ngrams))

    def _embedded(self, ngrams: jax.Array) -> jax.Array:
        """The step waits for the host here."""
        look_up, like = self.look_up, jax.ShapeDtypeStruct((len(ngrams), self.spec.width), np.float32)
        if self.key_proj.backend.platform != "cpu":
            return jax.pure_callback(lambda given: look_up(np.asarray(given)), like, ngrams)
        return host_call(_embed, look_up, like, ngrams)


def ngrams_in(decoder: nnx.Module) -> list[Ngrams]:
    return [node for _, node in nnx.iter_graph(decoder) if isinstance(node, Ngrams)]


def _not_loaded(_: np.ndarray) -> np.ndarray:
    raise RuntimeError("A model that is only described has no n-gram table. It can be compiled, but not run")


def _embed(look_up: LookUp, out: np.ndarray, ngrams: np.ndarray) -> None:
    out[:] = look_up(ngrams)
