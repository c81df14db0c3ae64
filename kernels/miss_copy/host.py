"""The miss copy driven by the host, for devices on which the other forms fail."""

import jax
import numpy as np
from jax import lax


@jax.tree_util.register_static
class HostPool:
    """A pool in ordinary host memory. To a compiled step it is a constant that only callbacks can read."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype


def miss_copy(pool: HostPool, slots: jax.Array, sources: jax.Array, targets: jax.Array, size: jax.Array) -> jax.Array:
    one_expert = jax.ShapeDtypeStruct(slots.shape[1:], slots.dtype)

    def copy_one(item: jax.Array, slots: jax.Array) -> jax.Array:
        expert = jax.pure_callback(lambda source: pool.array[int(source)], one_expert, sources[item])
        return lax.dynamic_update_index_in_dim(slots, expert, targets[item], 0, allow_negative_indices=False)

    return lax.fori_loop(0, size, copy_one, slots)
