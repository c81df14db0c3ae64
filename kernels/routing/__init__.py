"""From a router's logits to the blocks of rows that the expert kernels compute.

XLA takes some twenty small kernels for that, so a GPU has one of its own. Other back ends call `choose` and
`group_by_expert`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..backend import Backend
from ..expert_ffn.groups import Groups
from ..work import Work

__all__: list[str] = []

_MOST_PAIRS = 2**17  # Each block of threads adds up the counts of all, so the work grows with the square of the pairs.


class Softmax(NamedTuple):
    """A token takes the experts with the best `logits`, and their probabilities are its gates."""

    logits: jax.Array  # [T, E] float32
    top_k: int
    renormalise: bool  # The chosen experts' probabilities sum to one.
    scales: jax.Array | None = None  # [E] multiply each expert's gates.


class Choices(NamedTuple):
    expert_ids: jax.Array  # [T, K], best first.
    gates: jax.Array  # [T, K] float32


class Routed(NamedTuple):
    choices: Choices  # Padding tokens have the id E.
    groups: Groups
    real_rows: jax.Array  # [B, M] each row's own flat number, or B * M for padding.
    work: Work  # Every block in use. Its slot is its expert's place among those of all layers.
    sizes: jax.Array  # [L, E], with this layer's row set to `groups.sizes`.


def choose(rule: Softmax) -> Choices:
    best, expert_ids = jax.lax.top_k(rule.logits, rule.top_k)
    gates = jnp.exp(best - jax.nn.logsumexp(best if rule.renormalise else rule.logits, -1, keepdims=True))
    return Choices(expert_ids, gates if rule.scales is None else gates * rule.scales[expert_ids])


def has_kernel(pairs: int, backend: Backend, shifted: bool = False) -> bool:
    """For so many (token, choice) `pairs`. Only a GPU's expert kernels take the `Work` that it lists.

    Experts that are `shifted` need those of `expert_train` too.
    """
    ours = all(backend.family(op) == "pallas-gpu" for op in (__name__, "expert_ffn", *["expert_train"] * shifted))
    return ours and pairs <= _MOST_PAIRS


def route(
    choosing: Softmax | Choices,
    real_tokens: jax.Array,
    layer: jax.Array,
    sizes: jax.Array,
    block_rows: int,
    backend: Backend,
) -> Routed:
    """Where `has_kernel`. Tokens from `real_tokens` on are padding, and `sizes` [L, E] is updated in place."""
    with jax.named_scope("routing"):
        return backend.module(__name__).route(choosing, real_tokens, layer, sizes, block_rows)
