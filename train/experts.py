"""A layer's experts in training, with a backward pass that fetches the weights again instead of keeping them."""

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
from ..models.network.biases import ExpertBiases
from ..paging.stream.training import ExpertStream


class Pair(NamedTuple):
    """LoRA's factors, as in `Factors`, in float32."""

    a: Any
    b: Any


class Changes(NamedTuple):
    """What is trained in a layer's experts. Their module's adapter is a function from the tokens [T, H] to this."""

    gate_up: Pair | None = None
    down: Pair | None = None
    # Zeros [E, F, H] that stand for a change to gate, up and down. They are never read, but have the weights' gradient.
    matrices: tuple[jax.Array, ...] | None = None
    masks: tuple[jax.Array | None, ...] = (None, None)  # As in `Fixed`.


class Trained(NamedTuple):
    """The operands that get a gradient."""

    x: jax.Array  # [T, H]
    gates: jax.Array  # [T, K]
    biases: ExpertBiases | None
    gate_up: Pair | None
    down: Pair | None
    matrices: tuple[jax.Array, ...] | None


class Source(NamedTuple):
    """Where the frozen weights come from. All chunks share each fetch."""

    stream: ExpertStream
    layer: jax.Array


class Fixed(NamedTuple):
    groups: Groups
    gate_up_mask: jax.Array | None  # [T, H] LoRA's dropout. A token has one mask for all of its experts.
    down_mask: jax.Array | None  # [T, F]


class _Operands:
    """A chunk's operands as the kernels take them."""

    def __init__(self, trained: Trained, fixed: Fixed, width: int, backend: Backend) -> None:
        self.shrink, self.expand, self.outer = (
            partial(product, groups=fixed.groups, backend=backend)
            for product in (grouped_matmul.shrink, grouped_matmul.expand, grouped_matmul.outer)
        )
        self.trained, self.fixed, self.groups, self.gates = trained, fixed, fixed.groups, trained.gates
        self.gate_up, self.down = jax.tree.map(lambda x: x.astype(trained.x.dtype), (trained.gate_up, trained.down))
        rows = dispatch(trained.x, fixed.groups)
        self.no_shift = jnp.zeros((*rows.shape[:2], width), rows.dtype)
        shifts = trained.biases.shifts(fixed.groups, len(trained.x)) if trained.biases else [self.no_shift] * 2
        if self.gate_up is not None:
            self.halves = jnp.split(self.gate_up.b, 2, axis=-1)
            self.dropped = self.drop(rows, fixed.gate_up_mask)
            self.low = self.shrink(self.dropped, self.gate_up.a)
            shifts = [shift + self.expand(self.low, half) for shift, half in zip(shifts, self.halves, strict=True)]
        self.inputs = Inputs(rows, *shifts)

    def drop(self, rows: jax.Array, mask: jax.Array | None) -> jax.Array:
        return rows if mask is None else rows * dispatch(mask, self.groups)

    def empty(self) -> tuple[jax.Array, jax.Array]:
        """[B, M, H] and [B, M, F]"""
        return jnp.empty_like(self.inputs.rows), jnp.empty_like(self.no_shift)

    def mixed(self, results: Forward) -> jax.Array:
        out = results.out
        if self.down is not None:
            out += self.expand(self.shrink(self.drop(results.inner, self.fixed.down_mask), self.down.a), self.down.b)
        return combine(out, self.gates, self.groups)


