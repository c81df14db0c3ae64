"""A step of the delta rule as one TPU kernel, a token after another.

A head is a row of lanes, so a token's channels are a small matrix. A sequence's block stays in VMEM from its first
token to its last. Meanwhile the next sequence's block arrives, and that of the one before leaves.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ..numerics import compact
from ..paged_attention.sequences import Sequences, locate_tokens
from ..tpu.common import IN_HBM, LANES, Ref, compiler_params, round_up, unsupported_dtype
from .inputs import EPSILON, Inputs, Sizes

_TILE = 64  # Tokens.
_BUFFERS = 3
_NONE = -1


class _Route(NamedTuple):
    """Which blocks a step reads and writes. A sequence's *turn* counts only those that have tokens."""

    counts: Any  # [2] the real tokens and the turns.
    sources: Any  # [R] by turn: the block that it goes on from, or `_NONE` at position 0.
    starts: Any  # [R + 1] by turn: its first token.
    turns: Any  # [T]
    targets: Any  # [T] the block that keeps the state after a token, or `_NONE`.


def unsupported(sizes: Sizes, dtype: DTypeLike) -> str | None:
    if (sizes.key_size, sizes.value_size) != (LANES, LANES):
        return f"the recurrence has keys of {sizes.key_size} and values of {sizes.value_size}, not {LANES}"
    return unsupported_dtype(dtype)


