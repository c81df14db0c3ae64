"""Quantised experts as a storage format of the pool and the slots, which move them without knowing it."""

import dataclasses
from typing import Any

import jax

from ...kernels.backend import Backend
from ...kernels.formats.quantised import Quantised
from .packed import Compute


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dequantising:
    width: int
    bits: int

    def adapt[R](
        self,
        layer: jax.Array,
        needed: jax.Array,
        compute: Compute[R],
        results: R,
        backend: Backend,
        most: int,
        fused: bool = False,
    ) -> tuple[jax.Array, Compute[R], R]:
        """As `Packing.adapt`. Every expert kernel reads the words itself, and needs only to be told their format."""

        def compute_quantised(words: jax.Array, table: jax.Array, results: R) -> R:
            weights: Any = Quantised(words, self.width, self.bits)
            return compute(weights, table, results)

        return needed, compute_quantised, results
