"""Figures row by row, and their means with 95% intervals."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

SHARES = ("exact_match", "valid_json", "pattern_match", "accuracy")  # The figures that are shares of rows.
_Z = 1.959964


class Tally:
    """A row adds a sum and a count to each figure, as an answer's loss and its tokens. Rows are independent."""

    def __init__(self) -> None:
        self._rows: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)

    def add(self, sums: Mapping[str, Any], count: float = 1) -> None:
        for name, total in sums.items():
            self._rows[name].append((float(total), float(count)))

    def means(self) -> dict[str, float]:
        return {name: float(np.divide(*np.sum(rows, 0))) for name, rows in self._rows.items()}

    def intervals(self) -> dict[str, tuple[float, float] | None]:
        """Wilson's for shares, which holds at none and at all too. Otherwise Student's, or None for a single row."""
        return {
            name: _wilson(mean, len(self._rows[name])) if name in SHARES else _around(mean, self._influence(name))
            for name, mean in self.means().items()
        }

    def changes(self, base: "Tally") -> dict[str, tuple[float, tuple[float, float] | None]]:
        """From `base`, with intervals. Both have the same rows in the same order, so those are compared in pairs."""
        found, before = {}, base.means()
        for name, mean in self.means().items():
            if len(self._rows[name]) == len(base._rows.get(name, ())):
                change = mean - before[name]
                if name in SHARES:
                    found[name] = change, _paired_shares(np.subtract(self._rows[name], base._rows[name])[:, 0])
                else:
                    found[name] = change, _around(change, self._influence(name) - base._influence(name))
        return found

    def _influence(self, name: str) -> np.ndarray:
        """Each row's pull on the ratio of the totals."""
        sums, counts = np.transpose(self._rows[name])
        return (sums - counts * sums.sum() / counts.sum()) / counts.mean()


def _wilson(share: float, count: int) -> tuple[float, float]:
    middle = (count * share + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    return max(min(middle - half, share), 0), min(max(middle + half, share), 1)


def _paired_shares(differences: np.ndarray) -> tuple[float, float]:
    """Bonett and Price's: Wald's interval after adding a row that changed each way, so a few rows prove nothing."""
    padded = np.append(differences, [-1, 1])
    middle, half = float(padded.mean()), _Z * float(padded.std()) / math.sqrt(len(padded))
    return max(middle - half, -1), min(middle + half, 1)


def _around(mean: float, influence: np.ndarray) -> tuple[float, float] | None:
    from scipy.special import stdtrit  # It is slow to import.

    if len(influence) < 2:
        return None
    half = float(stdtrit(len(influence) - 1, 0.975) * influence.std(ddof=1) / math.sqrt(len(influence)))
    return mean - half, mean + half
