"""The product with a frozen matrix. Only the CPU has a kernel for it: accelerators' own matmuls are at their peak."""

import jax
import jax.numpy as jnp

from .. import native

__all__: list[str] = []


@jax.custom_vjp
def native_linear(x: jax.Array, stack: jax.Array, index: jax.Array) -> jax.Array:
    """float32 `x @ stack[index].T`, from bfloat16 [T, inputs] and stored [layers, outputs, inputs], with no slice made.

    Differentiable in `x`. A `stack` may be a single matrix, with index 0.
    """
    out = jax.ShapeDtypeStruct((len(x), stack.shape[-2]), jnp.float32)
    return native.call("linear", (x, stack, index), (), [out])[0]


def _forward(x: jax.Array, stack: jax.Array, index: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return native_linear(x, stack, index), (stack, index)


def _backward(saved: tuple[jax.Array, jax.Array], d_out: jax.Array) -> tuple[jax.Array, None, None]:
    d_x = jax.ShapeDtypeStruct((len(d_out), saved[0].shape[-1]), jnp.bfloat16)
    return native.call("linear_backward", (d_out.astype(jnp.bfloat16), *saved), (), [d_x])[0], None, None


native_linear.defvjp(_forward, _backward)
