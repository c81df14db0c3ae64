"""Coded experts as a storage format of the pool and the slots, which move them without knowing it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ...kernels.backend import Backend
from ...kernels.formats.coded import Coded
from ...kernels.formats.coded.layout import Slot
from ...kernels.work import Selection, only_if
from .packed import Compute


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Coding:
    layers: tuple[Slot, ...]  # They may differ in their encodings, as in a GGUF file.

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
        """As `Packing.adapt`. Another layer's encoding gets a call with no work, since a GPU's branch is slower."""

        def compute_coded(words: jax.Array, table: Selection, results: R) -> R:
            for matrices in (kinds := dict.fromkeys(self.layers)):
                weights: Any = Coded(words, matrices)
                own = jnp.array([each == matrices for each in self.layers])[layer]
                results = compute(weights, table if len(kinds) == 1 else only_if(own, table), results)
            return results

        return needed, compute_coded, results
