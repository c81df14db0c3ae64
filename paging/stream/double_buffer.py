"""Two buffers of experts, one copied while the other is computed. Serving and fine-tuning both stream with these."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...kernels.backend import Backend
from ...kernels.miss_copy import Copies, miss_copy


def overlaps_copies(backend: Backend) -> bool:
    """Whether `fetch_experts` runs beside the kernels. On a CPU the same cores do both."""
    return backend.platform == "tpu" or (backend.platform, backend.miss_copy) == ("gpu", "kernel")


def overlapped[B, R](
    count: Any, fetch: Callable[[Any], B], compute: Callable[[Any, B, R], R], buffer: B, results: R
) -> tuple[B, R]:
    """For each i below `count`, runs `compute(i, buffer, results)` while `fetch(i)` gets the next buffer."""

    def advance(index: Any, carry: tuple[B, R]) -> tuple[B, R]:
        # Holding on to this buffer stops the compiler from making one buffer of the two, with no overlap.
        return lax.optimization_barrier((fetch(index), compute(index, *carry), carry[0]))[:2]

    if isinstance(count, int) and count == 1:
        return advance(0, (buffer, results))
    return lax.fori_loop(0, count, advance, (buffer, results))


def fetch_experts(
    pool: Any, sources: jax.Array, backend: Backend, *, adjacent: bool = False, wanted: Any = None
) -> jax.Array:
    """A new buffer of the pool's experts `sources`, or at least of the first `wanted`.

    If they are `adjacent`, one copy moves them all.
    """
    count = len(sources)
    copies = Copies(sources, jnp.arange(count, dtype=jnp.int32), jnp.int32(count if wanted is None else wanted))
    if backend.platform == "gpu" and overlaps_copies(backend):
        from ...kernels.miss_copy.gpu import fetch  # Pallas is slow to import.

        return fetch(pool, *copies)
    if backend.miss_copy != "loop":
        return miss_copy(pool, lax.empty((count, *pool.shape[1:]), pool.dtype), copies, backend=backend)
    size = count if adjacent else 1
    with jax.named_scope("stream_experts"):  # The compiler overlaps slices with a kernel, but never a loop.
        pieces = [
            lax.dynamic_slice_in_dim(pool, sources[at], size, allow_negative_indices=False)
            for at in range(0, count, size)
        ]
        return jnp.concatenate(jax.device_put(pieces, jax.memory.Space.Device))
