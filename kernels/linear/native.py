"""The dense product on a CPU."""

import jax
import jax.numpy as jnp

from .. import native
from ..formats.coded.native import describe
from .matrix import Dense


def product(x: jax.Array, matrix: Dense) -> jax.Array:
    return _call("linear", x, matrix, jax.ShapeDtypeStruct((len(x), matrix.outputs), jnp.float32))


def product_back(d_out: jax.Array, matrix: Dense) -> jax.Array:
    return _call("linear_backward", d_out, matrix, jax.ShapeDtypeStruct((len(d_out), matrix.inputs), d_out.dtype))


def _call(name: str, rows: jax.Array, matrix: Dense, out: jax.ShapeDtypeStruct) -> jax.Array:
    if reason := native.unsupported(rows.dtype, matrix.inputs):
        raise ValueError(f"The native kernels cannot multiply by a matrix with these inputs: {reason}")
    operands = rows, matrix.stack, jnp.int32(matrix.index)
    if matrix.coded:
        return native.call(
            f"coded_{name}", (*operands, jnp.int32(matrix.choice)), (), [out], layouts=describe(matrix.coded)
        )[0]
    return native.call(name, operands, (), [out])[0]
