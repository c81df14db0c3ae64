"""The delta rule and its gradient on a TPU, as products of whole chunks. A head's state stays in VMEM between them.

The forward kernel also writes the state before each chunk. From it, the backward kernel computes that chunk again and
pulls the gradient through it, from the last chunk to the first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ..delta_rule.chunks import advance_head
from ..delta_rule.inputs import Sizes, shared_heads
from ..delta_rule.tpu import unsupported as unsupported
from ..tpu.common import LANES, Ref, compiler_params

_CHUNK = LANES  # Tokens, so that every matrix is one square of the matrix unit.


def recur(convolved: jax.Array, log_decay: jax.Array, strength: jax.Array, sizes: Sizes) -> jax.Array:
    tokens = len(convolved)
    convolved, *gates = (jnp.pad(x, ((0, -tokens % _CHUNK), (0, 0))) for x in (convolved, log_decay, strength))
    vectors = (x.reshape(len(x), -1) for x in shared_heads(convolved, sizes))
    return _recur(*vectors, *(x.T[:, None] for x in gates))[:tokens].reshape(tokens, -1, LANES)


@jax.custom_vjp
def _recur(*inputs: jax.Array) -> jax.Array:
    """q, k and v are [T, their heads * LANES], and the two gates [value heads, 1, T]."""
    return _forward(*inputs)[0]


def _forward(*inputs: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    def take(given: Sequence[Ref], results: Sequence[Ref], state: Ref) -> None:
        out, before = results
        before[...] = state[...]
        state[...], out[...] = advance_head(*(ref[...] for ref in (state, *given)))

    out, states = _over_chunks(take, inputs, [inputs[2]] * 2, backwards=False)  # A state has a chunk of values' shape.
    return out, (states, *inputs)


def _backward(saved: tuple[jax.Array, ...], d_out: jax.Array) -> tuple[jax.Array, ...]:
    def take(given: Sequence[Ref], slopes: Sequence[Ref], d_state: Ref) -> None:
        _, pull_back = jax.vjp(advance_head, *(ref[...] for ref in given[1:]))
        for ref, slope in zip((d_state, *slopes), pull_back((d_state[...], given[0][...])), strict=True):
            ref[...] = slope

    _, q, _, v, *gates = saved
    d_q, d_k, *others = _over_chunks(take, (d_out, *saved), [v, v, v, *gates], backwards=True)
    by_group = len(q), q.shape[1] // LANES, -1, LANES
    return *(x.reshape(by_group).sum(2).reshape(q.shape) for x in (d_q, d_k)), *others


def _over_chunks(
    take: Callable[..., None], given: Sequence[jax.Array], like: Sequence[jax.Array], backwards: bool
) -> list[jax.Array]:
    """Arrays `like` those, from `take(given, results, carried)` on each value head's chunks. It carries a square."""
    heads, _, tokens = given[-1].shape
    chunks = tokens // _CHUNK

    def block_of(array: jax.Array) -> pl.BlockSpec:
        def chunk(turn: Any) -> Any:
            return chunks - 1 - turn if backwards else turn

        if array.ndim == 3:
            return pl.BlockSpec((None, 1, _CHUNK), lambda head, turn: (head, 0, chunk(turn)))
        group = heads * LANES // array.shape[1]
        return pl.BlockSpec((_CHUNK, LANES), lambda head, turn: (chunk(turn), jax.lax.div(head, group)))

    def kernel(*refs: Ref) -> None:
        carried = refs[-1]
        pl.when(pl.program_id(1) == 0)(lambda: carried.__setitem__(..., jnp.zeros(carried.shape, carried.dtype)))
        take(refs[: len(given)], refs[len(given) : -1], carried)

    return pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like],
        grid=(heads, chunks),
        in_specs=list(map(block_of, given)),
        out_specs=list(map(block_of, like)),
        scratch_shapes=[pltpu.VMEM((LANES, LANES), jnp.float32)],
        compiler_params=compiler_params("parallel", "arbitrary"),
        name=f"pagedmoe_delta_{'backward' if backwards else 'forward'}",
    )(*given)


_recur.defvjp(_forward, _backward)
