"""The frozen part of the expert FFN under LoRA, forward and backward, reading weights through a slot table.

LoRA's low-rank products (`grouped_matmul`) need no frozen weight, so they run once for all experts, outside the
pager's waves, and meet these kernels through *shifts* that are added to the frozen products:

    gate = rows @ Wgate^T + gate_shift        up = rows @ Wup^T + up_shift
    inner = activation(gate, up)              out = inner @ Wdown^T

The backward kernel computes `gate` and `up` again, so nothing the size of the rows is kept between the passes, and
each pass reads an expert once. Rows are grouped by `expert_ffn.block_rows`. Products accumulate in float32, and every
array below has the type of `rows`. As in `expert_ffn`, results are updated in place for the blocks of the experts that
have a slot, and a block's bits depend on no other block.

Each implementation has `forward` and `backward`, which take a `Work` list. Kernels also have `unsupported`.
"""

import jax
from jax.typing import DTypeLike

from ..backend import Backend
from ..expert_ffn.groups import Groups
from ..formats import Weights
from ..formats.coded.layout import Slot
from ..numerics import Activation
from ..work import Selection, list_work
from .arrays import Backward, Forward, Inputs

__all__: list[str] = []


def unsupported(width: int, hidden: int, dtype: DTypeLike, backend: Backend) -> str | None:
    """Why the back end cannot train experts of this shape, or None if it can."""
    return backend.unsupported(__name__, width, hidden, dtype)


def unsupported_quantised(width: int, hidden: int, dtype: DTypeLike, backend: Backend) -> str | None:
    """As in `expert_ffn`."""
    return backend.module(__name__).unsupported_quantised(width, hidden, dtype) if backend.is_pallas(__name__) else None


def unsupported_coded(slot: Slot, dtype: DTypeLike, backend: Backend) -> str | None:
    return backend.module(__name__).unsupported_coded(slot, dtype) if backend.is_pallas(__name__) else None


def forward(
    inputs: Inputs,
    weights: Weights,
    table: Selection,
    groups: Groups,
    results: Forward,
    *,
    activation: Activation,
    backend: Backend,
) -> Forward:
    """Fills in `results` for the experts to which `table` gives a slot of `weights` [S, 3, F, H]."""
    with jax.named_scope("expert_forward"):
        work = list_work(groups.block_experts, table)
        return backend.module(__name__).forward(
            inputs, weights, work, results, activation=activation, **backend.options(__name__)
        )


def backward(
    inputs: Inputs,
    d_out: jax.Array,
    d_inner_shift: jax.Array,
    weights: Weights,
    table: jax.Array,
    groups: Groups,
    results: Backward,
    *,
    activation: Activation,
    backend: Backend,
) -> Backward:
    """Like `forward`, given the cotangents of its `out` [B, M, H] and its `inner` [B, M, F]."""
    with jax.named_scope("expert_backward"):
        work = list_work(groups.block_experts, table)
        implementation = backend.module(__name__)
        return implementation.backward(
            inputs, d_out, d_inner_shift, weights, work, results, activation=activation, **backend.options(__name__)
        )
