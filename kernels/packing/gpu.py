"""Unpacking as a GPU kernel. Nothing is used twice, so words go from global memory to registers and back.

A thread block decodes a *piece*, a few rows of each quarter of a strip, and then overwrites its exceptions. It is
lowered with lane semantics, which put a barrier before a scalar's store too, so that the exception's is the later one.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..formats.packed import layout
from ..formats.packed.layout import PACKED_STRIP, QUARTER, RECORD_COLUMNS, STRIP, Packed
from ..gpu.common import SMS, Ref, div, launch, rem, span

_THREADS = 128
_VECTOR = 8  # Words in the widest load.
_PIECE_ROWS = 4
_MOST_COLUMNS = 3072  # At a time. Three rows of them take 36 registers of each thread.
_BLOCKS_PER_SM = 4  # Together they keep enough loads in flight.


def unsupported(width: int, hidden: int) -> str | None:
    if hidden % _THREADS:
        return f"packing on a GPU needs a hidden size that is a multiple of {_THREADS}, not {hidden}"
    return None


def unpack(packed: Packed, sources: jax.Array, size: jax.Array, dtype: DTypeLike) -> jax.Array:
    _, _, width, hidden = packed.shape
    strips, strip_pieces = width // STRIP, QUARTER // _PIECE_ROWS
    expert_pieces = 3 * strips * strip_pieces
    thread_blocks = min(len(sources) * expert_pieces, _BLOCKS_PER_SM * SMS)
    columns = max(count for count in range(_THREADS, _MOST_COLUMNS + 1, _THREADS) if hidden % count == 0)
    strided = plgpu.Layout.WG_STRIDED((columns,), vec_size=math.gcd(columns // _THREADS, _VECTOR))

    def decode_piece(words: Ref, strip: jax.Array, first: jax.Array, out: Ref) -> None:
        top, left = layout.record_start(strip, width, hidden)

        @pl.loop(first, first + _PIECE_ROWS)
        def _decode(row: jax.Array) -> None:
            bases = [words[top + layout.BASES, left + row + start] for start in range(0, STRIP, QUARTER)]

            @pl.loop(0, hidden // columns)
            def _(index: jax.Array) -> None:
                rows, part = [strip * PACKED_STRIP + row + i * QUARTER for i in range(3)], span(index, columns)
                codes = layout.split_codes([plgpu.layout_cast(words[at, part], strided) for at in rows])
                for i, (code, base) in enumerate(zip(codes, bases, strict=True)):
                    out[strip * STRIP + row + i * QUARTER, part] = lax.bitcast_convert_type(code + base, dtype)

        @pl.loop(0, words[top + layout.COUNT, left].astype(jnp.int32))
        def _patch(index: jax.Array) -> None:
            def field(start: int) -> jax.Array:
                return words[top + start + div(index, RECORD_COLUMNS), left + rem(index, RECORD_COLUMNS)]

            row = field(layout.ROWS).astype(jnp.int32)

            @pl.when(row & (QUARTER - _PIECE_ROWS) == first)
            def _() -> None:
                value = lax.bitcast_convert_type(field(layout.VALUES), dtype)
                out[strip * STRIP + row, field(layout.COLUMNS).astype(jnp.int32)] = value

    def body(packed_ref: Ref, sources_ref: Ref, size_ref: Ref, out_ref: Ref) -> None:
        @pl.loop(lax.axis_index("block"), size_ref[0] * expert_pieces, step=thread_blocks)
        def _(index: jax.Array) -> None:
            item, matrix = div(index, expert_pieces), rem(div(index, strips * strip_pieces), 3)
            strip, first = rem(div(index, strip_pieces), strips), rem(index, strip_pieces) * _PIECE_ROWS
            decode_piece(packed_ref.at[sources_ref[item], matrix], strip, first, out_ref.at[item, matrix])

    out = jax.ShapeDtypeStruct((len(sources), 3, width, hidden), dtype)
    kernel = launch(body, "unpack", {"block": thread_blocks}, out, lowering_semantics=plgpu.LoweringSemantics.Lane)
    return kernel(packed.array, sources, jnp.reshape(size, 1))
