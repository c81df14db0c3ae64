"""Works out the addresses of `start_copy`'s instructions for every thread, from the IR. Runs under `with_compiler`."""

import operator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pagedmoe.kernels.gpu import inline as gpu_inline
from pagedmoe.kernels.gpu.common import launch, smem_tile
from pagedmoe.kernels.targets import absent_devices, absent_shardings

THREADS = np.arange(128)
BINARY = {"addi": operator.add, "muli": operator.mul, "divui": operator.floordiv, "remui": operator.mod}
BINARY |= {"xori": operator.xor, "andi": operator.and_, "shrui": operator.rshift, "shli": operator.lshift}


def evaluate(value):
    """For each thread. Pointers count bytes from the start of their array."""
    op = value.owner.operation
    kind = op.name.rpartition(".")[2]
    if kind == "constant":
        return ir.IntegerAttr(op.attributes["value"]).value + 0 * THREADS
    if kind in BINARY:
        return BINARY[kind](*map(evaluate, op.operands))
    if kind == "cmpi":
        assert ir.IntegerAttr(op.attributes["predicate"]).value == gpu_inline.arith.CmpIPredicate.ult
        return operator.lt(*map(evaluate, op.operands))
    if kind in ("index_cast", "index_castui", "extui"):
        return evaluate(op.operands[0])
    if kind in ("thread_id", "block_dim"):
        along_x = str(op.attributes["dimension"]).rstrip(">").endswith("x")
        return THREADS * along_x if kind == "thread_id" else np.full(128, 128 if along_x else 1)
    if op.name == "nvvm.shfl.sync":  # Mosaic uses it to give a warp its first thread's value.
        return evaluate(op.operands[1])[THREADS // 32 * 32]
    if kind == "getelementptr" and op.operands[0].owner.operation.name == "llvm.extractvalue":
        return 0 * THREADS
    if kind == "getelementptr":
        element = ir.TypeAttr(op.attributes["elem_type"]).value
        steps = evaluate(op.operands[1]) if len(op.operands) > 1 else op.attributes["rawConstantIndices"][0]
        return evaluate(op.operands[0]) + steps * gpu_inline.utils.bytewidth(element)
    if kind in ("addrspacecast", "extractvalue", "inttoptr"):
        return 0 * THREADS
    raise NotImplementedError(op.name)


def copied_pieces(shapes, stride, dtype=jnp.bfloat16):
    """For a tile of each shape, rows of (byte in the tile, byte in a matrix with rows of `stride` values, bytes)."""
    device, _ = absent_shardings(absent_devices("gpu", "A100")[0])
    found = {}
    for shape in shapes:
        pieces = []

        def record(target, address, size, *_, pieces=pieces, **__):
            rows = np.stack([evaluate(target), evaluate(address), np.full(128, size)], 1)
            branch = ir.InsertionPoint.current.block.owner.operation
            pieces.extend(rows[evaluate(branch.operands[0])] if branch.name == "scf.if" else rows)

        def body(source, _, tile):
            gpu_inline.start_copy(source.at[: tile.shape[0], : tile.shape[1]], tile)

        swizzled = shape[0] >= gpu_inline.TILE_ROWS and dtype != jnp.uint32
        tile = smem_tile(*shape, dtype=dtype) if swizzled else plgpu.SMEM(shape, dtype)
        matrix = jax.ShapeDtypeStruct((128, stride), dtype, sharding=device)
        with mock.patch.object(gpu_inline.nvvm, "cp_async_shared_global", record):
            jax.jit(launch(body, "copy", {"block": 1}, matrix, [tile])).lower(matrix)
        found[shape] = np.array(pieces)
    return found
