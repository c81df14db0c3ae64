"""Arithmetic that every back end shares."""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import layout
from jax.typing import DTypeLike

FP8 = jnp.dtype(jnp.float8_e4m3fn)

_HELD_AS_BITS = {jnp.dtype(jnp.uint16): jnp.bfloat16, jnp.dtype(jnp.uint8): FP8}


@dataclasses.dataclass(frozen=True)
class Activation:
    """Joins an MLP's gate and up: `g * sigmoid(g * (linear + cubic * g^2)) * (u + up_offset)`.

    `g` is the gate, at most `limit`, and `u` is the up, within `limit` of zero.
    """

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        """For XLA and a TPU. GELU takes its usual form there, by tanh."""
        gate, up = self._clamped(gate, up)
        return (jax.nn.gelu(gate, approximate=True) if self == GELU_TANH else gate * self._sigmoid(gate)) * up

    def inner(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        """The same by the sigmoid, which avoids a GPU's coarse tanh."""
        gate, up = self._clamped(gate, up)
        return gate * self._sigmoid(gate) * up

    def pull_back(self, gate: jax.Array, up: jax.Array, d_inner: jax.Array) -> list[jax.Array]:
        """The cotangents of both, and `inner`. Mosaic GPU cannot lower the sums that autodiff emits."""
        g, u = self._clamped(gate, up)
        sigmoid, z_slope = self._sigmoid(g), self.linear + 3 * (g * g * self.cubic) if self.cubic else self.linear
        d_gate, d_up = d_inner * u * (sigmoid + g * sigmoid * (1 - sigmoid) * z_slope), d_inner * (g * sigmoid)
        if self.limit < math.inf:
            d_gate = jnp.where(gate <= self.limit, d_gate, 0.0)
            d_up = jnp.where((up >= -self.limit) & (up <= self.limit), d_up, 0.0)
        return [d_gate, d_up, g * sigmoid * u]

    def _clamped(self, gate: jax.Array, up: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.limit < math.inf:
            gate = jnp.where(gate > self.limit, self.limit, gate)
            up = jnp.where(up > self.limit, self.limit, jnp.where(up < -self.limit, -self.limit, up))
        return gate, up + self.up_offset if self.up_offset else up

    def _sigmoid(self, gate: jax.Array) -> jax.Array:
        factor = self.linear + gate * gate * self.cubic if self.cubic else self.linear
        return jax.nn.sigmoid(gate * factor if self.cubic or self.linear != 1 else gate)


SILU, GELU_TANH = Activation(), Activation(math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)


def precision(dtype: DTypeLike) -> lax.Precision:
    """Accelerators round float32 operands of a matmul unless told not to."""
    return lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else lax.Precision.DEFAULT


def einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A product of two arrays of one type, accumulated and returned in float32."""
    return jnp.einsum(spec, a, b, precision=precision(a.dtype), preferred_element_type=jnp.float32)


def from_storage(stored: jax.Array) -> jax.Array:
    """The values in a piece of a buffer of `Backend.storage_dtype`. Slice first: this is free only on the piece."""
    return lax.bitcast_convert_type(stored, _HELD_AS_BITS[stored.dtype]) if stored.dtype in _HELD_AS_BITS else stored


def to_storage(values: jax.Array, storage_dtype: DTypeLike) -> jax.Array:
    return lax.bitcast_convert_type(values, storage_dtype)


def to_fp8(values: jax.Array) -> jax.Array:
    """The nearest finite values. A plain conversion makes a NaN of anything too large."""
    largest = float(jnp.finfo(FP8).max)
    return jnp.clip(values, -largest, largest).astype(FP8)


def row_major(x: jax.Array) -> jax.Array:
    """`x`, which a GPU's compiler may not store in another order of its axes."""
    pinned = partial(layout.with_layout_constraint, layouts=layout.Layout(tuple(range(x.ndim))))
    return lax.platform_dependent(x, cuda=pinned, default=lambda x: x)


def compact(keep: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The indices where `keep` holds, in order and followed by the others, and how many there are."""
    return jnp.argsort(~keep, stable=True).astype(jnp.int32), keep.sum(dtype=jnp.int32)


def put_rows(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """`array` with `values` in those `rows`, counted over the axes that a value lacks. One past the end is dropped.

    Each platform has the one form that its compiler does in place. An accelerator's would transpose an array that is
    indexed on several axes. A CPU's would copy one that is reshaped, or that gets a single row.
    """
    leading = array.shape[: array.ndim - values.ndim + 1]

    def flat() -> jax.Array:
        return array.reshape(-1, *values.shape[1:]).at[rows].set(values, mode="drop").reshape(array.shape)

    def by_axis() -> jax.Array:
        own, new = (jnp.concatenate([x, x]) if len(rows) == 1 else x for x in (rows, values))
        # One more index on the first axis leaves room for the row past the end.
        return array.at[jnp.unravel_index(own, (leading[0] + 1, *leading[1:]))].set(new, mode="drop")

    return lax.platform_dependent(cpu=by_axis, default=flat)
