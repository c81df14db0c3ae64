"""The expert FFN on a GPU: fused, or as one launch for gate, up and the activation and one for down."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..chips import H100, Chip
from ..formats import Weights
from ..gpu.common import unsupported_dtype
from ..gpu.fused import STEP, count_fused_stages, fused_matmuls
from ..gpu.matmul import MULTIPLE, Term, block_matmul, tile_rows
from ..gpu.weights import QUANTISED_COLUMNS
from ..numerics import Activation, is_gelu
from ..plans import ExpertLayer, Plan, overlapped
from ..work import Work

GATE, UP, DOWN = range(3)

# Assumptions of `predict_plans`. On a real GPU, `pagedmoe check` measures the plans instead.
_LAUNCH_S = 5e-6  # Starting a kernel, and filling and draining its pipelines.
_MATRIX_SHARE = 0.7  # Of the peak, that a kernel reaches.
_L2_GAIN = 2.0  # How much faster L2 is than device memory, and how far one SM can exceed its share of either.


def block_rows(tokens: int, top_k: float, experts: int) -> int:
    """Up to 64 rows cost no more than reading the weights, so a block is sized to hold all rows of most experts."""
    mean_rows = tokens * top_k / experts
    return 16 if tokens <= 16 or mean_rows <= 8 else 32 if mean_rows <= 16 else 64 if mean_rows <= 64 else 128


def unsupported(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    if width % MULTIPLE or hidden % MULTIPLE:
        return f"expert width {width} and hidden size {hidden} must be multiples of {MULTIPLE}"
    return unsupported_dtype(dtype)


def unsupported_quantised(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    if hidden % QUANTISED_COLUMNS:
        return f"quantised experts need a hidden size that is a multiple of {QUANTISED_COLUMNS}, not {hidden}"
    return unsupported(width, hidden, dtype)


def activate_with_slope(x: jax.Array, activation: Activation) -> tuple[jax.Array, jax.Array]:
    """Both activations as `x * sigmoid(z(x))`, which avoids the hardware's coarse tanh, and their derivative.

    The derivative is written out because Mosaic GPU cannot lower the sums that autodiff emits.
    """
    if not is_gelu(activation):
        z, z_slope = x, 1
    else:
        linear = 2 * math.sqrt(2 / math.pi)
        square = x * x * (linear * 0.044715)
        z, z_slope = x * (linear + square), linear + 3 * square
    sigmoid = jax.nn.sigmoid(z)
    return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * z_slope


def predict_plans(layer: ExpertLayer, block_sizes: Sequence[int], chip: Chip) -> dict[Plan, float]:
    """The seconds of each plan that can run."""
    sizes, costs = layer.likely_sizes(), {}
    weights_s = (sizes > 0).sum(1) * layer.expert_bytes / chip.bytes_per_s
    for rows in (rows for rows in block_sizes if 16 <= rows <= 128):
        items = (-(-sizes // rows)).sum(1)
        # Every item loads its expert, mostly from L2, and loads its rows again for each 128 columns.
        loads_s = layer.expert_bytes * (1 + sizes.sum(1) / np.maximum(items, 1) / 128) / (_L2_GAIN * chip.bytes_per_s)
        item_s = overlapped(loads_s, layer.expert_bytes * tile_rows(chip, rows, STEP) / (_MATRIX_SHARE * chip.flops))
        inner_s = 4 * items * rows * layer.width / chip.bytes_per_s
        split_s = overlapped(weights_s + inner_s, items * item_s).mean() + 2 * _LAUNCH_S
        dispatch_s = 4 * (sizes.sum(1).mean() / layer.share + items.mean() * rows) * layer.hidden / chip.bytes_per_s
        costs[Plan("dispatched", rows)] = split_s + dispatch_s + _LAUNCH_S
        if layer.width % STEP == layer.hidden % STEP == 0:
            costs[Plan("split", rows)] = split_s
        if count_fused_stages(chip, rows, layer.width, layer.hidden) > 1:  # An item keeps one SM to itself.
            rounds = -(-items // chip.cores)
            costs[Plan("fused", rows)] = overlapped(weights_s, rounds * chip.cores * item_s).mean() + _LAUNCH_S
    return costs


def expert_ffn(
    rows: jax.Array, weights: Weights, work: Work, out: jax.Array, *, activation: Activation, chip: Chip = H100
) -> jax.Array:
    inner = _gate_and_up(Term(rows, (GATE, UP)), weights, work, out, activation, chip)
    return _down(Term(inner, (DOWN,)), weights, work, out, chip)


def split_ffn(
    x: jax.Array,
    row_tokens: jax.Array,
    weights: Weights,
    work: Work,
    out: jax.Array,
    *,
    activation: Activation,
    chip: Chip,
) -> jax.Array:
    inner = _gate_and_up(Term(x, (GATE, UP), row_tokens), weights, work, out, activation, chip)
    if row_tokens.shape[1] > 32:
        return _down(Term(inner, (DOWN,)), weights, work, out, chip)
    # Short blocks are mostly padding, which would be read again for every tile of columns.
    real = jnp.where(row_tokens < len(x), jnp.arange(row_tokens.size).reshape(row_tokens.shape), row_tokens.size)
    return _down(Term(inner.reshape(row_tokens.size, -1), (DOWN,), real), weights, work, out, chip)


def fused_ffn(
    x: jax.Array,
    row_tokens: jax.Array,
    weights: Weights,
    work: Work,
    out: jax.Array,
    *,
    activation: Activation,
    chip: Chip,
) -> jax.Array:
    def to_inner(gate: jax.Array, up: jax.Array) -> jax.Array:
        return activate_with_slope(gate, activation)[0] * up

    return fused_matmuls(x, row_tokens, weights, work, out, to_inner=to_inner, chip=chip)


def _gate_and_up(
    term: Term, weights: Weights, work: Work, out: jax.Array, activation: Activation, chip: Chip
) -> jax.Array:
    return block_matmul(
        "expert_ffn_gate_up",
        [term],
        weights,
        work,
        [jax.ShapeDtypeStruct((*out.shape[:2], weights.shape[2]), out.dtype)],
        chip=chip,
        transposed=True,
        finish=lambda gate, up: [activate_with_slope(gate, activation)[0] * up],
    )[0]


def _down(term: Term, weights: Weights, work: Work, out: jax.Array, chip: Chip) -> jax.Array:
    return block_matmul("expert_ffn_down", [term], weights, work, [out], chip=chip, transposed=False)[0]
