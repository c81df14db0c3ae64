"""The expert FFN on a CPU. The kernel joins an expert's blocks and skips their padding, so M matters little."""

import jax
from jax.typing import DTypeLike

from .. import native
from ..numerics import Activation
from ..packing import Packed
from . import cpu
from .work import Work


def block_rows(tokens: int, top_k: int, experts: int) -> int:
    return min(cpu.block_rows(tokens, top_k, experts), 32)


def unsupported(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    return native.unsupported(dtype, width, hidden)


def expert_ffn(
    rows: jax.Array, weights: jax.Array | Packed, work: Work, out: jax.Array, *, activation: Activation
) -> jax.Array:
    inner = jax.ShapeDtypeStruct((*rows.shape[:2], weights.shape[2]), rows.dtype)
    name, array = ("packed_expert_ffn", weights.array) if isinstance(weights, Packed) else ("expert_ffn", weights)
    return native.call(name, (array, *work, rows), [out], [inner], gelu=activation == "gelu_tanh")[0]
