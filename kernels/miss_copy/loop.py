"""The miss copy as an XLA loop, for TPU and CPU."""

import jax
from jax import lax


def miss_copy(pool: jax.Array, slots: jax.Array, sources: jax.Array, targets: jax.Array, size: jax.Array) -> jax.Array:
    def copy_one(item: jax.Array, slots: jax.Array) -> jax.Array:
        expert = lax.dynamic_slice_in_dim(pool, sources[item], 1, allow_negative_indices=False)
        expert = jax.device_put(expert, jax.memory.Space.Device)
        return lax.dynamic_update_slice_in_dim(slots, expert, targets[item], 0, allow_negative_indices=False)

    return lax.fori_loop(0, size, copy_one, slots)
