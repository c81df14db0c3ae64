"""The gated delta rule of Gated DeltaNet, with the short convolution before it.

Each value head keeps a float32 matrix S [key size, value size]. A token with the query q, key k and value v does

    S *= exp(log_decay);  S += outer(k, strength * (v - k @ S));  out = q @ S

q, k and v are the SiLU of a convolution over the last few tokens' channels. q and k then get unit length, and q is
divided by the root of its size. Neighbouring value heads share a key head.

A *block* holds all that a sequence needs to go on in one layer: every S, and the channels of its last tokens.
"""

from typing import Any

import jax
from jax.typing import DTypeLike

from ..backend import Backend
from ..paged_attention.sequences import Sequences
from .inputs import Inputs, Sizes

__all__: list[str] = []


def unsupported(sizes: Sizes, dtype: DTypeLike, backend: Backend) -> str | None:
    """Why the back end cannot run heads of these sizes, or None if it can."""
    return backend.unsupported(__name__, sizes, dtype)


def arrange(sequences: Sequences, tokens: int, backend: Backend) -> Any:
    """What `step` needs to know of a step's sequences. It is the same for every layer.

    A sequence's row of the table names the block that it goes on from, which it ignores at position 0. Pairs of a
    position and a block follow, ascending to the sequence's end: that block gets the state after so many tokens. The
    last pair's block may be the one that it goes on from. Zeros fill the row.
    """
    own = getattr(backend.module(__name__), "arrange", None)
    return own(sequences, tokens) if own else sequences


def step(
    inputs: Inputs, cache: jax.Array, layer: jax.Array, arranged: Any, sizes: Sizes, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    """The outputs [T, value heads, value size], and `cache` [L, blocks, *sizes.block_shape] after these tokens.

    Each back end orders a block in its own way.
    """
    with jax.named_scope("delta_rule"):
        return backend.module(__name__).step(inputs, cache, layer, arranged, sizes)
