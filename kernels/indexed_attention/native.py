"""Indexed attention on a CPU."""

import jax
import numpy as np
from jax.typing import DTypeLike

from .. import native
from .rows import Queries, Rows, Sizes


def unsupported(sizes: Sizes, dtype: DTypeLike) -> str | None:
    return native.unsupported(dtype, sizes.head_size, sizes.index_size)


def attend(queries: Queries, rows: Rows, sizes: Sizes, scale: float) -> jax.Array:
    name = "fp8_indexed_attention" if rows.values.dtype.itemsize == 1 else "indexed_attention"
    counts = {"kv_heads": sizes.kv_heads, "group": sizes.group, "budget": sizes.budget, "page_tokens": rows.page_tokens}
    attributes = {"scale": np.float32(scale), **jax.tree.map(np.int64, counts)}
    out = jax.ShapeDtypeStruct(queries.heads.shape, queries.heads.dtype)
    return native.call(name, [*queries, rows.values, rows.pages], (), [out], **attributes)[0]
