"""The expert FFN on a CPU. The kernel joins an expert's blocks and skips their padding, so M matters little."""

import jax
from jax.typing import DTypeLike

from .. import native
from ..formats import Weights
from ..formats.packed.layout import Packed
from ..formats.quantised import Quantised
from ..numerics import Activation, is_gelu
from ..work import Work
from . import xla


def block_rows(tokens: int, top_k: int, experts: int) -> int:
    return min(xla.block_rows(tokens, top_k, experts), 32)


def unsupported(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    return native.unsupported(dtype, width, hidden)


def kernel_for(name: str, weights: Weights | Packed) -> tuple[str, jax.Array]:
    """The name of the kernel that reads the format of `weights`, and their array."""
    if isinstance(weights, Quantised):
        return f"int{weights.bits}_{name}", weights.array
    return (f"packed_{name}", weights.array) if isinstance(weights, Packed) else (name, weights)


def expert_ffn(
    rows: jax.Array, weights: Weights | Packed, work: Work, out: jax.Array, *, activation: Activation
) -> jax.Array:
    inner = jax.ShapeDtypeStruct((*rows.shape[:2], weights.shape[2]), rows.dtype)
    name, array = kernel_for("expert_ffn", weights)
    return native.call(name, (array, *work, rows), [out], [inner], gelu=is_gelu(activation))[0]
