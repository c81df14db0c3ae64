"""The miss copy on a CPU: one copy on every core, where XLA's loop makes two on one."""

import jax

from .. import native


def miss_copy(pool: jax.Array, slots: jax.Array, sources: jax.Array, targets: jax.Array, size: jax.Array) -> jax.Array:
    return native.call("miss_copy", (pool, sources, targets, size), [slots])[0]
