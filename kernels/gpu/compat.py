"""What Pallas gained in JAX 0.12, and what stands for it in JAX 0.11."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.compute_on import compute_on
from jax.experimental.pallas import mosaic_gpu as plgpu

_NEW = jax.__version_info__ >= (0, 12)

# The type of a reference that `inline_mgpu` only reads.
READ_ONLY = plgpu.RefType(write=False) if _NEW else plgpu.RefType()


def store(ref: Any, value: jax.Array) -> None:
    """Stores in the value's own layout. From JAX 0.12 on, `ref[...] = value` refuses one that may meet a bank twice."""
    if _NEW:
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def traced(index: Any) -> Any:
    """JAX 0.11 cannot lower a `run_state` that reads a reference at a constant index."""
    return index if _NEW else jax.lax.add(index, 0)


def in_own_stream(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its kernels run beside those that do not need its result. JAX 0.11 runs them in turn."""
    if not _NEW:
        return function
    return compute_on(function, compute_type="gpu_stream:1", out_memory_spaces=jax.memory.Space.Device)
