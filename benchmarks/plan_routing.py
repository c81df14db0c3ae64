"""Fits the planner's three routing statistics to real routing, and sets the misses of drawn routing beside its own.

    python benchmarks/plan_routing.py FILE

FILE is a routing trace of answers one after another, as benchmarks/policies.py records, or a NumPy array of expert
ids, [answer, step, layer, choice].
"""

import itertools
import sys

import numpy as np

from pagedmoe.compare.planner.pager import hit_curve
from pagedmoe.compare.planner.routing import GRANITE_LIKE, UNIFORM, Traced
from pagedmoe.models.architecture import MoeSpec
from pagedmoe.models.network.routers import SoftmaxRouter
from pagedmoe.paging.policies.lru import LeastRecentlyUsed
from pagedmoe.paging.trace import Step, Trace, read_trace


def read_answers(path: str) -> list[np.ndarray]:
    if path.endswith(".npy"):
        return list(np.load(path).astype(int))
    runs = itertools.groupby(read_trace(path).steps, lambda step: step.decoding)
    return [np.array([step.expert_ids[:, 0] for step in run], int) for decoding, run in runs if decoding]


def overlap(first: np.ndarray, second: np.ndarray) -> float:
    """The share of a token's experts that another chose too."""
    size = min(len(first), len(second))
    return float((first[:size, ..., None] == second[:size, ..., None, :]).any(-1).mean())


def correlation(shared: float, moe: MoeSpec) -> float:
    """That of two tokens' Gaussian logits, if they share so many of their experts."""
    one, other = np.random.default_rng(0).standard_normal((2, 20000, moe.experts))
    grid, best = np.linspace(0, 1, 21), lambda logits: np.argsort(-logits)[:, : moe.top_k]
    overlaps = [overlap(best(one), best(rho * one + np.sqrt(1 - rho**2) * other)) for rho in grid]
    return float(np.interp(shared, overlaps, grid))


def main() -> None:
    answers = read_answers(sys.argv[1])
    tokens = np.concatenate(answers)
    _, layers, top_k = tokens.shape
    moe = MoeSpec(int(tokens.max()) + 1, top_k, width=0, router=SoftmaxRouter())
    across = np.mean([overlap(*pair) for pair in itertools.combinations(answers, 2)])
    within = np.mean([overlap(ids[lag:], ids) for ids in answers for lag in range(2, min(len(ids), 33))])
    adjacent = np.mean([overlap(ids[1:], ids) for ids in answers])
    across, within, adjacent = (correlation(float(shared), moe) for shared in (across, within, adjacent))
    print(f"popular={across:.2f}, topical={within - across:.2f}, adjacent={2 * (adjacent - within):.2f}")

    no_logits = np.zeros((layers, 1, moe.experts), np.float32)  # LRU reads none.
    real = Traced(Trace("", layers, moe.experts, top_k, [Step(ids[:, None], no_logits, True) for ids in tokens]))
    shares = (0.25, 0.375, 0.5, 0.625, 0.75)
    print(f"{'LRU misses per use':20}" + "".join(f"{share:8.1%}" for share in shares))
    for routing in (real, GRANITE_LIKE, UNIFORM):
        curves = [hit_curve(routing, moe, LeastRecentlyUsed(), share * moe.experts, layers) for share in shares]
        print(f"{routing.name:20}" + "".join(f"{curve.misses(top_k) / top_k:8.3f}" for curve in curves))


if __name__ == "__main__":
    main()
