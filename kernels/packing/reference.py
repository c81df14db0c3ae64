"""Unpacking at its plainest: every item, whatever the size."""

import jax
from jax.typing import DTypeLike

from ..formats.packed.decode import decode
from ..formats.packed.layout import Packed
from ..numerics import to_storage


def unpack(packed: Packed, sources: jax.Array, size: jax.Array, dtype: DTypeLike) -> jax.Array:
    return to_storage(jax.vmap(lambda expert: decode(expert, packed.width))(packed.array[sources]), dtype)
