"""RMS norms, joined with what follows them: a few tokens' products, or the rotation of attention's heads.

Only a GPU has kernels for these, as each launch costs it about as much as their arithmetic. Elsewhere XLA fuses them.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..backend import Backend
from ..linear import linear
from ..linear.matrix import Dense
from ..numerics import from_storage

__all__: list[str] = []

FEW_TOKENS = 4  # More are multiplied faster by the matrix instructions.


def normalise(x: jax.Array, epsilon: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RmsNorm:
    """Over the last axis. Its learnt scale, if it has one, is row `index` of a stack, where a kernel can read it."""

    epsilon: float = dataclasses.field(metadata={"static": True})
    stack: jax.Array | None = None  # [L, n] in the storage type.
    index: Any = 0
    offset: float = dataclasses.field(default=0.0, metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = normalise(x, self.epsilon)
        if self.stack is not None:
            stored = lax.dynamic_index_in_dim(self.stack, self.index, 0, False, allow_negative_indices=False)
            normed *= self.scale(from_storage(stored))
        return normed.astype(x.dtype)

    def scale(self, learnt: jax.Array) -> jax.Array:
        """In float32, as bfloat16 would round away most of a small number that is added to one."""
        return learnt.astype(jnp.float32) + self.offset if self.offset else learnt.astype(jnp.float32)


class Heads(NamedTuple):
    """Attention's inputs as their projections leave them."""

    projected: tuple[jax.Array, jax.Array, jax.Array]  # Queries [T, Q, D], keys and values [T, G, D].
    norms: tuple[RmsNorm | None, ...]  # Of each of those.
    cos: jax.Array  # [T, 1, n] of the angles by which queries and keys then turn each pair (i, i + n), for 2n <= D.
    sin: jax.Array

    def finished(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, k, v = (x if norm is None else norm(x) for x, norm in zip(self.projected, self.norms, strict=True))
        return rotate(q, self.cos, self.sin), rotate(k, self.cos, self.sin), v


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """As in `Heads`."""
    first, second, rest = jnp.split(x.astype(jnp.float32), [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([*halves, rest] if rest.size else halves, axis=-1).astype(x.dtype)


def has_kernels(backend: Backend) -> bool:
    return backend.family(__name__) == "pallas-gpu"


def project(
    x: jax.Array, norm: RmsNorm, matrices: Sequence[Dense], dtype: DTypeLike, backend: Backend
) -> tuple[jax.Array, list[jax.Array]]:
    """`norm(x)` for `x` [T, H], and its product with each matrix in `dtype`."""

    def apart(x: jax.Array, norm: RmsNorm, matrices: Sequence[Dense]) -> tuple[jax.Array, list[jax.Array]]:
        normed = norm(x)
        return normed, [linear(normed, matrix, backend).astype(dtype) for matrix in matrices]

    takes = len(x) <= FEW_TOKENS and x.shape[1] % 8 == 0 and not any(matrix.coded for matrix in matrices)
    if not (has_kernels(backend) and takes):
        return apart(x, norm, matrices)
    joined = jax.custom_jvp(lambda *operands: backend.module(__name__).project(*operands, dtype))
    joined.defjvp(lambda values, slopes: jax.jvp(partial(apart, matrices=values[2]), values[:2], slopes[:2]))
    return joined(x, norm, list(matrices))
