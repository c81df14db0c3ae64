"""The cache as a matrix with a row for each token, and the queries that read it."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from ..numerics import from_storage


class Sizes(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    index_heads: int
    index_size: int
    group: int  # Its tokens.
    budget: int  # The most whole groups that a query reads.

    @property
    def of_kv(self) -> slice:
        """The columns of a token's keys, and then of its values."""
        return slice(0, 2 * self.kv_heads * self.head_size)

    @property
    def of_index(self) -> slice:
        return slice(self.of_kv.stop, self.of_kv.stop + self.index_size)


class Queries(NamedTuple):
    """All are normed and rotated."""

    heads: jax.Array  # [T, heads, head size]
    index_heads: jax.Array  # [T, index heads, index size]
    owners: jax.Array  # [T] as `locate_tokens` gives them, and the next.
    positions: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    values: jax.Array  # [L * N * P, W]
    pages: jax.Array  # [R, pages] the first row of each page of a sequence, in one layer.
    page_tokens: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, cache: jax.Array, layer: jax.Array, page_table: jax.Array) -> Self:
        _, pages, _, page_tokens, width = cache.shape
        return cls(cache.reshape(-1, width), (layer * pages + page_table) * page_tokens, page_tokens)

    def find(self, owners: jax.Array, positions: jax.Array) -> jax.Array:
        """The rows of `positions` [queries, n]."""
        pages = self.pages.at[owners[:, None], positions // self.page_tokens].get(mode="clip")
        return pages + positions % self.page_tokens

    def read(self, owners: jax.Array, positions: jax.Array, columns: slice) -> jax.Array:
        """float32 [queries, n, columns] from `positions` [queries, n]."""
        rows = self.find(owners, positions)
        starts = jnp.stack([rows, jnp.full_like(rows, columns.start)], -1)
        axes = lax.GatherDimensionNumbers(offset_dims=(2,), collapsed_slice_dims=(0,), start_index_map=(0, 1))
        found = lax.gather(self.values, starts, axes, (1, columns.stop - columns.start), mode="clip")
        return from_storage(found).astype(jnp.float32)