class _Pullback:
    """Cotangents of rows leave out their gate until the end, so the gate's own gradient needs no expert's output."""

    def __init__(self, rows: _Operands, d_mixed: jax.Array) -> None:
        self.rows, self.d_out, d_inner_shift = rows, dispatch(d_mixed, rows.groups), rows.no_shift
        if rows.down is not None:
            self.d_down_low = rows.shrink(self.d_out, rows.down.b)
            d_inner_shift = rows.drop(rows.expand(self.d_down_low, rows.down.a), rows.fixed.down_mask)
        wide, narrow = rows.empty()
        operands = rows.inputs, self.d_out, d_inner_shift
        self.call = _Arguments(operands, rows.groups, Backward(wide, narrow, narrow, narrow, narrow))

    def gradients(self, back: Backward) -> Trained:
        rows, groups = self.rows, self.rows.groups
        d_row_gates = (back.d_inner.astype(jnp.float32) * back.inner).sum(-1)
        d_gates = d_row_gates.reshape(-1).at[groups.pair_rows].get(mode="fill", fill_value=0)
        row_gates = jnp.zeros(d_row_gates.size).at[groups.pair_rows].set(rows.gates, mode="drop")

        def gradient(low: jax.Array, wide: jax.Array) -> jax.Array:
            return rows.outer((low * row_gates.reshape(*low.shape[:2], 1)).astype(low.dtype), wide)

        d_rows, d_gate_up, d_down = back.d_rows, None, None
        if rows.down is not None:
            inner = rows.drop(back.inner, rows.fixed.down_mask)
            d_down = Pair(gradient(self.d_down_low, inner), gradient(rows.shrink(inner, rows.down.a), self.d_out))
        if rows.gate_up is not None:
            d_low = rows.shrink(back.d_gate, rows.halves[0]) + rows.shrink(back.d_up, rows.halves[1])
            d_halves = [gradient(rows.low, d_half) for d_half in (back.d_gate, back.d_up)]
            d_gate_up = Pair(gradient(d_low, rows.dropped), lax.concatenate(d_halves, 2))
            d_rows += rows.drop(rows.expand(d_low, rows.gate_up.a), rows.fixed.gate_up_mask)
        d_biases = d_matrices = None
        if rows.trained.biases is not None:
            ones = jnp.ones_like(back.d_gate[..., :1])
            d_biases = ExpertBiases(*(gradient(ones, x)[:, 0].astype(ones.dtype) for x in (back.d_gate, back.d_up)))
        if rows.trained.matrices is not None:
            wide = rows.inputs.rows, rows.inputs.rows, self.d_out
            d_matrices = tuple(map(gradient, (back.d_gate, back.d_up, back.inner), wide))
        return Trained(combine(d_rows, rows.gates, groups), d_gates, d_biases, d_gate_up, d_down, d_matrices)


class _Arguments(NamedTuple):
    """A kernel's arguments for one chunk, but for the weights and their table."""

    operands: tuple
    groups: Groups
    results: Any


def _run(
    kernel: Callable[..., Any], calls: list[_Arguments], source: Source, activation: Activation, backend: Backend
) -> Any:
    """Arrays cross the loop over waves in their storage type. A CPU would otherwise convert them all in each wave."""

    def stored(tree: Any) -> Any:
        return jax.tree.map(lambda array: to_storage(array, backend.storage_dtype(array.dtype)), tree)

    def compute(weights: jax.Array, table: jax.Array, results: list[Any]) -> list[Any]:
        chunks = zip(calls, *jax.tree.map(from_storage, (operands, results)), strict=True)
        return [
            stored(kernel(*values, weights, table, call.groups, so_far, activation=activation, backend=backend))
            for call, values, so_far in chunks
        ]

    operands, results = stored([call.operands for call in calls]), stored([call.results for call in calls])
    return jax.tree.map(from_storage, source.stream.run(source.layer, compute, results, backend))


def _once_ready(operand: jax.Array, source: Source) -> tuple[jax.Array, Source]:
    """Ties the layer's number to `operand`, or the compiler fetches for several layers at once, into more buffers."""
    operand, layer = lax.optimization_barrier((operand, source.layer))
    return operand, source._replace(layer=layer)


@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def mix_experts(
    trained: list[Trained], fixed: list[Fixed], source: Source, width: int, activation: Activation, backend: Backend
) -> list[jax.Array]:
    """For each chunk of tokens, [T, H]: the outputs of each token's experts, weighted by its gates."""
    x, source = _once_ready(trained[0].x, source)
    chunks = [
        _Operands(*chunk, width, backend) for chunk in zip([trained[0]._replace(x=x), *trained[1:]], fixed, strict=True)
    ]
    calls = [_Arguments((rows.inputs,), rows.groups, Forward(*rows.empty())) for rows in chunks]
    return list(map(_Operands.mixed, chunks, _run(expert_train.forward, calls, source, activation, backend)))


def _forward(*arguments: Any) -> tuple[list[jax.Array], Any]:
    return mix_experts(*arguments), arguments[:3]


def _backward(
    width: int, activation: Activation, backend: Backend, saved: Any, d_mixed: list[jax.Array]
) -> tuple[list[Trained], None, None]:
    trained, fixed, source = saved
    d_first, source = _once_ready(d_mixed[0], source)
    rows = (_Operands(*chunk, width, backend) for chunk in zip(trained, fixed, strict=True))
    chunks = list(map(_Pullback, rows, [d_first, *d_mixed[1:]]))
    results = _run(expert_train.backward, [chunk.call for chunk in chunks], source, activation, backend)
    return list(map(_Pullback.gradients, chunks, results)), None, None


mix_experts.defvjp(_forward, _backward)
