"""A layer's experts under LoRA, with a backward pass that fetches the frozen weights again instead of keeping them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..kernels import expert_train, grouped_matmul
from ..kernels.backend import Backend
from ..kernels.expert_ffn.groups import Groups, combine, dispatch
from ..kernels.expert_train.arrays import Backward, Forward, Inputs
from ..kernels.numerics import Activation, from_storage, to_storage
from ..paging.streaming import ExpertStream
from .factors import Pair


class Trained(NamedTuple):
    """The operands that get a gradient."""

    x: jax.Array  # [T, H]
    gates: jax.Array  # [T, K]
    gate_up: Pair | None
    down: Pair | None


class Fixed(NamedTuple):
    stream: ExpertStream
    layer: jax.Array
    groups: Groups
    gate_up_mask: jax.Array | None  # [T, H] LoRA's dropout. A token has one mask for all of its experts.
    down_mask: jax.Array | None  # [T, F]


class _Rows:
    """The operands as the kernels take them."""

    def __init__(self, trained: Trained, fixed: Fixed, width: int, backend: Backend) -> None:
        self.shrink, self.expand, self.outer = (
            partial(product, groups=fixed.groups, backend=backend)
            for product in (grouped_matmul.shrink, grouped_matmul.expand, grouped_matmul.outer)
        )
        self.groups = fixed.groups
        self.gate_up, self.down = jax.tree.map(lambda x: x.astype(trained.x.dtype), (trained.gate_up, trained.down))
        rows = dispatch(trained.x, fixed.groups)
        self.no_shift = jnp.zeros((*rows.shape[:2], width), rows.dtype)
        self.inputs = Inputs(rows, self.no_shift, self.no_shift)
        if self.gate_up is not None:
            self.halves = jnp.split(self.gate_up.b, 2, axis=-1)
            self.dropped = self.drop(rows, fixed.gate_up_mask)
            self.low = self.shrink(self.dropped, self.gate_up.a)
            self.inputs = Inputs(rows, *(self.expand(self.low, half) for half in self.halves))

    def drop(self, rows: jax.Array, mask: jax.Array | None) -> jax.Array:
        return rows if mask is None else rows * dispatch(mask, self.groups)

    def empty(self) -> tuple[jax.Array, jax.Array]:
        """[B, M, H] and [B, M, F]"""
        return jnp.empty_like(self.inputs.rows), jnp.empty_like(self.no_shift)


def _run[R](
    kernel: Callable[..., R], operands: tuple, results: R, fixed: Fixed, activation: Activation, backend: Backend
) -> R:
    """Arrays cross the loop over waves in their storage type. A CPU would otherwise convert them all in each wave."""

    def stored(tree: Any) -> Any:
        return jax.tree.map(lambda array: to_storage(array, backend.storage_dtype(array.dtype)), tree)

    def compute(weights: jax.Array, table: jax.Array, results: R) -> R:
        values, results = jax.tree.map(from_storage, (stored_operands, results))
        return stored(kernel(*values, weights, table, fixed.groups, results, activation=activation, backend=backend))

    stored_operands = stored(operands)
    return jax.tree.map(from_storage, fixed.stream.run(fixed.layer, compute, stored(results), backend))


def _once_ready(operand: jax.Array, fixed: Fixed) -> tuple[jax.Array, Fixed]:
    """Ties the layer's number to `operand`, or the compiler fetches for several layers at once, into more buffers."""
    operand, layer = lax.optimization_barrier((operand, fixed.layer))
    return operand, fixed._replace(layer=layer)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def mix_experts(trained: Trained, fixed: Fixed, width: int, activation: Activation, backend: Backend) -> jax.Array:
    """[T, H]: the outputs of each token's experts, weighted by its gates."""
    x, fixed = _once_ready(trained.x, fixed)
    rows = _Rows(trained._replace(x=x), fixed, width, backend)

    out, inner = _run(expert_train.forward, (rows.inputs,), Forward(*rows.empty()), fixed, activation, backend)
    if rows.down is not None:
        out += rows.expand(rows.shrink(rows.drop(inner, fixed.down_mask), rows.down.a), rows.down.b)
    return combine(out, trained.gates, fixed.groups)


def _forward(trained: Trained, fixed: Fixed, *static: Any) -> tuple[jax.Array, tuple[Trained, Fixed]]:
    return mix_experts(trained, fixed, *static), (trained, fixed)


def _backward(
    width: int, activation: Activation, backend: Backend, saved: tuple[Trained, Fixed], d_mixed: jax.Array
) -> tuple[Trained, None]:
    """Cotangents of rows leave out their gate until the end, so the gate's own gradient needs no expert's output."""
    trained, (d_mixed, fixed) = saved[0], _once_ready(d_mixed, saved[1])
    groups, rows = fixed.groups, _Rows(trained, fixed, width, backend)
    d_out, d_inner_shift = dispatch(d_mixed, groups), rows.no_shift
    d_down_low = None
    if rows.down is not None:
        d_down_low = rows.shrink(d_out, rows.down.b)
        d_inner_shift = rows.drop(rows.expand(d_down_low, rows.down.a), fixed.down_mask)

    wide, narrow = rows.empty()
    results = Backward(wide, narrow, narrow, narrow, narrow)
    back = _run(expert_train.backward, (rows.inputs, d_out, d_inner_shift), results, fixed, activation, backend)
    d_row_gates = (back.d_inner.astype(jnp.float32) * back.inner).sum(-1)
    d_gates = d_row_gates.reshape(-1).at[groups.pair_rows].get(mode="fill", fill_value=0)
    row_gates = jnp.zeros(d_row_gates.size).at[groups.pair_rows].set(trained.gates, mode="drop")

    def gradient(low: jax.Array, wide: jax.Array) -> jax.Array:
        return rows.outer((low * row_gates.reshape(*low.shape[:2], 1)).astype(low.dtype), wide)

    d_rows, d_gate_up, d_down = back.d_rows, None, None
    if rows.down is not None and d_down_low is not None:
        inner = rows.drop(back.inner, fixed.down_mask)
        d_down = Pair(gradient(d_down_low, inner), gradient(rows.shrink(inner, rows.down.a), d_out))
    if rows.gate_up is not None:
        d_low = rows.shrink(back.d_gate, rows.halves[0]) + rows.shrink(back.d_up, rows.halves[1])
        d_halves = [gradient(rows.low, d_half) for d_half in (back.d_gate, back.d_up)]
        d_gate_up = Pair(gradient(d_low, rows.dropped), lax.concatenate(d_halves, 2))
        d_rows += rows.drop(rows.expand(d_low, rows.gate_up.a), fixed.gate_up_mask)
    return Trained(combine(d_rows, trained.gates, groups), d_gates, d_gate_up, d_down), None


mix_experts.defvjp(_forward, _backward)
