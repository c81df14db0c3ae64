"""Paged attention on a CPU."""

import jax
import numpy as np
from jax.typing import DTypeLike

from .. import native
from .sequences import Sequences

PAGE_SIZE = 16  # A multiple of the widest vector of float32.


def unsupported(heads: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> str | None:
    return native.unsupported(dtype, head_size)


def paged_attention(
    q: jax.Array, cache: jax.Array, layer: jax.Array, sequences: Sequences, *, scale: float, window: int | None
) -> jax.Array:
    out, attributes = (
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        {"scale": np.float32(scale), "window": np.int64(window or 0)},
    )
    name = "fp8_paged_attention" if cache.dtype.itemsize == 1 else "paged_attention"
    return native.call(name, (q, cache, layer, *sequences), (), [out], **attributes)[0]
