"""Training attention as three TPU kernels: the forward pass, the queries' gradient, and the keys' and values'.

Queries are laid out [G, T * Q / G, D], so the rows that read one key/value head form a matrix. Each kernel holds a
tile of rows or of keys while the tiles of the other kind that it meets pass by, so every sum has a fixed order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ..online_softmax import MASKED, rows_by_kv_head, rows_by_token
from ..tpu.common import (
    LANES,
    LOG2_E,
    VMEM_BUDGET,
    Ref,
    Softmax,
    balanced_tile,
    compiler_params,
    matmul,
    round_up,
    unsupported_dtype,
    widen,
)

_TILES = (512, 256, 128)


class _Plan(NamedTuple):
    """Square tiles of rows by keys."""

    tile: int
    tokens: int  # Padded to whole tiles.
    kv_heads: int
    bounds: jax.Array  # [1, 2, rows] the first and the last key of each row.

    def to_rows(self, x: jax.Array) -> jax.Array:
        return rows_by_kv_head(jnp.pad(x, ((0, self.tokens - len(x)), (0, 0), (0, 0))), self.kv_heads)

    def from_rows(self, x: jax.Array, tokens: int) -> jax.Array:
        return rows_by_token(x, self.tokens)[:tokens]

    def key_tiles(self) -> tuple[jax.Array, jax.Array]:
        """The first and the last tile of keys that each tile of rows sees."""
        return self.bounds[0, 0, :: self.tile] // self.tile, self.bounds[0, 1, self.tile - 1 :: self.tile] // self.tile

    def row_tiles(self) -> tuple[jax.Array, jax.Array]:
        """The first and the last tile of rows that sees each tile of keys."""
        (first, last), keys = self.key_tiles(), jnp.arange(self.tokens // self.tile)[:, None]
        return (last < keys).sum(1, dtype=jnp.int32), (first <= keys).sum(1, dtype=jnp.int32) - 1


class _Step(NamedTuple):
    opens: jax.Array  # The first step for the held tile.
    meets: jax.Array  # Whether a tile passes in this step.
    closes: jax.Array
    held: jax.Array  # Index of the held tile's first row or key.
    passing: jax.Array  # The same for the passing tile.


class _Side(NamedTuple):
    """Arrays that are cut into the same tiles."""

    matrices: Sequence[Any] = ()  # Each [G, length, D].
    vectors: Sequence[Any] = ()  # Each [G or 1, n, length], with a few numbers for each row.


def unsupported(heads: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> str | None:
    if _largest_tile(head_size, dtype) is None:
        return f"no tile of heads of size {head_size} fits in VMEM"
    return unsupported_dtype(dtype)


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, first_keys: jax.Array, *, scale: float
) -> tuple[jax.Array, jax.Array]:
    tokens, heads, head_size = q.shape
    plan = _plan(q, k, first_keys)
    q, k, v = map(plan.to_rows, (q, k, v))
    (out,), (log_sums,) = _sweep(
        functools.partial(_forward_kernel, scale=scale),
        plan.key_tiles(),
        held=_Side([q], [plan.bounds]),
        passing=_Side([k, v]),
        results=_Side([q], [jax.ShapeDtypeStruct((len(q), 1, q.shape[1]), jnp.float32)]),
        scratch=[Softmax.scratch((plan.tile,), head_size), pltpu.VMEM((2, plan.tile, LANES), jnp.int32)],
        name="pagedmoe_flash_forward",
    )
    log_sums = log_sums.reshape(plan.kv_heads, plan.tokens, -1).swapaxes(1, 2).reshape(heads, -1)
    return plan.from_rows(out, tokens), log_sums[:, :tokens]


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    first_keys: jax.Array,
    out: jax.Array,
    log_sums: jax.Array,
    d_out: jax.Array,
    *,
    scale: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    tokens, _, head_size = q.shape
    plan = _plan(q, k, first_keys)
    mean_d_weights = (out.astype(jnp.float32) * d_out).sum(-1)  # What the softmax's gradient subtracts from each row.
    statistics = plan.to_rows(jnp.stack([log_sums.T * LOG2_E, mean_d_weights], axis=-1)).swapaxes(1, 2)
    q, k, v, d_out = map(plan.to_rows, (q, k, v, d_out))
    rows, keys = _Side([q, d_out], [plan.bounds, statistics]), _Side([k, v])
    total = pltpu.VMEM((plan.tile, head_size), jnp.float32)
    (d_q,), _ = _sweep(
        functools.partial(_query_gradient_kernel, scale=scale),
        plan.key_tiles(),
        held=rows,
        passing=keys,
        results=_Side([q]),
        scratch=[total, *(pltpu.VMEM((2, plan.tile, LANES), vector.dtype) for vector in rows.vectors)],
        name="pagedmoe_flash_backward_q",
    )
    (d_k, d_v), _ = _sweep(
        functools.partial(_key_gradient_kernel, scale=scale),
        plan.row_tiles(),
        held=keys,
        passing=rows,
        results=keys,
        scratch=[total, total],
        name="pagedmoe_flash_backward_kv",
    )
    return plan.from_rows(d_q, tokens), plan.from_rows(d_k, tokens), plan.from_rows(d_v, tokens)


def _largest_tile(head_size: int, dtype: DTypeLike) -> int | None:
    """The keys' gradient needs the most: six double buffers, two sums, their increments and a few tiles of scores."""
    per_row = round_up(head_size, LANES) * (12 * jnp.dtype(dtype).itemsize + 16)
    return next((tile for tile in _TILES if tile * (per_row + 16 * tile) <= VMEM_BUDGET), None)


