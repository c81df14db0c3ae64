"""The few GPU instructions that Pallas does not offer, written in Mosaic GPU's own terms.

Pallas's `cp.async` cannot gather rows, refuses small tiles and is not offered on Hopper at all. Here every thread
copies up to 16 bytes at a time, to the addresses that Mosaic itself would use to store the tile.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector

from .compat import READ_ONLY

type Ref = Any  # Pallas has no public type for a reference that may have been sliced or transposed.

TILE_ROWS = 8

_THREADS, _WARPS, _WIDEST_COPY = 128, 4, 16


def tile_transforms(swizzle_columns: int, itemsize: int) -> tuple[Any, ...]:
    """The layout in shared memory that TMA writes and that the matrix instructions read without bank conflicts."""
    tiling = plgpu.TilingTransform((TILE_ROWS, swizzle_columns))  # pyright: ignore[reportAbstractUsage]
    return tiling, plgpu.SwizzleTransform(swizzle_columns * itemsize)  # pyright: ignore[reportAbstractUsage]


def swizzle_bytes(tile: Ref) -> int:
    """A reference does not show its swizzle, so the tiles used here must have the widest that divides their rows."""
    return math.gcd(tile.shape[1] * tile.dtype.itemsize, 128)


def copy_layout(tile: Ref) -> Any:
    """Registers for a tile on its way to or from global memory: neighbouring threads hold neighbouring bytes."""
    rows, columns = tile.shape[0], swizzle_bytes(tile) // tile.dtype.itemsize
    length = min(_WIDEST_COPY // tile.dtype.itemsize, rows * columns // _THREADS)
    height = _THREADS * length // columns
    tiling = plgpu.Tiling(((height, columns), (height // _WARPS, columns), (length,)))
    layout = mgpu.TiledLayout(tiling, (-5,), (-3, -2), -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def load_row_numbers(numbers: Ref, tile: Ref) -> jax.Array:
    """A vector in global memory, as `start_copy` takes its `rows` for tiles like `tile`."""
    return plgpu.load(numbers, layout=copy_layout(tile).reduce(1), optimized=False)


def _places(layout: Any, shape: tuple[int, ...]) -> np.ndarray:
    """For each register of the first thread, the row and the column of its first value."""
    registers = layout.registers_shape(shape)
    places = (layout.tiling.untile_indices(index) for index in np.ndindex(registers))
    return np.fromiter(places, object, math.prod(registers)).reshape(registers)


def start_copy(source: Ref, tile: Ref, rows: jax.Array | None = None) -> None:
    """Starts to copy a matrix in global memory to a tile, or with `rows` those rows of it.

    A row number past the end of `source` reads nothing and gives zeros.
    """
    if tile.shape[0] < TILE_ROWS or tile.dtype == jnp.uint32:
        return _start_plain_copy(source, tile)
    layout, swizzle, itemsize = copy_layout(tile), swizzle_bytes(tile), tile.dtype.itemsize
    height, shape = source.shape[0], tile.shape
    types = [READ_ONLY, plgpu.RefType(tile_transforms(swizzle // itemsize, itemsize))]

    def cp_async(_: Any, source: Any, tile: Any, rows: Any = None) -> None:
        i32, i64 = (ir.IntegerType.get_signless(bits) for bits in (32, 64))
        tiled, element = layout.to_mgpu(), source.type.element_type
        (stride, _), _ = source.type.get_strides_and_offset()
        size = tiled.vector_length * itemsize
        cache = nvvm.LoadCacheModifierKind.CG if size == _WIDEST_COPY else nvvm.LoadCacheModifierKind.CA
        origin = llvm.addrspacecast(llvm.PointerType.get(address_space=1), utils.memref_ptr(source))
        first_row, first_column = (arith.index_castui(i64, index) for index in next(iter(tiled.thread_idxs(shape))))

        def row_start(row: Any) -> Any:
            offset = arith.addi(arith.muli(row, utils.c(stride, i64)), first_column)
            return utils.getelementptr(origin, [offset], element)

        if rows is not None:  # Or every row's address would be kept in registers from step to step.
            rows = mgpu.optimization_barrier(rows)
        transfers: Any = mgpu.FragmentedArray.transfer_tiled(tile, swizzle, tiled, shape, optimized=False)
        for pick, *_, target in transfers:
            down, across = pick(_places(tiled, shape))
            if rows is None:
                address, wanted = utils.getelementptr(row_start(first_row), [down * stride + across], element), None
            else:
                row = rows.registers.flat[down // tiled.base_tile_shape[0]]
                row = vector.extract(row, dynamic_position=[], static_position=ir.DenseI64ArrayAttr.get([0]))
                real = arith.cmpi(arith.CmpIPredicate.ult, row, utils.c(height, i32))
                start = row_start(arith.extui(i64, arith.select(real, row, utils.c(0, i32))))
                address = utils.getelementptr(start, [across], element)
                wanted = arith.select(real, utils.c(size, i32), utils.c(0, i32))
            nvvm.cp_async_shared_global(target, address, size, cache, cp_size=wanted)

    if rows is None:
        plgpu.inline_mgpu(arg_types=types)(cp_async)(source, tile)
    else:
        plgpu.inline_mgpu(arg_types=[*types, layout.reduce(1)])(cp_async)(source, tile, rows)


def _start_plain_copy(source: Ref, tile: Ref) -> None:
    """To a tile that lies row by row: one of coded words, or one too short to be swizzled."""
    length = _WIDEST_COPY // tile.dtype.itemsize
    across, pieces = tile.shape[1] // length, math.prod(tile.shape) // length
    assert (pieces <= _THREADS or pieces % _THREADS == _THREADS % across == 0) and tile.shape[1] % length == 0

    def cp_async(_: Any, source: Any, tile: Any) -> None:
        i32, element, thread = ir.IntegerType.get_signless(32), source.type.element_type, utils.thread_idx()
        (stride, _), _ = source.type.get_strides_and_offset()
        origin = llvm.addrspacecast(llvm.PointerType.get(address_space=1), utils.memref_ptr(source))
        with utils.when(arith.cmpi(arith.CmpIPredicate.ult, thread, utils.c(pieces, i32))):
            first = arith.muli(thread, utils.c(length, i32))
            skipped = arith.muli(arith.divui(thread, utils.c(across, i32)), utils.c(stride - across * length, i32))
            starts = (origin, arith.addi(first, skipped)), (utils.memref_ptr(tile), first)
            address, target = (utils.getelementptr(start, [offset], element) for start, offset in starts)
            for piece in range(0, pieces, _THREADS):
                nvvm.cp_async_shared_global(
                    utils.getelementptr(target, [piece * length], element),
                    utils.getelementptr(address, [piece // across * stride], element),
                    _WIDEST_COPY,
                    nvvm.LoadCacheModifierKind.CG,
                )

    plgpu.inline_mgpu(arg_types=[READ_ONLY, plgpu.RefType()])(cp_async)(source, tile)


def end_group() -> None:
    """The copies started since the last call, of which there may be none, become a group."""

    def commit_group(_: Any) -> None:
        nvvm.cp_async_commit_group()

    plgpu.inline_mgpu()(commit_group)()


def await_groups(pending: int) -> None:
    """Waits for all but the last `pending` groups, of this thread only: `meet` makes them everyone's."""

    def wait_group(_: Any) -> None:
        nvvm.cp_async_wait_group(pending)

    plgpu.inline_mgpu()(wait_group)()


