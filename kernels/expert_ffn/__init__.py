"""The experts' gated feed-forward network, on rows grouped by expert, reading weights through a slot table.

An expert is one array [3, F, H]: gate, up, and the transpose of down. The hidden axis is last in all three because a
TPU permutes the layout of an array whose last axis is no multiple of 128, as a width of 704 is not.

Each implementation has `block_rows` and `expert_ffn`, which takes a `Work` list. Kernels also have `unsupported`. The
Pallas ones can gather the tokens themselves, in forms that `routed.py` chooses among.
"""

import dataclasses

import jax
from jax.typing import DTypeLike

from ..backend import Backend
from ..formats import Weights
from ..formats.coded import Coded
from ..formats.coded.layout import Slot
from ..formats.packed.layout import Packed
from ..formats.quantised import Quantised
from ..numerics import Activation
from ..work import list_work
from .groups import Groups

__all__: list[str] = []


def block_rows(tokens: int, top_k: float, experts: int, backend: Backend) -> int:
    """The M to group rows by, for a step of `tokens` tokens that each choose `top_k` of these experts on average."""
    # The training kernels take the same blocks, and still run if this op's kernel has failed its check.
    return dataclasses.replace(backend, failed=frozenset()).module(__name__).block_rows(tokens, top_k, experts)


def unsupported(width: int, hidden: int, dtype: DTypeLike, backend: Backend) -> str | None:
    """Why the back end cannot run experts of this shape, or None if it can."""
    return backend.unsupported(__name__, width, hidden, dtype)


def unsupported_quantised(width: int, hidden: int, dtype: DTypeLike, backend: Backend) -> str | None:
    """Why the back end cannot run them quantised, given that it can otherwise. Only Pallas kernels have limits."""
    return backend.module(__name__).unsupported_quantised(width, hidden, dtype) if backend.is_pallas(__name__) else None


def unsupported_coded(slot: Slot, dtype: DTypeLike, backend: Backend) -> str | None:
    """The same for coded experts."""
    return backend.module(__name__).unsupported_coded(slot, dtype) if backend.is_pallas(__name__) else None


def fuses(backend: Backend, under_lora: bool = False) -> bool:
    """Whether the back end's `expert_ffn` takes `Packed` weights, or `under_lora` its `expert_train`."""
    if under_lora:
        return backend.family("expert_train") == "pallas-gpu"
    return backend.has_kernel(__name__)


def check_weights(weights: Weights | Packed, hidden: int, backend: Backend) -> None:
    if weights.shape[1] != 3 or weights.shape[3] != hidden:
        raise ValueError(f"rows of {hidden} and weights {weights.shape} do not fit together")
    if isinstance(weights, Packed | Quantised | Coded):
        weights.check()
    if isinstance(weights, Packed) and not fuses(backend):
        raise ValueError(f"the {backend.name} expert kernel does not take packed weights; unpack them first")


def expert_ffn(
    rows: jax.Array,
    weights: Weights | Packed,
    table: jax.Array,
    groups: Groups,
    out: jax.Array,
    *,
    activation: Activation,
    backend: Backend,
) -> jax.Array:
    """Computes `down(activation(gate(x), up(x)))` for the blocks of every expert that has a slot.

    Products accumulate in float32; the input of `down` and the result are rounded to the type of `rows`. A block's bits
    depend only on its rows and its expert's weights, so calls with different tables add up to the same result.

    Args:
      rows: [B, M, H], from `dispatch`.
      weights: [S, 3, F, H], the slots of all layers. Only those in use are read. They may be `Quantised`, `Coded`,
        or `Packed` where `packing.fuses`.
      table: [E], each expert's slot, or -1 to leave its blocks alone.
      groups: The grouping that `rows` follows.
      out: [B, M, H], updated in place.

    Returns:
      `out`, with the computed blocks replaced.
    """
    if out.shape != rows.shape:
        raise ValueError(f"rows {rows.shape} and out {out.shape} do not fit together")
    check_weights(weights, rows.shape[2], backend)
    with jax.named_scope("expert_ffn"):
        work = list_work(groups.block_experts, table)
        compute = backend.module(__name__).expert_ffn
        return compute(rows, weights, work, out, activation=activation, **backend.options(__name__))