def step(
    inputs: Inputs, cache: jax.Array, layer: jax.Array, route: _Route, sizes: Sizes
) -> tuple[jax.Array, jax.Array]:
    tokens, rows = len(inputs.channels), sizes.channels // LANES
    tile = min(tokens, _TILE)
    padded = round_up(tokens, tile)
    channels, gates = (
        jnp.pad(x.astype(jnp.float32), ((0, padded - tokens), (0, 0)))
        for x in (inputs.channels, jnp.concatenate([jnp.exp(inputs.log_decay), inputs.strength], 1))
    )
    arguments = route, jnp.atleast_1d(layer), channels.reshape(padded, rows, LANES), gates
    arguments += inputs.weights.reshape(sizes.taps, rows, LANES), cache

    def by_tile(*shape: int, **options: Any) -> pl.BlockSpec:
        return pl.BlockSpec((tile, *shape), lambda index, *_: (index, *[0] * len(shape)), **options)

    out, cache = pl.pallas_call(
        functools.partial(_kernel, sizes=sizes),
        out_shape=[
            jax.ShapeDtypeStruct((padded, sizes.value_heads, LANES), jnp.float32),
            jax.ShapeDtypeStruct(cache.shape, cache.dtype),
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(padded // tile,),
            in_specs=[by_tile(rows, LANES), by_tile(gates.shape[1], memory_space=pltpu.SMEM), pl.BlockSpec(), IN_HBM],
            out_specs=[by_tile(sizes.value_heads, LANES), IN_HBM],
            scratch_shapes=[
                pltpu.VMEM((_BUFFERS, *sizes.block_shape[1:]), jnp.float32),
                pltpu.SemaphoreType.DMA((_BUFFERS,)),
            ],
        ),
        input_output_aliases={len(jax.tree.leaves(arguments)) - 1: 1},
        compiler_params=compiler_params("arbitrary"),
        name="pagedmoe_delta_rule",
    )(*arguments)
    return out[:tokens].astype(inputs.channels.dtype), cache


def arrange(sequences: Sequences, tokens: int) -> _Route:
    (starts, lengths, table), counts = sequences, jnp.diff(sequences.query_starts)
    (order, turns), (owners, positions, _) = compact(counts > 0), locate_tokens(sequences, tokens)
    kept = table[owners, 1::2] == positions[:, None] + 1
    return _Route(
        counts=jnp.stack([starts[-1], turns]).astype(jnp.int32),
        sources=jnp.where(lengths > counts, table[:, 0], _NONE)[order],
        starts=jnp.append(jnp.where(counts > 0, starts[:-1], starts[-1])[order], starts[-1]),
        turns=(jnp.cumsum(counts > 0, dtype=jnp.int32) - 1)[owners],
        targets=jnp.where(kept, table[owners, 2::2], _NONE).max(1),
    )


def _kernel(
    route: _Route,
    layer_ref: Ref,
    channels: Ref,
    gates: Ref,
    weights: Ref,
    _: Ref,
    out: Ref,
    cache: Ref,
    buffers: Ref,
    copied: Ref,
    *,
    sizes: Sizes,
) -> None:
    layer, real_tokens, turns = layer_ref[0], route.counts[0], route.counts[1]
    first = pl.program_id(0) * out.shape[0]

    def load(turn: Any) -> Any:
        own, source = lax.rem(turn, _BUFFERS), jnp.maximum(route.sources[turn], 0)
        return pltpu.make_async_copy(cache.at[layer, source, 0], buffers.at[own], copied.at[own])

    def store(turn: jax.Array, target: Any = 0) -> Any:
        own = lax.rem(turn, _BUFFERS)
        return pltpu.make_async_copy(buffers.at[own], cache.at[layer, target, 0], copied.at[own])

    def start_load(turn: Any) -> None:
        pl.when(route.sources[turn] != _NONE)(lambda: load(turn).start())

    def open_turn(turn: jax.Array, block: Ref) -> None:
        pl.when(turn == 0)(lambda: start_load(turn))
        pl.when(turn >= _BUFFERS - 1)(lambda: store(turn + 1).wait())  # That buffer's last turn.
        pl.when(turn + 1 < turns)(lambda: start_load(turn + 1))
        fresh = route.sources[turn] == _NONE
        pl.when(fresh)(lambda: block.__setitem__(..., jnp.zeros(block.shape, block.dtype)))
        pl.when(~fresh)(lambda: load(turn).wait())

    def take(index: jax.Array) -> None:
        token = first + index
        turn, target = route.turns[token], route.targets[token]
        block = buffers.at[lax.rem(turn, _BUFFERS)]
        pl.when(token == route.starts[turn])(lambda: open_turn(turn, block))
        _advance(block, channels[index], weights, gates, index, out, sizes)

        @pl.when(target != _NONE)
        def _() -> None:
            is_last = token + 1 == real_tokens
            store(turn, target).start()
            pl.when((token + 1 < route.starts[turn + 1]) | is_last)(lambda: store(turn).wait())
            pl.when(is_last & (turn > 0))(lambda: store(turn - 1).wait())

    out[...] = jnp.zeros(out.shape, out.dtype)
    pl.loop(0, jnp.clip(real_tokens - first, 0, out.shape[0]))(take)


def _advance(block: Ref, own: jax.Array, weights: Ref, gates: Ref, index: jax.Array, out: Ref, sizes: Sizes) -> None:
    """Takes a block over the tile's token `index`, whose channels are `own`."""
    keys, values, rows = sizes.key_heads, sizes.value_heads, len(own)
    past = [pl.ds(values * LANES + tap * rows, rows) for tap in range(sizes.taps - 1)]
    window = [*(block[at] for at in past), own]
    for at, later in zip(past, window[1:], strict=True):
        block[at] = later
    heads = jax.nn.silu(sum(x * weights[tap] for tap, x in enumerate(window)))
    unit = heads * lax.rsqrt(jnp.square(heads).sum(1, keepdims=True) + EPSILON)
    columns = unit.T
    for head in range(values):
        key_head, at = head // (values // keys), pl.ds(head * LANES, LANES)
        q, k = (lax.slice_in_dim(columns, row, row + 1, axis=1) for row in (key_head, keys + key_head))
        state, v = block[at] * gates[index, head], lax.slice_in_dim(heads, 2 * keys + head, 2 * keys + head + 1)
        block[at] = state = state + k * (gates[index, values + head] * (v - (k * state).sum(0, keepdims=True)))
        out[index, pl.ds(head, 1)] = (q * state).sum(0, keepdims=True) * LANES**-0.5
