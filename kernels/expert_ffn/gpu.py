"""The expert FFN on a GPU: fused, or as one launch for gate, up and the activation and one for down."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..chips import H100, Chip
from ..formats import Weights
from ..formats.coded import UNIT
from ..formats.coded.layout import Slot
from ..formats.coded.tiles import unsupported_spans
from ..gpu.common import unsupported_dtype
from ..gpu.fused import STEP, count_fused_stages, fused_matmuls
from ..gpu.matmul import block_matmul
from ..gpu.tiling import MULTIPLE, TALL_COLUMNS, TALL_ROWS, tile_rows
from ..gpu.weights import QUANTISED_COLUMNS
from ..numerics import Activation
from ..plans import ExpertLayer, Plan, overlapped
from ..work import Arriving, Work, before_down, present_first
from .launches import down, gate_and_up

# Assumptions of `predict_plans`. On a real GPU, `pagedmoe check` measures the plans instead.
_LAUNCH_S = 5e-6  # Starting a kernel, and filling and draining its pipelines.
_MATRIX_SHARE = 0.7  # Of the peak, that a kernel reaches.
_L2_GAIN = 2.0  # How much faster L2 is than device memory, and how far one SM can exceed its share of either.
_WRITE_COST = 2.0  # On Hopper, of a byte of the results against one that is read. An H100 shows 1.5 to 4.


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


def unsupported_coded(slot: Slot, dtype: DTypeLike) -> str | None:
    assert not any(matrix.outputs % UNIT for matrix in slot)  # They are another matrix's inputs.
    return next(filter(None, map(unsupported_spans, slot)), None) or unsupported_dtype(dtype)


def predict_plans(layer: ExpertLayer, block_sizes: Sequence[int], chip: Chip) -> dict[Plan, float]:
    """The seconds of each plan that can run."""
    sizes, costs = layer.likely_sizes(), {}
    weights_s = (sizes > 0).sum(1) * layer.expert_bytes / chip.bytes_per_s
    tall = chip.hopper and max(block_sizes) >= TALL_ROWS and layer.width % 128 == layer.hidden % TALL_COLUMNS == 0
    for rows in (*(rows for rows in block_sizes if 16 <= rows <= 128), *[TALL_ROWS] * tall):
        items = (-(-sizes // rows)).sum(1)
        # Every item loads its expert, mostly from L2, and loads its rows again for each tile of columns.
        columns = TALL_COLUMNS if rows == TALL_ROWS else 128
        loads_s = (
            layer.expert_bytes * (1 + sizes.sum(1) / np.maximum(items, 1) / columns) / (_L2_GAIN * chip.bytes_per_s)
        )
        item_s = overlapped(loads_s, layer.expert_bytes * tile_rows(chip, rows, STEP) / (_MATRIX_SHARE * chip.flops))
        inner_s = 4 * items * rows * layer.width / chip.bytes_per_s
        out_s = chip.hopper * _WRITE_COST * 2 * items * rows * layer.hidden / chip.bytes_per_s
        split_s = overlapped(weights_s + inner_s + out_s, items * item_s).mean() + 2 * _LAUNCH_S
        if rows == TALL_ROWS:
            costs[Plan("tall", rows)] = split_s
            continue
        dispatch_s = 4 * (sizes.sum(1).mean() / layer.share + items.mean() * rows) * layer.hidden / chip.bytes_per_s
        costs[Plan("dispatched", rows)] = split_s + dispatch_s + _LAUNCH_S
        if layer.width % STEP == layer.hidden % STEP == 0:
            costs[Plan("split", rows)] = split_s
        if count_fused_stages(chip, rows, layer.width, layer.hidden) > 1:  # An item keeps one SM to itself.
            rounds = -(-items // chip.cores)
            costs[Plan("fused", rows)] = overlapped(weights_s + out_s, rounds * chip.cores * item_s).mean() + _LAUNCH_S
    return costs


def expert_ffn(
    rows: jax.Array, weights: Weights, work: Work, out: jax.Array, *, activation: Activation, chip: Chip = H100
) -> jax.Array:
    matmul = partial(block_matmul, chip=chip)
    inner, work = before_down(
        lambda own, so_far: gate_and_up(matmul, rows, weights, own, activation, None, so_far), work
    )
    return down(matmul, inner, weights, work, out)


def split_ffn(
    x: jax.Array,
    row_tokens: jax.Array,
    weights: Weights,
    work: Work,
    out: jax.Array,
    *,
    activation: Activation,
    chip: Chip,
    real_rows: jax.Array | None = None,
) -> jax.Array:
    """`real_rows` is as in `Routed`."""
    matmul = partial(block_matmul, chip=chip)
    if isinstance(work.size, Arriving) and Plan("split", row_tokens.shape[1]).reads_in_place(len(x), chip):
        inner = gate_and_up(matmul, x, weights, work, activation, row_tokens)
    else:
        inner, work = before_down(
            lambda own, so_far: gate_and_up(matmul, x, weights, own, activation, row_tokens, so_far), work
        )
    if 32 < row_tokens.shape[1] < TALL_ROWS:
        return down(matmul, inner, weights, work, out)
    # Short blocks are mostly padding, which would be read again for every tile of columns. A team gathers all its rows.
    if real_rows is None:
        rows = row_tokens.size
        real_rows = jnp.where(row_tokens < len(x), jnp.arange(rows).reshape(row_tokens.shape), rows)
    return down(matmul, inner.reshape(row_tokens.size, -1), weights, work, out, real_rows)


tall_ffn = split_ffn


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
    launch = partial(fused_matmuls, x, row_tokens, weights, to_inner=activation.inner, chip=chip)
    return present_first(launch, work, out)[0]
