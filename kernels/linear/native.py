"""The dense product on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np

from .. import native
from ..formats.coded.native import describe
from .matrix import Dense


def product(x: jax.Array, matrix: Dense) -> jax.Array:
    return _call("linear", x, matrix, jax.ShapeDtypeStruct((len(x), matrix.outputs), jnp.float32))


def product_back(d_out: jax.Array, matrix: Dense) -> jax.Array:
    return _call("linear_backward", d_out, matrix, jax.ShapeDtypeStruct((len(d_out), matrix.inputs), d_out.dtype))


def by_head(x: jax.Array, matrix: Dense, outputs: range, back: bool) -> jax.Array:
    out = jax.ShapeDtypeStruct((*x.shape[:2], matrix.inputs if back else len(outputs)), jnp.float32)
    operands = x, matrix.stack, jnp.int32(matrix.index)
    return native.call("linear_by_head", operands, (), [out], first=np.int64(outputs.start), back=back)[0]


def _call(name: str, rows: jax.Array, matrix: Dense, out: jax.ShapeDtypeStruct) -> jax.Array:
    if reason := native.unsupported(rows.dtype, matrix.inputs):
        raise ValueError(f"The native kernels cannot multiply by a matrix with these inputs: {reason}")
    operands = rows, matrix.stack, jnp.int32(matrix.index)
    if matrix.coded:
        return native.call(
            f"coded_{name}", (*operands, jnp.int32(matrix.choice)), (), [out], layouts=describe(matrix.coded)
        )[0]
    return native.call(name, operands, (), [out])[0]
