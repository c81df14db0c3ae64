"""A dense matrix of the network, and how a module declares and reads its parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from ...kernels.backend import Backend
from ...kernels.linear import linear
from ...kernels.linear.matrix import Dense
from ...kernels.numerics import from_storage
from ..parallel.layout import Axis

type Declare = Callable[..., nnx.Param]  # From each `Axis`, or size that is never cut, to a described parameter.


def read(parameter: nnx.Param) -> jax.Array:
    return from_storage(parameter.get_value())


class LowRank(NamedTuple):
    """Tokens' product with a served adapter, in two halves. Each also takes the factors A and B, and gives float32."""

    shrink: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # [T, ...] to [T, ..., r]
    expand: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

    def __call__(self, x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return self.expand(self.shrink(x, a, b).astype(x.dtype), a, b)


class Linear(nnx.Module):
    def __init__(self, declare: Declare, inputs: Axis, outputs: Axis, bias: bool = False) -> None:
        self.weight = declare(outputs, inputs)
        self.bias = declare(outputs) if bias else None
        self.summed_over = None if inputs.name == "hidden" else self.weight.parts[-1]
        self.adapter: Any = nnx.data(None)  # A module whose output is added.

    def bind(self, matrix: Dense, backend: Backend) -> None:
        """Before a call, the decoder says where in the stack of `weight` this layer's matrix is."""
        self.matrix, self.backend = nnx.data(matrix), backend

    @property
    def is_bare(self) -> bool:
        """Nothing is added to its product."""
        return self.bias is None and self.adapter is None

    def unrounded(self, x: jax.Array) -> jax.Array:
        return self.completed(x, linear(x, self.matrix, self.backend))

    def completed(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """From the product `y` of `x` and the matrix."""
        if self.bias is not None:
            y += read(self.bias) / (jax.lax.axis_size(self.summed_over) if self.summed_over else 1)
        return y if self.adapter is None else y + self.adapter(x)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.unrounded(x).astype(x.dtype)
        return jax.lax.psum(y, self.summed_over) if self.summed_over else y