def _plan(q: jax.Array, k: jax.Array, first_keys: jax.Array) -> _Plan:
    (tokens, heads, head_size), kv_heads = q.shape, k.shape[1]
    largest = _largest_tile(head_size, q.dtype)
    if largest is None:
        raise ValueError(f"no tile of queries {q.shape} fits in VMEM")
    tile = min(largest, tokens)
    index = jnp.arange(round_up(tokens, tile), dtype=jnp.int32)
    bounds = jnp.stack([index.at[:tokens].set(first_keys), index])  # A padding token sees only itself.
    return _Plan(tile, len(index), kv_heads, jnp.repeat(bounds, heads // kv_heads, axis=1)[None])


def _sweep(
    kernel: Callable[..., None],
    spans: tuple[jax.Array, jax.Array],
    *,
    held: _Side,
    passing: _Side,
    results: _Side,
    scratch: Sequence[Any],
    name: str,
) -> _Side:
    """For each head and held tile i, runs `kernel` on the passing tiles from `spans[0][i]` to `spans[1][i]`.

    Every held tile gets as many steps as the longest span. Its spare ones move no data, and come first so that the next
    held tile loads during a step that computes.
    """
    kv_heads, length, _ = held.matrices[0].shape
    tiles = len(spans[0])
    tile = length // tiles

    def locate(outer: jax.Array, inner: jax.Array, firsts: Ref, lasts: Ref, steps: Ref) -> tuple[jax.Array, ...]:
        """The held tile, the passing tile, and whether this step is the one in which they meet."""
        index = balanced_tile(outer, tiles)
        wanted = lasts[index] - (steps[0] - 1 - inner)
        return index, jnp.maximum(wanted, firsts[index]), wanted >= firsts[index]

    def specs(side: _Side, which: int) -> _Side:
        def spec(x: Any, axis: int) -> pl.BlockSpec:
            def index_map(outer: jax.Array, head: jax.Array, *rest: Any) -> tuple[Any, ...]:
                index, head = locate(outer, *rest)[which], jnp.minimum(head, x.shape[0] - 1)
                return (head, index, 0) if axis == 1 else (head, 0, index)

            return pl.BlockSpec((None, tile, x.shape[2]) if axis == 1 else (None, x.shape[1], tile), index_map)

        return _Side([spec(x, 1) for x in side.matrices], [spec(x, 2) for x in side.vectors])

    def run_step(firsts: Ref, lasts: Ref, steps: Ref, *refs: Any) -> None:
        inner = pl.program_id(2)
        held, passing, meets = locate(pl.program_id(0), inner, firsts, lasts, steps)
        kernel(_Step(inner == 0, meets, inner == steps[0] - 1, held * tile, passing * tile), *refs)

    steps = (spans[1] - spans[0]).max(keepdims=True) + 1
    held, passing, results = (_Side(*map(list, side)) for side in (held, passing, results))
    return pl.pallas_call(
        run_step,
        out_shape=[jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(tiles, kv_heads, steps[0]),
            in_specs=[specs(held, 0), specs(passing, 1)],
            out_specs=[specs(results, 0)],
            scratch_shapes=scratch,
        ),
        compiler_params=compiler_params("parallel", "parallel", "arbitrary"),
        name=name,
    )(*spans, steps, held, passing)[0]


def _store_columns(vectors: Ref, columns: Ref) -> None:
    """[n, rows] to [n, rows, LANES] with equal lanes. In HBM that form would be larger than the queries."""
    values = vectors[...]
    for index in range(len(values)):
        columns[index] = jnp.broadcast_to(values[index : index + 1], (LANES, values.shape[1])).T


def _scores(a: jax.Array, b: jax.Array, scale: float, first: jax.Array, last: jax.Array, key_axis: int) -> jax.Array:
    """`a @ b^T` scaled, in base 2, and masked outside keys `first` to `last` of the tile."""
    scores = matmul(a, b, "nt") * (scale * LOG2_E)
    keys = lax.broadcasted_iota(jnp.int32, scores.shape, key_axis)
    return jnp.where((first <= keys) & (keys <= last), scores, MASKED)


def _forward_kernel(
    step: _Step, rows: _Side, keys: _Side, results: _Side, softmax: Softmax, bounds: Ref, *, scale: float
) -> None:
    (q,), (k, v), (out,), (log_sums,) = rows.matrices, keys.matrices, results.matrices, results.vectors

    @pl.when(step.opens)
    def _open() -> None:
        softmax.reset(...)
        _store_columns(rows.vectors[0], bounds)

    @pl.when(step.meets)
    def _meet() -> None:
        first, last = (widen(bound - step.passing, k.shape[0]) for bound in bounds[...])
        softmax.add(..., _scores(q[...], k[...], scale, first, last, key_axis=1), v[...])

    @pl.when(step.closes)
    def _close() -> None:
        out[...] = softmax.result(...).astype(out.dtype)
        log_sums[...] = (softmax.peak[...] / LOG2_E + jnp.log(softmax.total(...))).T[:1]


def _query_gradient_kernel(
    step: _Step, rows: _Side, keys: _Side, results: _Side, total: Ref, bounds: Ref, statistics: Ref, *, scale: float
) -> None:
    (q, d_out), (k, v), (d_q,) = rows.matrices, keys.matrices, results.matrices

    @pl.when(step.opens)
    def _open() -> None:
        total[...] = jnp.zeros(total.shape, total.dtype)
        _store_columns(rows.vectors[0], bounds)
        _store_columns(rows.vectors[1], statistics)

    @pl.when(step.meets)
    def _meet() -> None:
        first, last = (widen(bound - step.passing, k.shape[0]) for bound in bounds[...])
        log_sums, mean_d_weights = (widen(column, k.shape[0]) for column in statistics[...])
        weights = jnp.exp2(_scores(q[...], k[...], scale, first, last, key_axis=1) - log_sums)
        d_scores = weights * (matmul(d_out[...], v[...], "nt") - mean_d_weights)
        total[...] += matmul(d_scores.astype(k.dtype), k[...])

    @pl.when(step.closes)
    def _close() -> None:
        d_q[...] = (total[...] * scale).astype(d_q.dtype)


def _key_gradient_kernel(
    step: _Step, keys: _Side, rows: _Side, results: _Side, k_total: Ref, v_total: Ref, *, scale: float
) -> None:
    """Scores are [keys, rows] here, so that no product transposes them."""
    (q, d_out), (k, v), (d_k, d_v) = rows.matrices, keys.matrices, results.matrices

    @pl.when(step.opens)
    def _open() -> None:
        k_total[...] = v_total[...] = jnp.zeros(k_total.shape, k_total.dtype)

    @pl.when(step.meets)
    def _meet() -> None:
        bounds, statistics = rows.vectors[0][...] - step.held, rows.vectors[1][...]
        weights = jnp.exp2(_scores(k[...], q[...], scale, bounds[:1], bounds[1:], key_axis=0) - statistics[:1])
        d_scores = weights * (matmul(v[...], d_out[...], "nt") - statistics[1:])
        v_total[...] += matmul(weights.astype(v.dtype), d_out[...])
        k_total[...] += matmul(d_scores.astype(k.dtype), q[...])

    @pl.when(step.closes)
    def _close() -> None:
        d_k[...] = (k_total[...] * scale).astype(d_k.dtype)
        d_v[...] = v_total[...].astype(d_v.dtype)
