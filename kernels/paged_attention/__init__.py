"""Causal attention for a ragged batch of prefill chunks and decode tokens, over a paged KV cache.

A cache is one array [L, N, 2, P, G * D] for all layers of a kind: a page holds keys, then values. Heads share the last
axis so that it stays a multiple of 128 when D is 64. It holds the type of the queries or `FP8`, with no scales, in
`Backend.storage_dtype` of that. A *latent* cache is [L, N, 1, P, D]: it has one key for all heads, whose start is also
the value.

Each implementation has `PAGE_SIZE` and `paged_attention`. Kernels have `unsupported`, and may have `MOST_SCALARS`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .. import norms
from ..backend import Backend
from ..numerics import put_rows, to_fp8, to_storage
from .sequences import Scoring, Sequences, locate_tokens

__all__: list[str] = []

MOST_ROWS = 2**31 - 2**16  # Of one cache. They are counted in int32, and padding is written some rows past the end.


def page_size(backend: Backend) -> int:
    """The P that the back end is built for."""
    return backend.module(__name__).PAGE_SIZE


def unsupported(heads: int, kv_heads: int, head_size: int, dtype: DTypeLike, backend: Backend) -> str | None:
    """Why the back end cannot run attention of this shape, or None if it can."""
    return backend.unsupported(__name__, heads, kv_heads, head_size, dtype)


def longest_sequence(sequences: int, tokens: int, backend: Backend) -> int | None:
    """In a step of so many, if the kernel limits the size of the page table."""
    most = getattr(backend.module(__name__), "MOST_SCALARS", None)
    return most and max(most - tokens, 0) // sequences * page_size(backend)


def cache_width(width: int, head_size: int, backend: Backend) -> int:
    """A TPU would permute a cache that is no multiple of 128 wide, so it gets more heads, which stay zero."""
    padded = -(-width // 128) * 128
    return padded if backend.platform == "tpu" and padded % head_size == 0 else width


def write_kv(cache: jax.Array, layer: jax.Array, parts: Sequence[jax.Array], sequences: Sequences) -> jax.Array:
    """Stores this step's keys and values, or its latents, each [T, G, D], in their pages."""
    _, pages, _, page_tokens, width = cache.shape
    owner, positions, real = locate_tokens(sequences, len(parts[0]))
    page = layer * pages + sequences.page_table[owner, positions // page_tokens]
    key_rows = jnp.where(real, page * len(parts) * page_tokens + positions % page_tokens, cache.size // width)
    rows = jnp.concatenate([key_rows + part * page_tokens for part in range(len(parts))])
    values = _widened(jnp.concatenate(parts).reshape(len(rows), -1), width)
    return put_rows(cache, rows, to_storage(as_cached(values, cache), cache.dtype))


def as_cached(values: jax.Array, cache: jax.Array) -> jax.Array:
    return to_fp8(values) if cache.itemsize == 1 else values


def arrange(sequences: Sequences, shape: tuple[int, ...], kv_heads: int, backend: Backend) -> Any:
    """What `attend_step` needs of a step whose queries have that `shape`. All layers can share it."""
    if not _places_heads(backend):
        return sequences
    return backend.module(__name__).arrange(sequences, shape, kv_heads, **backend.options(__name__))


def attend_step(
    heads: norms.Heads, cache: jax.Array, layer: jax.Array, arranged: Any, *, backend: Backend, **options: Any
) -> tuple[jax.Array, jax.Array]:
    """`paged_attention` and its cache, after `write_kv` of the finished `heads`."""
    if _places_heads(backend):
        with jax.named_scope("paged_attention"):
            attend = backend.module(__name__).attend_step
            return attend(heads, cache, layer, arranged, Scoring(**options), **backend.options(__name__))
    q, *kv = heads.finished()
    cache = write_kv(cache, layer, kv, arranged)
    return paged_attention(q, cache, layer, arranged, backend=backend, kv_heads=kv[0].shape[1], **options), cache


def _widened(x: jax.Array, size: int, axis: int = -1) -> jax.Array:
    padding = [(0, 0)] * x.ndim
    padding[axis] = 0, size - x.shape[axis]
    return jnp.pad(x, padding)


def _places_heads(backend: Backend) -> bool:
    return norms.has_kernels(backend) and backend.is_pallas(__name__)


def paged_attention(
    q: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    sequences: Sequences,
    *,
    scale: float,
    window: int | None,
    backend: Backend,
    kv_heads: int | None = None,
    sinks: jax.Array | None = None,
    latent: int | None = None,
) -> jax.Array:
    """Attends from each query to the positions of its sequence up to its own.

    Args:
      q: [T, Q, D]. Query head i reads key/value head `i // (Q // G)`.
      cache: [L, N, 2, P, G * D], which already holds this step's keys and values. Unused places hold finite values.
      layer: Index into L.
      sequences: Who owns each token and page.
      scale: Multiplies the scores.
      window: If set, a query sees only this many positions, its own included.
      kv_heads: G, if the cache may have more.
      sinks: [Q] float32. Each head's softmax also takes this score, which has no value.
      latent: For a latent cache, the size of a value.

    Returns:
      [T, Q, `latent` or D], with zeros for padding tokens.
    """
    q = _widened(q, cache.shape[4]) if latent else q
    _, heads, head_size = q.shape
    cached_heads, rest = divmod(cache.shape[4], head_size)
    if rest or heads % (kv_heads := kv_heads or cached_heads):
        raise ValueError(f"queries {q.shape} do not fit a cache {cache.shape}")
    if kv_heads < cached_heads:
        padded = heads // kv_heads * cached_heads
        q, sinks = _widened(q, padded, 1), None if sinks is None else _widened(sinks, padded)
    with jax.named_scope("paged_attention"):
        attend, scoring = backend.module(__name__).paged_attention, Scoring(scale, window, sinks, latent)
        return attend(q, cache, layer, sequences, scoring, **backend.options(__name__))[:, :heads]
