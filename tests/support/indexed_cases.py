"""Arguments of indexed attention on which every form must select the same groups."""

import jax
import jax.numpy as jnp
import numpy as np

from pagedmoe.kernels import indexed_attention
from pagedmoe.kernels.indexed_attention.rows import Queries, Rows, Sizes
from pagedmoe.kernels.numerics import FP8

SIZES, PAGE = Sizes(heads=6, kv_heads=2, head_size=64, index_heads=2, index_size=128, group=4, budget=24), 64


def drawn(positions, sizes=SIZES, dtype=jnp.bfloat16, fp8=False):
    """Queries that take turns among two sequences. Whole numbers give the indexer exact scores, and many equal ones."""
    rng, tokens, pages = np.random.default_rng(0), len(positions), max(positions) // PAGE + 1
    cache = rng.standard_normal((2, 2 * pages, 1, PAGE, sizes.of_index.stop))
    cache[..., sizes.of_index] = (0.4 * cache[..., sizes.of_index]).round()
    cache = cache.astype(FP8).view(np.uint8) if fp8 else cache.astype(dtype)
    heads = 2 * rng.standard_normal((tokens, sizes.heads, sizes.head_size))
    index = rng.standard_normal((tokens, sizes.index_heads, sizes.index_size)).round()
    queries = Queries(heads.astype(dtype), index.astype(dtype), np.int32(np.arange(tokens) % 2), np.int32(positions))
    return queries, Rows.of(cache, 1, np.int32(rng.permutation(2 * pages).reshape(2, pages)))


def attended(backend, queries, rows, sizes=SIZES):
    return jax.device_get(jax.jit(lambda *x: indexed_attention.attend(*x, sizes, 0.125, backend))(queries, rows))
