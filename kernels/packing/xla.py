"""Unpacking as an XLA loop over experts."""

import jax
from jax import lax
from jax.typing import DTypeLike

from ..formats.packed.decode import decode
from ..formats.packed.layout import Packed
from ..numerics import to_storage


def unpack(packed: Packed, sources: jax.Array, size: jax.Array, dtype: DTypeLike) -> jax.Array:
    def unpack_one(item: jax.Array, out: jax.Array) -> jax.Array:
        expert = lax.dynamic_index_in_dim(packed.array, sources[item], keepdims=False, allow_negative_indices=False)
        expert = to_storage(decode(expert, packed.width), dtype)
        return lax.dynamic_update_index_in_dim(out, expert, item, 0, allow_negative_indices=False)

    return lax.fori_loop(0, size, unpack_one, lax.empty((len(sources), *packed.shape[1:]), dtype))
