"""The mixer of latent attention: every head's key and value are products of one short vector for each token.

Only that *latent* is cached, with one rotary key for all heads. Serving *absorbs* the expansion instead of applying it:
its keys' half goes into the queries, and its values' half onto the result. Training expands, which is less arithmetic.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ...kernels import flash_attention, paged_attention
from ...kernels.backend import Backend
from ...kernels.linear import by_head
from ...kernels.norms import rotate
from ...kernels.numerics import einsum
from ...kernels.paged_attention.sequences import Sequences
from ..architecture import Axis, MixerCost
from ..state import Pages
from .layers import Norm, Runtime
from .linear import Declare, Linear, LowRank
from .rope import Rope, rotation

_NORM_EPSILON = 1e-6  # In transformers, whatever the config has for the other norms.
_ROTARY_IN_KERNELS = 64


class Latents(NamedTuple):
    queries: jax.Array  # [T, Q, plain size]
    rotary_queries: jax.Array  # [T, Q, rotary size]
    latents: jax.Array  # [T, 1, rank]
    rotary_keys: jax.Array  # [T, 1, rotary size]
    expansion: Linear  # From a latent to each head's plain key and its value.


@dataclasses.dataclass(frozen=True)
class LatentSpec:
    """A `Mixer` whose inputs are `Latents`."""

    heads: int
    rank: int  # Of a latent.
    query_rank: int | None  # If the queries pass through a short vector too.
    plain_size: int  # Of a key, before its rotary part.
    value_size: int
    scale: float
    rope: Rope
    interleaved: bool = True  # RoPE's pairs are neighbours.
    bias: bool = False  # Of the matrices that read or write the hidden states, but for an unshortened query's.

    @property
    def rotary_size(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def expanded_size(self) -> int:
        """Of a head in training, where the narrower of key and value is padded."""
        return max(self.plain_size + self.rotary_size, self.value_size)

    @property
    def state(self) -> Pages:
        return Pages(1, self.rank + self.rotary_size, None)

    def cost(self, training: bool) -> MixerCost:
        key, value = (
            (self.plain_size + self.rotary_size, self.value_size) if training else (self.state.width, self.rank)
        )
        pair, read = self.heads * (key + value), self.heads * (key + value) if training else key
        tasks = self.heads if training else 1
        return MixerCost(self.heads * self.expanded_size, 3 * pair, 2 * pair, read, tasks, self.heads // tasks, None)

    def matrices(self, hidden: Axis) -> dict[str, tuple[Axis, Axis]]:
        def by_head(size: int) -> Axis:
            return Axis("heads", self.heads * size, size)

        queries, short = by_head(self.plain_size + self.rotary_size), Axis(None, self.query_rank or 0)
        return (
            {"q_a_proj": (hidden, short), "q_b_proj": (short, queries)} if short.size else {"q_proj": (hidden, queries)}
        ) | {
            "kv_a_proj_with_mqa": (hidden, Axis(None, self.state.width)),
            "kv_b_proj": (Axis(None, self.rank), by_head(self.plain_size + self.value_size)),
            "o_proj": (by_head(self.value_size), hidden),
        }

    def build(self, declare: Declare, hidden: Axis, epsilon: float) -> "LatentAttention":
        return LatentAttention(declare, hidden, self)

    def encode(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        return rotation(self.rope, positions)

    def arrange(self, sequences: Sequences, tokens: int, backend: Backend) -> Sequences:
        return sequences

    def serve(self, inputs: Any, cache: jax.Array, layer: jax.Array, arranged: Any, backend: Backend) -> Any:
        queries, rotary_queries, latents, rotary_keys, expansion = inputs
        keys, values = (
            _Expansion(expansion, self, range(self.plain_size)),
            _Expansion(expansion, self, range(self.plain_size, self.plain_size + self.value_size)),
        )
        cache = paged_attention.write_kv(cache, layer, [jnp.concatenate([latents, rotary_keys], -1)], arranged)
        absorbed = jnp.concatenate([keys.absorb(queries), rotary_queries], -1)
        options = {"scale": self.scale, "window": None, "latent": self.rank}
        return values.apply(
            paged_attention.paged_attention(absorbed, cache, layer, arranged, backend=backend, **options)
        ), cache

    def train(self, inputs: Any, segments: jax.Array, backend: Backend) -> jax.Array:
        queries, rotary_queries, latents, rotary_keys, expansion = inputs
        keys, v = jnp.split(expansion(latents[:, 0]).reshape(*queries.shape[:2], -1), [self.plain_size], -1)
        q = jnp.concatenate([queries, rotary_queries], -1)
        k = jnp.concatenate([keys, jnp.broadcast_to(rotary_keys, rotary_queries.shape)], -1)
        q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, self.expanded_size - x.shape[2]))) for x in (q, k, v))
        out = flash_attention.flash_attention(q, k, v, segments, scale=self.scale, window=None, backend=backend)
        return out[..., : self.value_size]

    def kernel(self, training: bool) -> tuple[str, tuple[Any, ...]]:
        if training:
            return "flash_attention", (self.heads, self.heads, self.expanded_size, None)
        return "paged_attention", (self.heads, self.rank, self.rotary_size)

    def unsupported(self, dtype: DTypeLike, backend: Backend, training: bool) -> str | None:
        if training:
            return flash_attention.unsupported(self.heads, self.heads, self.expanded_size, dtype, backend)
        if self.rotary_size != _ROTARY_IN_KERNELS and backend.has_kernel("paged_attention"):
            return f"a latent's rotary key has {self.rotary_size} values, not {_ROTARY_IN_KERNELS}"
        return paged_attention.unsupported(self.heads, 1, self.rank, dtype, backend)

    def why_indivisible(self, tensor: int) -> str | None:
        return (
            f"tensor={tensor} does not divide the model's {self.heads} attention heads" if self.heads % tensor else None
        )

    def part(self, size: Callable[[str, int], int]) -> Self:
        """Every device keeps all the latents."""
        return dataclasses.replace(self, heads=size("heads", self.heads))


class _Expansion:
    """The `outputs` of each head that are its key, or its value. A served adapter's factors are absorbed as well."""

    def __init__(self, linear: Linear, spec: LatentSpec, outputs: range) -> None:
        self._linear, self._outputs, size = linear, outputs, spec.plain_size + spec.value_size
        self._own = lambda b: b.reshape(len(b), -1, size)[..., outputs.start : outputs.stop]

    def absorb(self, queries: jax.Array) -> jax.Array:
        """[T, Q, outputs] to [T, Q, rank]."""
        added = LowRank(
            lambda x, _, b: einsum("tqo,rqo->tqr", x, self._own(b)), lambda low, a, _: einsum("tqr,rc->tqc", low, a)
        )
        return self._product(queries, added, back=True)

    def apply(self, latents: jax.Array) -> jax.Array:
        """[T, Q, rank] to [T, Q, outputs]."""
        added = LowRank(
            lambda x, a, _: einsum("tqc,rc->tqr", x, a), lambda low, _, b: einsum("tqr,rqo->tqo", low, self._own(b))
        )
        return self._product(latents, added, back=False)

    def _product(self, x: jax.Array, added: LowRank, back: bool) -> jax.Array:
        out, adapter = by_head(x, self._linear.matrix, self._outputs, back, self._linear.backend), self._linear.adapter
        return (out if adapter is None else out + adapter.each(added, x)).astype(x.dtype)


