"""What Pallas gained in JAX 0.12, and what stands for it in JAX 0.11."""

from typing import Any

import jax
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
