"""LoRA's low-rank products, on rows grouped by expert. No full-size delta is ever formed.

`outer` also gives the gradient of an expert's own matrix, which to it is a factor of rank F.

A factor is [E, r, X], with the rank r (any, from 1) before the wide axis X (H or F), in the type of the rows. Rows are
grouped by `expert_ffn.block_rows`. Products accumulate in float32. Unused blocks may hold anything, NaN included:
`shrink` and `expand` may return anything there, and `outer` ignores them.

Each implementation has `shrink`, `expand` and `outer`, which take `Groups.block_experts`. Kernels also have
`unsupported`.
"""

import jax
from jax.typing import DTypeLike

from ..backend import Backend
from ..expert_ffn.groups import Groups

__all__: list[str] = []


def unsupported(rank: int, wide: int, dtype: DTypeLike, backend: Backend) -> str | None:
    """Why the back end cannot multiply by factors [E, rank, wide], or None if it can."""
    return backend.unsupported(__name__, rank, wide, dtype)


def shrink(rows: jax.Array, factor: jax.Array, groups: Groups, *, backend: Backend) -> jax.Array:
    """[B, M, X] to [B, M, r]: each block times the transpose of its expert's factor, in the type of `rows`."""
    with jax.named_scope("lora_shrink"):
        return backend.module(__name__).shrink(rows, factor, groups.block_experts, **backend.options(__name__))


def expand(low: jax.Array, factor: jax.Array, groups: Groups, *, backend: Backend) -> jax.Array:
    """[B, M, r] to [B, M, X]: each block times its expert's factor, in the type of `low`."""
    with jax.named_scope("lora_expand"):
        return backend.module(__name__).expand(low, factor, groups.block_experts, **backend.options(__name__))


def outer(low: jax.Array, rows: jax.Array, groups: Groups, *, backend: Backend) -> jax.Array:
    """A factor's gradient, float32 [E, r, X]: `low^T @ rows`, summed in a fixed order over each expert's blocks.

    An expert with no block gets zeros.
    """
    with jax.named_scope("lora_outer"):
        return backend.module(__name__).outer(
            low, rows, groups.block_experts, len(groups.sizes), **backend.options(__name__)
        )
