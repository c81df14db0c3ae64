"""What a slot is worth, from the routing of recent steps. NumPy on the host."""

import numpy as np

_HALF_LIFE_STEPS = 64


class ExpertReuse:
    """Decayed counts of reuse distances: an expert at distance d is a hit for an LRU cache of more than d slots."""

    def __init__(self, layers: int, experts: int, top_k: int) -> None:
        self._last_use = np.zeros((layers, experts))
        self._clock = 0
        # The priors weigh as one step of uniform routing.
        self._distances = np.full(experts, layers * top_k / experts)
        self._choices = np.full((layers, experts), top_k / experts)
        self._tokens = 1.0
        self._top_k = top_k

    def observe(self, sizes: np.ndarray) -> None:
        """`sizes` [L, E] counts the tokens of a decode step that chose each expert."""
        needed, decay = sizes > 0, 0.5 ** (1 / _HALF_LIFE_STEPS)
        by_recency = np.argsort(-self._last_use, axis=1, kind="stable")
        self._distances = self._distances * decay + np.take_along_axis(needed, by_recency, 1).sum(0)
        self._clock += 1
        self._last_use = np.where(needed, self._clock + sizes / (sizes.max() + 1), self._last_use)
        self._choices = self._choices * decay + sizes
        self._tokens = self._tokens * decay + sizes[0].sum() / self._top_k

    def needed(self, tokens: float) -> float:
        """The experts that a step of so many tokens needs, over all layers."""
        return float((1 - (1 - np.minimum(self._choices / self._tokens, 1)) ** tokens).sum())

    def misses(self, tokens: float, slots: int) -> float:
        """Those of them that `slots` would not hold."""
        layers, experts = self._choices.shape
        held = np.interp(slots / layers, np.arange(experts + 1), np.cumsum([0, *self._distances]))
        needed = self.needed(tokens)
        return max(needed * (1 - held / self._distances.sum()), needed - slots)
