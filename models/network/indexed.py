"""The mixer of attention that reads only the tokens which a small indexer selects."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
from jax.typing import DTypeLike

from ...kernels import indexed_attention
from ...kernels.backend import Backend
from ...kernels.indexed_attention.rows import Sizes
from ...kernels.indexed_attention.selection import Index
from ...kernels.indexed_attention.xla import CHUNK_GROUPS
from ...kernels.norms import rotate
from ...kernels.paged_attention.sequences import Sequences
from ..architecture import Axis, MixerCost
from ..state import Pages
from .attention import Attention, AttentionSpec
from .layers import Norm, Runtime
from .linear import Declare, Linear


@dataclasses.dataclass(frozen=True)
class IndexedSpec:
    """A `Mixer` whose inputs are `Heads` and an `Index`. Every device has the whole indexer."""

    attention: AttentionSpec
    heads: int  # Of the indexer's queries.
    head_size: int
    group: int  # As `Sizes` has them.
    budget: int

    @property
    def sizes(self) -> Sizes:
        own = self.attention
        return Sizes(own.heads, own.kv_heads, own.head_size, self.heads, self.head_size, self.group, self.budget)

    @property
    def state(self) -> Pages:
        return Pages(1, 2 * self.attention.state.width + self.head_size, None)

    def cost(self, training: bool) -> MixerCost:
        """A token counts as its share of a group's index key. Training scores every key, and masks most."""
        share, reach = -(-self.head_size // self.group), self.budget * self.group
        indexer = MixerCost(0, 0, 2 * self.heads * share, share, 1, self.heads, None, gathers=reach)
        own = self.attention.cost(training)._replace(gathers=CHUNK_GROUPS * self.group, indexer=indexer)
        return own if training else own._replace(reach=reach)

    def matrices(self, hidden: Axis) -> dict[str, tuple[Axis, Axis]]:
        return self.attention.matrices(hidden) | {"index_proj": (hidden, Axis(None, (self.heads + 1) * self.head_size))}

    def build(self, declare: Declare, hidden: Axis, epsilon: float) -> "IndexedAttention":
        return IndexedAttention(declare, hidden, self, epsilon)

    def encode(self, positions: jax.Array) -> Any:
        """For each token, and for the start of the group that would end there."""
        return self.attention.encode(positions), self.attention.encode(positions - self.group + 1)

    def arrange(self, sequences: Sequences, tokens: int, backend: Backend) -> Sequences:
        return sequences

    def serve(self, inputs: Any, cache: jax.Array, layer: jax.Array, arranged: Any, backend: Backend) -> Any:
        return indexed_attention.step(inputs, cache, layer, arranged, self.sizes, self.attention.scale, backend)

    def train(self, inputs: Any, segments: jax.Array, backend: Backend) -> jax.Array:
        return indexed_attention.over_segments(inputs, segments, self.sizes, self.attention.scale)

    def kernel(self, training: bool) -> tuple[str, tuple[Any, ...]]:
        return "indexed_training" if training else "indexed_attention", self.sizes

    def unsupported(self, dtype: DTypeLike, backend: Backend, training: bool) -> str | None:
        return None if training else indexed_attention.unsupported(self.sizes, dtype, backend)

    def why_indivisible(self, tensor: int) -> str | None:
        return self.attention.why_indivisible(tensor)

    def part(self, size: Callable[[str, int], int]) -> Self:
        return dataclasses.replace(self, attention=self.attention.part(size))


class IndexedAttention(Attention):
    def __init__(self, declare: Declare, hidden: Axis, spec: IndexedSpec, epsilon: float) -> None:
        super().__init__(declare, hidden, spec.attention, epsilon)
        self.index_proj = Linear(declare, *spec.matrices(hidden)["index_proj"])
        self.index_q_norm, self.index_k_norm = (
            Norm(declare, spec.head_size, epsilon, self.spec.norm_offset) for _ in "qk"
        )
        for module in (self.index_proj, self.index_q_norm, self.index_k_norm):
            module.weight.set_metadata(has_gradient=False)  # They only choose among the tokens.
        self.indexed = spec

    def __call__[S](
        self, x: jax.Array, norm: Norm, encoded: Any, runtime: Runtime[S], state: S, layer: Any
    ) -> tuple[jax.Array, S]:
        spec, (own, of_group) = self.indexed, encoded
        projected = norm.project(x, self.index_proj, dtype=x.dtype)[1][0].reshape(len(x), -1, spec.head_size)
        queries = rotate(self.index_q_norm(projected[:, :-1]), *own)
        index = Index(queries, projected[:, -1], self.index_k_norm.op, of_group)
        heads, gate = self._heads(x, norm, own)
        attended, state = runtime.mix(state, spec, layer, (heads, index))
        return self._output(attended, gate), state
