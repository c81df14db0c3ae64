"""Unpacking as a TPU kernel: while one tile is decoded, the next is read and the last is written."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ..expert_ffn.tpu import unsupported_packed
from ..formats.packed.layout import DTYPE, STRIP, Packed
from ..tpu.common import CORES, IN_HBM, LANES, Ref, compiler_params
from ..tpu.packed import PackedStream, Records

_TILE_BYTES = 4 << 20  # Small beside an expert, so that the first read and the last write are short.


def unsupported(width: int, hidden: int) -> str | None:
    if hidden % LANES:
        return f"packing on a TPU needs a hidden size that is a multiple of {LANES}, not {hidden}"
    return unsupported_packed(width, hidden)


def unpack(packed: Packed, sources: jax.Array, size: jax.Array, dtype: DTypeLike) -> jax.Array:
    _, _, width, hidden = packed.shape
    fitting = range(STRIP, _TILE_BYTES // (3 * hidden * DTYPE.itemsize) + 1, STRIP)
    tile = max((tile for tile in fitting if width % tile == 0), default=STRIP)
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((len(sources), 3, width, hidden), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(CORES,),
            in_specs=[IN_HBM],
            out_specs=IN_HBM,
            scratch_shapes=[
                [pltpu.VMEM((2, 3, tile, hidden), its_dtype) for its_dtype in (DTYPE, dtype)],
                Records.scratch(tile),
                [pltpu.SemaphoreType.DMA((2,))] * 2,
            ],
        ),
        compiler_params=compiler_params("parallel"),
        name="pagedmoe_unpack",
    )(sources, jnp.reshape(size, 1), packed.array)


def _kernel(
    sources: Ref, size: Ref, packed: Ref, out: Ref, buffers: list[Ref], records: Records, semaphores: list[Ref]
) -> None:
    (words, weights), width = buffers, out.shape[2]
    tile = words.shape[2]
    parts = width // tile
    first, end = (lax.div(size[0] * parts * (pl.program_id(0) + i), CORES) for i in range(2))

    def locate(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sources[lax.div(step, parts)], lax.rem(step, parts)

    def write(step: jax.Array) -> Any:
        place = out.at[lax.div(step, parts), :, pl.ds(pl.multiple_of(lax.rem(step, parts) * tile, tile), tile)]
        return pltpu.make_async_copy(weights.at[step & 1], place, semaphores[1].at[step & 1])

    def await_write(step: jax.Array) -> None:
        pl.when(step >= first)(lambda: write(step).wait())

    stream = PackedStream(packed, width, words, records, semaphores[0], locate, end)
    stream.prefetch(first, first & 1)

    @pl.loop(first, end)
    def _(step: jax.Array) -> None:
        stream.prefetch(step + 1, (step + 1) & 1)
        await_write(step - 2)
        stream.await_read(step, step & 1, weights.at[step & 1])
        write(step).start()

    pl.loop(end - 2, end)(await_write)
