"""The misses of what the engine cannot run: fixed placement, and eviction that knows the future.

Both take `quotas` [sizes, L] and return the misses of each size over a trace's decode steps.
"""

import numpy as np

from ...paging.trace import Trace


def placement_misses(uses: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Each layer's first experts in `uses` [L, E] are resident from the start; the others are read without a slot."""
    return (uses * (np.arange(uses.shape[1]) >= quotas[..., None])).sum((1, 2))


def optimum_misses(trace: Trace, quotas: np.ndarray) -> np.ndarray:
    """Belady's rule: keep the experts that are needed soonest. No policy misses less.

    As in the engine, a step's own experts take slots. One that needs more than its slots may keep any that it saw.
    """
    needed = np.stack([step.needed() for step in trace.steps])
    never = len(needed)
    next_use, upcoming = np.empty(needed.shape, np.int32), np.full(needed.shape[1:], never)
    for index in reversed(range(never)):
        next_use[index] = upcoming
        # A prefill's misses are not counted, so nothing is gained by keeping an expert for one.
        upcoming = np.where(needed[index], index if trace.steps[index].decoding else never, upcoming)

    cached, misses = np.zeros((*quotas.shape, trace.experts), bool), np.zeros(len(quotas), int)
    for step, now, when in zip(trace.steps, needed, next_use, strict=True):
        if step.decoding:
            misses += (now & ~cached).sum((1, 2))
        held = now & (now.sum(1) <= quotas)[..., None]
        cached |= now
        order = np.where(held, -1, np.where(cached, when, never + 1)).argsort(kind="stable")
        cached &= order.argsort() < quotas[..., None]
    return misses