class LatentAttention(nnx.Module):
    """Its modules have transformers' names."""

    def __init__(self, declare: Declare, hidden: Axis, spec: LatentSpec) -> None:
        biased = ("q_a_proj", "kv_a_proj_with_mqa", "o_proj") if spec.bias else ()
        own = {name: Linear(declare, *axes, name in biased) for name, axes in spec.matrices(hidden).items()}
        self.q_proj, self.q_a_proj, self.q_b_proj = map(own.get, ("q_proj", "q_a_proj", "q_b_proj"))
        self.kv_a_proj_with_mqa, self.kv_b_proj, self.o_proj = (
            own["kv_a_proj_with_mqa"],
            own["kv_b_proj"],
            own["o_proj"],
        )
        self.kv_b_proj.weight.set_metadata(never_coded=True)  # It is read by head, along both of its axes.
        self.q_a_layernorm = Norm(declare, spec.query_rank, _NORM_EPSILON) if spec.query_rank else None
        self.kv_a_layernorm = Norm(declare, spec.rank, _NORM_EPSILON)
        self.spec = spec

    def __call__[S](
        self, x: jax.Array, norm: Norm, encoded: Any, runtime: Runtime[S], state: S, layer: Any
    ) -> tuple[jax.Array, S]:
        spec, first = self.spec, filter(None, (self.q_proj, self.q_a_proj, self.kv_a_proj_with_mqa))
        _, (q, kv) = norm.project(x, *first, dtype=x.dtype)
        if self.q_a_layernorm and self.q_b_proj:
            _, (q,) = self.q_a_layernorm.project(q, self.q_b_proj, dtype=x.dtype)
        queries, rotary_queries = jnp.split(
            q.reshape(len(x), -1, spec.plain_size + spec.rotary_size), [spec.plain_size], -1
        )
        latents, rotary_keys = jnp.split(kv[:, None], [spec.rank], -1)

        def turned(x: jax.Array) -> jax.Array:
            return rotate(jnp.concatenate([x[..., ::2], x[..., 1::2]], -1) if spec.interleaved else x, *encoded)

        inputs = Latents(
            queries, turned(rotary_queries), self.kv_a_layernorm(latents), turned(rotary_keys), self.kv_b_proj
        )
        attended, state = runtime.mix(state, spec, layer, inputs)
        return self.o_proj(attended.reshape(len(x), -1)), state
