"""What Pallas gained in JAX 0.12, and what stands for it in JAX 0.11."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.compute_on import compute_on
from jax.experimental.pallas import mosaic_gpu as plgpu

_NEW = jax.__version_info__ >= (0, 12)

# The type of a reference that `inline_mgpu` only reads.
READ_ONLY = plgpu.RefType(write=False) if _NEW else plgpu.RefType()

# JAX 0.11 finds no layout to store a shorter float32 result of `mma.sync`.
LEAST_FLOAT_ROWS = 16 if _NEW else 32


def store(ref: Any, value: jax.Array) -> None:
    """Stores in the value's own layout. From JAX 0.12 on, `ref[...] = value` refuses one that may meet a bank twice."""
    if _NEW:
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def in_own_stream(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its kernels run beside those that do not need its result. JAX 0.11 runs them in turn."""
    if not _NEW:
        return function
    return compute_on(function, compute_type="gpu_stream:1", out_memory_spaces=jax.memory.Space.Device)
