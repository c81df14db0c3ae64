"""The norms' GPU kernels. Both round where XLA's ops do, so only the order of a sum differs."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ..gpu import threads
from ..gpu.common import Ref, div, rem
from ..gpu.floats import e4m3_bits
from ..gpu.threads import LANES, RUN, Block, floats
from ..linear.matrix import Dense
from . import Heads, RmsNorm

_WARPS = 8  # In a block. Each takes one output of a product, or one head.


def _in_own_part(index: jax.Array, counts: Sequence[int], work: Callable[[int, jax.Array], None]) -> None:
    """Parts of so many blocks each lie in turn. Calls `work(part, the block's place in it)`."""
    for part, (first, end) in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))):
        pl.when((index >= first) & (index < end))(partial(work, part, index - first))


def _scaled(norm: RmsNorm, value: jax.Array, squares: jax.Array, size: int, place: jax.Array) -> jax.Array:
    """Value `place` of a row of `size`, whose `squares` have that sum. `norm` holds references."""
    normed = value.astype(jnp.float32) * lax.rsqrt(squares / size + norm.epsilon)
    if norm.stack is not None:
        normed *= norm.scale(norm.stack[norm.index[0], place])
    return normed.astype(value.dtype)


def project(
    x: jax.Array, norm: RmsNorm, matrices: Sequence[Dense], dtype: DTypeLike
) -> tuple[jax.Array, list[jax.Array]]:
    """Every block normalises the tokens for itself, which costs less than a launch."""
    (tokens, hidden), counts = x.shape, [-(-matrix.outputs // _WARPS) for matrix in matrices]

    def body(block: Block, inputs: Any, _: Any, outputs: Any, own_x: Ref) -> None:
        (x, norm, stacks), (normed, products) = inputs, outputs

        def squares_in(run: jax.Array) -> list[Any]:
            return [sum(value * value for value in block.read_run(x.at[token], run)) for token in range(tokens)]

        def normalise(place: jax.Array) -> None:
            for token in range(tokens):
                own_x[token, place] = value = _scaled(norm, x[token, place], squares[token], hidden, place)
                pl.when(block.index == 0)(partial(normed.__setitem__, (token, place), value))

        def multiply(part: int, tile: jax.Array) -> None:
            (stack, index), out, count = stacks[part], products[part], matrices[part].outputs

            def terms(row: jax.Array, run: jax.Array) -> list[Any]:
                weights = block.read_run(stack.at[index[0], jnp.minimum(tile * _WARPS + row, count - 1)], run)
                rows = (block.read_run(own_x.at[token], run) for token in range(tokens))
                return [sum(map(jnp.multiply, weights, values)) for values in rows]

            def write(row: jax.Array, sums: list[jax.Array]) -> None:
                @pl.when(tile * _WARPS + row < count)
                def _() -> None:
                    for token, total in enumerate(sums):
                        out[token, tile * _WARPS + row] = total.astype(dtype)

            block.each_sum(_WARPS, hidden // RUN, terms, write)

        squares = block.total(hidden // RUN, squares_in)
        block.each(hidden, normalise)
        _in_own_part(block.index, counts, multiply)

    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return threads.run(
        body,
        "normed_products",
        (x, norm, [(matrix.stack, matrix.index) for matrix in matrices]),
        outputs=(like_x, [jax.ShapeDtypeStruct((tokens, matrix.outputs), dtype) for matrix in matrices]),
        shared=like_x,
        blocks=sum(counts),
        threads=_WARPS * LANES,
    )[1]


def place_heads(
    heads: Heads, cache: jax.Array, layer: jax.Array, query_rows: jax.Array, kv_places: jax.Array, rows: int
) -> tuple[jax.Array, jax.Array]:
    """Finishes `heads`, and gives the queries [rows, G * D] and the `cache` with the keys and values in it.

    `query_rows` [T, Q // G] has each query's row, and `kv_places` [2, T] each token's page and its place there. A
    padding token's page is -1. Rows that hold no query are left unwritten.
    """
    (tokens, query_heads, size), kv_heads = heads.projected[0].shape, heads.projected[1].shape[1]
    group, half, dtype = query_heads // kv_heads, size // 2, heads.projected[0].dtype
    turning = heads.cos.shape[-1]
    tiles = [max(n for n in range(1, _WARPS + 1) if x.shape[1] % n == 0) for x in heads.projected]
    counts = [x.shape[1] // tile for x, tile in zip(heads.projected, tiles, strict=True)]

    def body(block: Block, inputs: Any, cache: Ref, queries: Ref, squares: Ref) -> None:
        heads, layer, query_rows, kv_places = inputs
        token = div(block.index, sum(counts))
        page, in_page = kv_places[0, token], kv_places[1, token]

        def write(part: int, head: jax.Array, place: jax.Array, value: jax.Array) -> None:
            if part == 0:
                queries[query_rows[token, rem(head, group)], div(head, group) * size + place] = value
            else:
                value = e4m3_bits(value) if cache.dtype.itemsize == 1 else value
                cache[layer[0], page, part - 1, in_page, head * size + place] = value

        def finish(part: int, tile: jax.Array) -> None:
            x, norm, first = heads.projected[part], heads.norms[part], tile * tiles[part]

            def square(head: jax.Array, place: jax.Array) -> jax.Array:
                return jnp.square(x[token, first + head, place].astype(jnp.float32))

            def finish_pair(head: jax.Array, pair: jax.Array) -> None:
                places, turns = (pair, pair + half), pair < turning
                if turning < half:  # The values that do not turn are taken in pairs too.
                    places = jnp.where(turns, pair, pair + turning), pair + jnp.where(turns, turning, half)
                values = [x[token, first + head, place] for place in places]
                if norm is not None:
                    values = [_scaled(norm, x, squares[head], size, at) for x, at in zip(values, places, strict=True)]
                if part < 2:
                    a, b = (x.astype(jnp.float32) for x in values)
                    cos, sin = (x[token, 0, pair if turning == half else jnp.where(turns, pair, 0)] for x in heads[2:])
                    if turning < half:
                        cos, sin = jnp.where(turns, cos, 1.0), jnp.where(turns, sin, 0.0)
                    values = (a * cos - b * sin).astype(dtype), (b * cos + a * sin).astype(dtype)
                for place, value in zip(places, values, strict=True):
                    write(part, first + head, place, value)

            if norm is not None:
                block.each_sum(tiles[part], size, square, squares.__setitem__)
            block.each_pair(tiles[part], half, finish_pair)

        pl.when(page >= 0)(lambda: _in_own_part(rem(block.index, sum(counts)), counts, finish))

    cache, queries = threads.run(
        body,
        "place_heads",
        (heads, layer, query_rows, kv_places),
        updated=cache,
        outputs=jax.ShapeDtypeStruct((rows, kv_heads * size), dtype),
        shared=floats(_WARPS),
        blocks=tokens * sum(counts),
        threads=_WARPS * LANES,
    )
    return queries, cache
