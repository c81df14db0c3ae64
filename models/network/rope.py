"""Rotary position embeddings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # One for each pair (i, i + D / 2).
    magnitude: float = 1.0


def rotation(rope: Rope, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Cosines and sines [T, 1, D / 2]."""
    angles = positions[:, None, None].astype(jnp.float32) * np.array(rope.frequencies, np.float32)
    return jnp.cos(angles) * rope.magnitude, jnp.sin(angles) * rope.magnitude


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
