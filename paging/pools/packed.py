"""Packed experts as a storage format of the pool and the slots, which move them without knowing it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...kernels import packing
from ...kernels.backend import Backend
from ...kernels.numerics import compact
from ...kernels.work import Work

# (weights [S, 3, F, H], a `Selection`, results so far) -> results that include the selected experts.
type Compute[R] = Callable[[jax.Array, Any, R], R]


def unpacked_at_once(experts: int) -> int:
    """Where no kernel reads packed weights, this many pass through a buffer at a time."""
    return min(max(experts // 8, 1), 8)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packing:
    """The few experts that do not pack stay in device memory as they are. Their places in the pool hold zeros."""

    raw: jax.Array | None  # [n, 3, F, H]
    raw_table: jax.Array | None  # [L, E] an expert's index in `raw`, or -1.
    width: int = dataclasses.field(metadata={"static": True})
    hidden: int = dataclasses.field(metadata={"static": True})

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
        """Computes the raw experts among those `needed` [E], of which there are at `most` that many.

        Returns the others, a `compute` for packed weights, and the results so far. If `fused`, the given `compute`
        takes `Packed` weights itself.
        """
        if self.raw is not None and self.raw_table is not None:
            results = compute(self.raw, self.raw_table[layer], results)
            needed &= self.raw_table[layer] < 0
        count = min(unpacked_at_once(len(needed)), most)

        def compute_packed(weights: jax.Array, table: Any, results: R) -> R:
            table = table if isinstance(table, Work) else jnp.where(needed, table, -1)
            if fused:
                return compute(packing.Packed(weights, self.width, self.hidden), table, results)  # pyright: ignore[reportArgumentType]
            order, size = compact(table >= 0)
            sources, ranks = jnp.pad(table[order], (0, count)), jnp.where(table >= 0, jnp.cumsum(table >= 0) - 1, -1)

            def compute_some(turn: jax.Array, results: R) -> R:
                first, places = turn * count, ranks - turn * count
                some, live = lax.dynamic_slice_in_dim(sources, first, count), jnp.clip(size - first, 0, count)
                buffer = packing.unpack(weights, some, live, self.width, self.hidden, backend=backend)
                return compute(buffer, jnp.where((places >= 0) & (places < count), places, -1), results)

            # A GPU asks the host about a loop whose length is not fixed.
            turns = -(-(min(most, len(weights)) if backend.platform == "gpu" else size) // count)
            return lax.fori_loop(0, turns, compute_some, results)

        return needed, compute_packed, results
