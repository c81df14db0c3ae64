"""Unpacks experts that `formats/packed` has packed, and names what users need of that format.

Each implementation has `unpack`. Kernels also have `unsupported`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..backend import Backend
from ..expert_ffn import fuses
from ..formats.packed import encode
from ..formats.packed.layout import DTYPE as PACKED_DTYPE
from ..formats.packed.layout import Packed, packed_shape, unsupported_shape

__all__ = ["PACKED_DTYPE", "Packed", "fuses", "has_kernel", "pack", "packed_shape", "unpack", "unsupported"]


def unsupported(width: int, hidden: int, dtype: DTypeLike, backend: Backend) -> str | None:
    """Why experts of this shape cannot be packed for the back end, or None if they can."""
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"packing takes bfloat16, not {jnp.dtype(dtype).name}"
    return unsupported_shape(width, hidden) or backend.unsupported(__name__, width, hidden)


def has_kernel(backend: Backend) -> bool:
    """Whether `unpack` is worth a trial. A GPU has no kernel for it."""
    return backend.family(__name__) != "pallas-gpu"


def pack(expert: np.ndarray) -> np.ndarray | None:
    """Packs an expert [3, F, H] on the host. None if some 64 rows of it have more than 256 exceptions."""
    if expert.dtype != jnp.bfloat16 or expert.ndim != 3 or len(expert) != 3:
        raise ValueError(f"an expert to pack is bfloat16 [3, F, H], not {expert.dtype}{expert.shape}")
    return encode.pack(np.ascontiguousarray(expert).view(np.uint16))


def unpack(
    packed: jax.Array, sources: jax.Array, size: jax.Array, width: int, hidden: int, *, backend: Backend
) -> jax.Array:
    """Item i < `size` of the result is expert `sources[i]`. Later items are undefined, and cost nothing.

    Args:
      packed: [S, *packed_shape(width, hidden)], in device memory.
      sources: [n]. Those from `size` on may hold anything.
      size: [], at most n.
      width: F.
      hidden: H.
      backend: Whose kernel to use.

    Returns:
      [n, 3, F, H], in the back end's storage type for bfloat16.
    """
    experts = Packed(packed, width, hidden)
    experts.check()
    dtype = backend.storage_dtype(jnp.bfloat16)
    with jax.named_scope("unpack"):
        return backend.module(__name__).unpack(experts, jnp.asarray(sources), size, dtype)
