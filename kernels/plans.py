"""The ways to compute a layer's experts, of which one is chosen for each chip and size of step."""

import functools
from typing import Literal, NamedTuple

import numpy as np

from .chips import Chip

#   fused       one kernel gathers the tokens and computes gate, up, the activation and down
#   split       one kernel gathers and computes up to the activation, and a second computes down
#   tall        as split, for blocks that several warpgroups of a Hopper share
#   dispatched  XLA copies the tokens into blocks for `expert_ffn`
type Form = Literal["fused", "split", "tall", "dispatched"]

_SAMPLES = 8


class ExpertLayer(NamedTuple):
    """One device's experts in one step."""

    tokens: int
    top_k: int
    experts: int
    width: int
    hidden: int
    share: float = 1.0  # Of the (token, choice) pairs, that are expected to go to these experts.

    @property
    def expert_bytes(self) -> int:
        """In bfloat16."""
        return 6 * self.width * self.hidden

    def likely_sizes(self) -> np.ndarray:
        """[samples, E], the rows of each expert in a few likely steps."""
        everywhere = max(round(self.experts / self.share), self.top_k)
        return _drawn_sizes(self.tokens, self.top_k, everywhere)[:, : self.experts].copy()


class Plan(NamedTuple):
    form: Form
    block_rows: int

    def __str__(self) -> str:
        return f"{self.form}, {self.block_rows} rows"

    def reads_in_place(self, tokens: int, chip: Chip) -> bool:
        """Whether the products read missing experts from the pool, rather than wait for their copies.

        An expert with two blocks would cross the link twice, and a fused one would cross it for a single SM.
        """
        return chip.coherent and self.form == "split" and tokens <= self.block_rows < 128


def skewed_routing(tokens: int, top_k: int, experts: int, seed: int = 0) -> np.ndarray:
    """[T, K] expert ids. As in real routing, some experts are far more popular than others: here, log-normally."""
    rng = np.random.default_rng(seed)
    scores = rng.gumbel(size=(tokens, experts)) + rng.normal(size=experts)
    return np.argpartition(scores, -top_k)[:, -top_k:].astype(np.int32)


@functools.cache
def _drawn_sizes(tokens: int, top_k: int, experts: int) -> np.ndarray:
    drawn = (skewed_routing(tokens, top_k, experts, seed) for seed in range(1, 1 + _SAMPLES))
    return np.stack([np.bincount(ids.ravel(), minlength=experts) for ids in drawn])


def overlapped(first_s: np.ndarray, second_s: np.ndarray | float) -> np.ndarray:
    """The time of two jobs that a pipeline runs side by side. It hides most of the shorter, never all."""
    return np.maximum(first_s, second_s) + 0.1 * np.minimum(first_s, second_s)


def count_blocks(pairs: int, experts: int, block_rows: int) -> int:
    """The most that any routing needs: every active expert may end in a block with a single row."""
    active = min(experts, pairs)
    return active + (pairs - active) // block_rows
