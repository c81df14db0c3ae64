"""The CPU's kernels for bfloat16 models, in C++ behind `jax.ffi`. This folder has what the ops' C++ files share.

XLA's CPU dot copies its weights twice, once to slice them and once to pack them. These read them where they lie.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..numerics import from_storage, to_storage

__all__: list[str] = []

MULTIPLE = 32  # bfloat16 in the widest vector.


def unsupported(dtype: DTypeLike, *sizes: int) -> str | None:
    """Why the native kernels cannot run axes of these sizes, or None if they can."""
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"they take bfloat16, not {jnp.dtype(dtype).name}"
    return next((f"{size} is no multiple of {MULTIPLE}" for size in sizes if size % MULTIPLE), None)


def call(
    name: str,
    inputs: Sequence[jax.Array],
    updated: Sequence[jax.Array] = (),
    new: Sequence[jax.ShapeDtypeStruct] = (),
    **attributes: Any,
) -> list[jax.Array]:
    """The results of `pagedmoe_<name>`: first those `updated` in place, then the `new` ones."""

    def stored(dtype: DTypeLike) -> DTypeLike:
        return jnp.uint16 if dtype == jnp.bfloat16 else dtype

    results = (*updated, *new)
    outputs = jax.ffi.ffi_call(
        f"pagedmoe_{name}",
        [jax.ShapeDtypeStruct(result.shape, stored(result.dtype)) for result in results],
        input_output_aliases={len(inputs) + index: index for index in range(len(updated))},
    )(*(to_storage(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x for x in (*inputs, *updated)), **attributes)
    return [from_storage(x) if result.dtype == jnp.bfloat16 else x for x, result in zip(outputs, results, strict=True)]
