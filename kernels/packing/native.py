"""Unpacking on a CPU, a strip to a task."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .. import native
from ..formats.packed.layout import Packed


def unsupported(width: int, hidden: int) -> str | None:
    return native.unsupported(jnp.bfloat16, hidden)


def unpack(packed: Packed, sources: jax.Array, size: jax.Array, dtype: DTypeLike) -> jax.Array:
    out = jax.ShapeDtypeStruct((len(sources), *packed.shape[1:]), dtype)
    return native.call("unpack", (packed.array, sources, size), new=[out])[0]
