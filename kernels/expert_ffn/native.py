"""The expert FFN on a CPU. The kernel joins an expert's blocks and skips their padding, so M matters little."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .. import native
from ..formats import Weights
from ..formats.coded import Coded
from ..formats.packed.layout import Packed
from ..formats.quantised import Quantised
from ..native.coded import describe
from ..numerics import Activation, is_gelu
from ..work import Work
from . import xla


def block_rows(tokens: int, top_k: int, experts: int) -> int:
    return min(xla.block_rows(tokens, top_k, experts), 32)


def unsupported(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    return native.unsupported(dtype, width, hidden)


def call_on_experts(
    name: str, weights: Weights | Packed, work: Work, activation: Activation, inputs: Sequence[jax.Array], *results: Any
) -> list[jax.Array]:
    """`native.call` of the form of an expert kernel that reads the format of `weights`."""
    if isinstance(weights, Quantised):
        name = f"int{weights.bits}_{name}"
    elif isinstance(weights, Packed | Coded):
        name = f"{'packed' if isinstance(weights, Packed) else 'coded'}_{name}"
    layouts = describe(weights.matrices) if isinstance(weights, Coded) else np.zeros(1, np.int32)
    operands = *jax.tree.leaves(weights), *work, *inputs
    return native.call(name, operands, *results, gelu=is_gelu(activation), layouts=layouts)


def expert_ffn(
    rows: jax.Array, weights: Weights | Packed, work: Work, out: jax.Array, *, activation: Activation
) -> jax.Array:
    x = rows.reshape(-1, rows.shape[2])
    return fused_ffn(x, jnp.arange(len(x)).reshape(rows.shape[:2]), weights, work, out, activation=activation)


def fused_ffn(
    x: jax.Array,
    row_tokens: jax.Array,
    weights: Weights | Packed,
    work: Work,
    out: jax.Array,
    *,
    activation: Activation,
) -> jax.Array:
    inner = jax.ShapeDtypeStruct((*out.shape[:2], weights.shape[2]), x.dtype)
    return call_on_experts("expert_ffn", weights, work, activation, (x, row_tokens), [out], [inner])[0]
