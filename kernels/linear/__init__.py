"""The product with a frozen dense matrix, and its gradient in the other operand.

Each implementation has `product(x, matrix)`, and `product_back(d_out, matrix)` for the gradient. The Pallas ones take
only coded matrices, in one encoding at a time, since an accelerator's own product with a plain one is at its peak. They
also have `unsupported`. XLA and the CPU also have `by_head`.
"""

from types import ModuleType

import jax
from jax.typing import DTypeLike

from ..backend import Backend
from ..formats.coded import CodedMatrix
from . import xla
from .matrix import Dense

__all__: list[str] = []


def unsupported(matrix: CodedMatrix, dtype: DTypeLike, backend: Backend) -> str | None:
    """Why the back end has no kernel for such a matrix, or None if it has."""
    return backend.module(__name__).unsupported(matrix, dtype) if backend.is_pallas(__name__) else None


def linear(x: jax.Array, matrix: Dense, backend: Backend) -> jax.Array:
    """float32 [T, outputs], from `x` [T, inputs]. A row's bits depend on no other row."""
    plain = not matrix.coded and backend.family(__name__) != "native"
    kernels: ModuleType = xla if plain or backend.name == "reference" else backend.module(__name__)
    options, dtype = {} if plain else backend.options(__name__), x.dtype

    @jax.custom_vjp
    def run(x: jax.Array, matrix: Dense) -> jax.Array:
        return kernels.product(x, matrix, **options)

    # Autodiff would widen the matrix to meet a float32 cotangent, at half the speed or less.
    def backward(matrix: Dense, d_out: jax.Array) -> tuple[jax.Array, None]:
        return kernels.product_back(d_out.astype(dtype), matrix, **options), None

    run.defvjp(lambda x, matrix: (run(x, matrix), matrix), backward)
    return run(x, matrix)


def by_head(x: jax.Array, matrix: Dense, outputs: range, back: bool, backend: Backend) -> jax.Array:
    """float32 [T, Q, len(outputs)] from `x` [T, Q, inputs], or the other way `back`. It has no gradient on a CPU.

    A plain matrix has the outputs of Q heads in turn, and a head's tokens meet only those `outputs` of its own.
    """
    is_native = backend.family(__name__) == "native" and len(outputs) % 2 == 0  # Its products sum pairs.
    return (backend.module(__name__) if is_native else xla).by_head(x, matrix, outputs, back)
