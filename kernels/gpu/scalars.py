"""The instructions of a single thread that Pallas does not offer. `threads.py` says why its scalars are its own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, math, vector

from .compat import READ_ONLY
from .inline import TILE_ROWS, Ref, swizzle_bytes, tile_transforms

_SCALAR = plgpu.Layout.WG_SPLAT(())


def _scalar(dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((), jnp.dtype(dtype), layout=_SCALAR)


def thread_number() -> jax.Array:
    def number(_: Any) -> Any:
        return mgpu.FragmentedArray.splat(utils.thread_idx(), (), is_signed=True)

    return plgpu.inline_mgpu(return_type=_scalar(jnp.int32))(number)()


def meet_all() -> None:
    """A barrier for every warpgroup of the block."""

    def block_barrier(_: Any) -> None:
        gpu.barrier()

    plgpu.inline_mgpu()(block_barrier)()


def from_other_lane(value: jax.Array, distance: int) -> jax.Array:
    """The 32-bit `value` of the lane whose number differs in the bits of `distance`. A whole warp must ask at once."""

    def shuffle(_: Any, own: Any) -> Any:
        return mgpu.FragmentedArray.splat(utils.shfl_bfly(own.registers.item(), distance), (), is_signed=own.is_signed)

    return plgpu.inline_mgpu(arg_types=[_SCALAR], return_type=_scalar(value.dtype))(shuffle)(value)


def multiply_add(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """`a * b + c` of float32 values in one instruction. The compiler would round twice, and so take two."""

    def fused(_: Any, *values: Any) -> Any:
        return mgpu.FragmentedArray.splat(math.fma(*(value.registers.item() for value in values)), ())

    return plgpu.inline_mgpu(arg_types=[_SCALAR] * 3, return_type=_scalar(jnp.float32))(fused)(a, b, c)


def bits_as(value: jax.Array, dtype: Any) -> jax.Array:
    """`lax.bitcast_convert_type`, which Pallas lowers only for vectors."""
    signed = utils.is_signed(dtype)

    def bitcast(_: Any, own: Any) -> Any:
        return mgpu.FragmentedArray.splat(
            arith.bitcast(utils.dtype_to_ir_type(dtype), own.registers.item()), (), is_signed=signed
        )

    return plgpu.inline_mgpu(arg_types=[_SCALAR], return_type=_scalar(dtype))(bitcast)(value)


def _words_at(row: Any, first: Any) -> list[Any]:
    address = utils.getelementptr(utils.memref_ptr(row), [first.registers.item()], row.type.element_type)
    loaded = llvm.load(ir.VectorType.get((4,), ir.IntegerType.get_signless(32)), address, alignment=16)
    return [vector.extract(loaded, [], ir.DenseI64ArrayAttr.get([index])) for index in range(4)]


def load_words(row: Ref, first: jax.Array) -> list[jax.Array]:
    """16 aligned bytes of a uint8 vector, from the byte `first` on, as four int32."""

    def load_bytes(_: Any, row: Any, first: Any) -> Any:
        return [mgpu.FragmentedArray.splat(word, (), is_signed=True) for word in _words_at(row, first)]

    return plgpu.inline_mgpu(arg_types=[READ_ONLY, _SCALAR], return_type=[_scalar(jnp.int32)] * 4)(load_bytes)(
        row, first
    )


def load_wide(row: Ref, first: jax.Array) -> list[jax.Array]:
    """16 aligned bytes of a bfloat16 or float32 vector, from the value `first` on, as float32."""
    count = 16 // row.dtype.itemsize

    def load(_: Any, row: Any, first: Any) -> Any:
        i32, f32, words = ir.IntegerType.get_signless(32), ir.F32Type.get(), _words_at(row, first)
        if count > len(words):
            pairs = [(arith.shli(word, utils.c(16, i32)), arith.andi(word, utils.c(-0x10000, i32))) for word in words]
            words = [half for pair in pairs for half in pair]
        return [mgpu.FragmentedArray.splat(arith.bitcast(f32, word), ()) for word in words]

    results = [_scalar(jnp.float32)] * count
    return plgpu.inline_mgpu(arg_types=[READ_ONLY, _SCALAR], return_type=results)(load)(row, first)


def swizzled_place(row: Any, column: Any, columns: int, line: int) -> Any:
    """Counted in 16-bit values, in a tile of so many `columns` whose swizzle is `line` values wide."""
    plain = (row // TILE_ROWS * (columns // line) + column // line) * (TILE_ROWS * line)
    plain = plain + row % TILE_ROWS * line + column % line
    return plain ^ (plain // 64 % (line // 8) * 8)


def store_in_tile(tile: Ref, row: jax.Array, column: jax.Array, value: jax.Array) -> None:
    """`tile[row, column] = value`, which Pallas refuses for a swizzled tile."""
    line, columns = swizzle_bytes(tile) // 2, tile.shape[1]

    def store_one(_: Any, tile: Any, row: Any, column: Any, value: Any) -> None:
        place = swizzled_place(row, column, columns, line).registers.item()
        llvm.store(value.registers.item(), utils.getelementptr(utils.memref_ptr(tile), [place], value.mlir_dtype))

    types = [plgpu.RefType(tile_transforms(line, 2)), _SCALAR, _SCALAR, _SCALAR]
    plgpu.inline_mgpu(arg_types=types)(store_one)(tile, row.astype(jnp.uint32), column.astype(jnp.uint32), value)
