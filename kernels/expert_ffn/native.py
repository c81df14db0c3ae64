"""The expert FFN on a CPU. The kernel joins an expert's blocks and skips their padding, so M matters little."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .. import native
from ..formats import Weights
from ..formats.coded import Coded
from ..formats.coded.native import describe
from ..formats.packed.layout import Packed
from ..formats.quantised import Quantised
from ..numerics import Activation
from ..plans import count_blocks
from ..work import Work
from . import xla
from .groups import Groups, Mixing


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
    return native.call(
        name, operands, *results, activation=np.array(dataclasses.astuple(activation), np.float32), layouts=layouts
    )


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


def start_mixing(
    x: jax.Array, expert_ids: jax.Array, gates: jax.Array, experts: int, block_rows: int, activation: Activation
) -> Mixing:
    """As in `routed.py`, with the grouping and the combining in native kernels too."""
    blocks = count_blocks(expert_ids.size, experts, block_rows)
    shapes = _indices((experts,), (blocks,), (blocks, block_rows), expert_ids.shape)
    *grouping, out = native.call(
        "group", [expert_ids], (), [*shapes, jax.ShapeDtypeStruct((blocks, block_rows, x.shape[1]), x.dtype)]
    )
    groups = Groups(*grouping)

    def compute(weights: Any, table: jax.Array, out: jax.Array) -> jax.Array:
        work = Work(*native.call("list_work", (groups.block_experts, table), (), _indices((blocks,), (blocks,), ())))
        return fused_ffn(x, groups.row_tokens, weights, work, out, activation=activation)

    return Mixing(compute, out, lambda out: combine(out, gates, groups))


def combine(rows: jax.Array, gates: jax.Array, groups: Groups) -> jax.Array:
    mixed = jax.ShapeDtypeStruct((len(gates), rows.shape[2]), rows.dtype)
    return native.call("combine", (rows, gates, groups.pair_rows), (), [mixed])[0]


def _indices(*shapes: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
