"""Rotary position embeddings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # n of them, one for each pair (i, i + n). A head's values from 2n on stay.
    magnitude: float = 1.0


def rotation(rope: Rope, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Cosines and sines [T, 1, n]."""
    angles = positions[:, None, None].astype(jnp.float32) * np.array(rope.frequencies, np.float32)
    return jnp.cos(angles) * rope.magnitude, jnp.sin(angles) * rope.magnitude