def meet() -> None:
    """A barrier for the threads of the block."""

    def barrier(_: Any) -> None:
        utils.warpgroup_barrier()

    plgpu.inline_mgpu()(barrier)()


def shift_pairs(words: jax.Array, right: int, layout: Any) -> jax.Array:
    """Shifts 16-bit words two to an instruction, to the left if `right` is negative.

    The bits that come in are a neighbour's, and must be masked.
    """

    def shift_registers(_: Any, value: Any) -> Any:
        pairs = ir.VectorType.get((value.layout.vector_length // 2,), ir.IntegerType.get_signless(32))
        shift, registers = arith.shrui if right > 0 else arith.shli, value.registers.copy()
        for index, register in np.ndenumerate(registers):
            shifted = shift(vector.bitcast(pairs, register), utils.c(abs(right), pairs))
            registers[index] = vector.bitcast(register.type, shifted)
        return mgpu.FragmentedArray(_registers=registers, _layout=value.layout, _is_signed=False)

    result = plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=[layout], return_type=result)(shift_registers)(words)


def pick_bytes(words: jax.Array, constant: int, selector: int, layout: Any) -> jax.Array:
    """Byte i of each result is the one that hex digit i of `selector` names: 0 to 3 of a word, 4 to 7 of `constant`."""

    def permute(_: Any, value: Any) -> Any:
        i32, registers = ir.IntegerType.get_signless(32), value.registers.copy()
        for index, register in np.ndenumerate(value.registers):
            own = (vector.extract(register, [], ir.DenseI64ArrayAttr.get([at])) for at in range(register.type.shape[0]))
            picked = [utils.prmt(word, utils.c(constant, i32), utils.c(selector, i32)) for word in own]
            registers[index] = vector.from_elements(register.type, picked)
        return mgpu.FragmentedArray(_registers=registers, _layout=value.layout, _is_signed=False)

    result = plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=[layout], return_type=result)(permute)(words)


def as_left_operand(product: jax.Array) -> jax.Array:
    """A result of `mma` with 64 rows, to multiply again. Each thread keeps its values, and only renames registers."""
    layout = plgpu.Layout.MMA_LHS(jnp.bfloat16)

    def rename_registers(_: Any, value: Any) -> Any:
        new = layout.to_mgpu()
        registers = _places(new, value.shape)
        for index, place in np.ndenumerate(registers):
            registers[index] = value.registers[value.layout.tiling.tile_indices(place)]
        # Without the barrier MLIR sees the same registers go in and out, and drops the change of layout.
        return mgpu.optimization_barrier(mgpu.FragmentedArray(_registers=registers, _layout=new, _is_signed=None))

    result = plgpu.ShapeDtypeStruct(product.shape, product.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=[plgpu.Layout.WGMMA], return_type=result)(rename_registers)(product)
