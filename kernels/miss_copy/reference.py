"""The miss copy at its plainest, for a pool in device memory."""

import jax
import jax.numpy as jnp


def miss_copy(pool: jax.Array, slots: jax.Array, sources: jax.Array, targets: jax.Array, size: jax.Array) -> jax.Array:
    targets = jnp.where(jnp.arange(len(targets)) < size, targets, len(slots))
    return slots.at[targets].set(pool[sources], mode="drop")
