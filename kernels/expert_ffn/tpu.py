"""The expert FFN as one TPU kernel: gather, gate, up, activation and down, with nothing in HBM between them.

Coded weights take two launches instead, on dispatched rows.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ..chips import Chip
from ..formats import Weights
from ..formats.coded import Coded
from ..formats.coded.layout import Slot
from ..formats.packed.layout import STRIP, Packed
from ..formats.quantised import Quantised
from ..numerics import Activation, from_storage
from ..plans import ExpertLayer, Plan, count_blocks, overlapped
from ..products import DOWN
from ..tpu import coded
from ..tpu.blocks import Blocks, Counts, choose_tile, map_blocks, unsupported_blocks
from ..tpu.common import SUBLANES, Ref, matmul
from ..tpu.gather import HIDDEN_MULTIPLE, heights
from ..tpu.packed import MOST_STRIPS
from ..work import Work
from .launches import down, gate_and_up

_COUNTS = Counts(hidden=2, width=0, matrices=3)
_MAX_BLOCK_ROWS = 512  # About where the arithmetic on a v6e takes as long as reading the weights.
_SPARE_ROWS = 4096  # Padding, over all experts, that costs little to dispatch beside reading their weights.
_SQUARE = 256  # The side of a v6e's matrix unit.
_FEW_ROWS = 32  # With more, the rows keep the unit's streaming input too busy for `_both_ways`.
_SCALAR_BYTES = 900 << 10  # Of SMEM's 1 MiB, for the rows' tokens and the records of packed weights.
_STRIP_RECORD_BYTES = 12 << 10

# Assumptions of `predict_plans`. On a real TPU, `pagedmoe check` measures the plans instead.
_ROW_COPY_S = 15e-9  # For the scalar unit to start one.
_LEAST_ROWS = 150  # Fewer take as long, to load the weights into the matrix unit.


def block_rows(tokens: int, top_k: float, experts: int) -> int:
    """Enough for an expert to need one block, as long as the padding is cheap; otherwise its mean share."""
    mean_rows = math.ceil(tokens * top_k / experts)
    one_block = tokens if tokens <= 128 else min(tokens, 2 * mean_rows)
    rows = max(mean_rows, min(one_block, _SPARE_ROWS // experts), SUBLANES)
    return min(pl.next_power_of_2(rows), _MAX_BLOCK_ROWS)


def unsupported(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    return unsupported_blocks(_COUNTS, width, hidden, dtype)


def unsupported_quantised(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    return unsupported_blocks(_COUNTS._replace(quantised=True), width, hidden, dtype)


def unsupported_coded(slot: Slot, dtype: DTypeLike) -> str | None:
    reasons = (coded.unsupported_coded(matrices, matrices[0].outputs, dtype) for matrices in (slot[:DOWN], slot[DOWN:]))
    return next(filter(None, reasons), None)


def unsupported_packed(width: int, hidden: int) -> str | None:
    """Packed weights must come in the tiles of unpacked ones, which fix the order of the sums and so the bits."""
    for power in range(SUBLANES.bit_length() - 1, _MAX_BLOCK_ROWS.bit_length()):
        tile = choose_tile(_COUNTS, 2**power, width, hidden, jnp.bfloat16)
        if tile is None or tile.width % STRIP or tile.width > MOST_STRIPS * STRIP:
            return f"the TPU's tiles of a matrix of {width} x {hidden} are not up to {MOST_STRIPS} whole packed strips"
    return None


def predict_plans(layer: ExpertLayer, block_sizes: Sequence[int], chip: Chip) -> dict[Plan, float]:
    """The seconds of each plan that can run."""
    sizes, costs = layer.likely_sizes(), {}
    row_s, weights_s = 2 * layer.hidden / chip.bytes_per_s, layer.expert_bytes / chip.bytes_per_s
    for rows in (rows for rows in block_sizes if SUBLANES <= rows <= _MAX_BLOCK_ROWS):
        tile = choose_tile(_COUNTS, rows, layer.width, layer.hidden, jnp.bfloat16)
        if tile is None:
            continue
        blocks, items = count_blocks(layer.tokens * layer.top_k, layer.experts, rows), -(-sizes // rows)
        # An expert that fits in VMEM whole is read once, and any other once for each tile of rows.
        reading_s = weights_s * (sizes > 0 if tile.width == layer.width else items * (rows // tile.rows))
        computed = items * max(rows, _LEAST_ROWS)
        kernel_s = overlapped(reading_s + 2 * items * rows * row_s, computed * layer.expert_bytes / chip.flops)
        costs[Plan("dispatched", rows)] = kernel_s.sum(1).mean() + 2 * blocks * rows * row_s
        scalar_bytes = 4 * blocks * (rows + 3) + tile.width // STRIP * _STRIP_RECORD_BYTES
        if layer.hidden % HIDDEN_MULTIPLE == 0 and tile.rows == rows and scalar_bytes <= _SCALAR_BYTES:
            steps = np.array([0, *heights(rows)])
            computed = np.append(rows, steps).clip(min=_LEAST_ROWS)
            computed = sizes // rows * computed[0] + (sizes % rows > 0) * computed[1 + steps.searchsorted(sizes % rows)]
            busy_s = computed * layer.expert_bytes / chip.flops + sizes * _ROW_COPY_S / chip.cores
            kernel_s = overlapped(reading_s + 2 * sizes * row_s, busy_s)
            costs[Plan("fused", rows)] = kernel_s.sum(1).mean() + 2 * layer.tokens * row_s
    return costs


def expert_ffn(
    rows: jax.Array, weights: Weights | Packed, work: Work, out: jax.Array, *, activation: Activation
) -> jax.Array:
    if isinstance(weights, Coded):
        inner = gate_and_up(coded.block_matmul, rows, weights, work, activation)
        return down(coded.block_matmul, inner, weights, work, out)
    compute = partial(_compute, activation=activation, quantised=isinstance(weights, Quantised))
    return map_blocks(compute, Blocks([rows]), weights, work, Blocks([out]), "pagedmoe_expert_ffn").hidden[0]


def fused_ffn(
    x: jax.Array,
    row_tokens: jax.Array,
    weights: Weights | Packed,
    work: Work,
    out: jax.Array,
    *,
    activation: Activation,
) -> jax.Array:
    compute = partial(_compute, activation=activation, quantised=isinstance(weights, Quantised))
    name = "pagedmoe_expert_ffn_fused"
    return map_blocks(compute, Blocks([x]), weights, work, Blocks([out]), name, row_tokens=row_tokens).hidden[0]


def _compute(tiles: Blocks, expert: Ref, activation: Activation, quantised: bool) -> Blocks:
    (x,) = tiles.hidden
    gate, up = from_storage(expert[0]), from_storage(expert[1])
    # Quantised weights wait for the vector unit, to whose work `_both_ways` would add.
    few = len(x) <= _FEW_ROWS and not quantised and x.dtype == jnp.bfloat16 and x.shape[1] % _SQUARE == 0
    turned = len(gate) // _SQUARE * _SQUARE if few else 0
    pairs = [_both_ways(x, gate[top : top + _SQUARE], up[top : top + _SQUARE]) for top in range(0, turned, _SQUARE)]
    if turned < len(gate):
        pairs.append((matmul(x, gate[turned:], "nt"), matmul(x, up[turned:], "nt")))
    inner = jnp.concatenate([activation(a, b).astype(x.dtype) for a, b in pairs], 1)
    return Blocks([matmul(inner, from_storage(expert[2]))])


def _both_ways(x: jax.Array, gate: jax.Array, up: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The products of a few rows with a strip of each matrix.

    Their time goes to loading the weights, transposed, into the matrix unit, while its other input is nearly idle. So
    gate streams through that input instead. The unit works in order, so the two take turns, a square at a time.
    """
    gated = raised = 0
    for rows, streamed, loaded in zip(*(jnp.split(a, x.shape[1] // _SQUARE, 1) for a in (x, gate, up)), strict=True):
        gated += matmul(streamed, rows, "nt")
        raised += matmul(rows, loaded, "nt")
    return jnp.transpose(gated), jnp.asarray(raised)
