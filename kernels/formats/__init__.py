"""The forms in which weights are held, each with its layout, its encoder and its decoder for XLA."""

import jax

from .coded import Coded
from .quantised import Quantised

__all__: list[str] = []

type Weights = jax.Array | Quantised | Coded  # Experts [S, 3, F, H] that every expert kernel takes.
