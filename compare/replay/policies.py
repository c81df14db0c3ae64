"""Miss rate against memory: a routing trace, replayed through the engine's own policies and slot arithmetic."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...common.progress import Progress, no_progress
from ...common.sizes import ceil_power_of_two
from ...paging.policies.base import Policy, Usage
from ...paging.slots import run_waves
from ...paging.trace import Step, Trace
from .baselines import optimum_misses, placement_misses


@dataclasses.dataclass(frozen=True)
class MissCurves:
    """Counts over a trace's decode steps. Each list has an item for each size of the cache."""

    model: str
    decode_steps: int
    uses: int  # An expert counts once in a layer and step.
    resident_experts: list[float]
    policies: dict[str, list[int]]
    baselines: dict[str, list[int]]


def miss_curves(
    trace: Trace, policies: Mapping[str, Policy], quotas: Sequence[Sequence[int]], progress: Progress = no_progress
) -> MissCurves:
    """Each row of `quotas` is a size of the cache: the slots of every layer."""
    sizes, uses = np.array(quotas, np.int32), trace.decode_uses()
    return MissCurves(
        model=trace.model,
        decode_steps=sum(step.decoding for step in trace.steps),
        uses=int(uses.sum()),
        resident_experts=(sizes.sum(1) / uses.size).tolist(),
        policies={name: _misses(trace, name, policy, sizes, progress).tolist() for name, policy in policies.items()},
        baselines={
            "blind placement": placement_misses(uses, sizes).tolist(),
            "profiled placement": placement_misses(-np.sort(-uses), sizes).tolist(),
            "optimum": optimum_misses(trace, sizes).tolist(),
        },
    )


def _misses(trace: Trace, name: str, policy: Policy, quotas: np.ndarray, progress: Progress) -> np.ndarray:
    state = policy.init(trace.layers, trace.experts)
    owners, total = np.full((*quotas.shape, trace.experts), -1, np.int32), np.zeros(len(quotas), int)
    for done, step in enumerate(trace.steps, 1):
        state, owners, misses = _step(policy, state, owners, quotas, _padded(step))
        total += np.asarray(misses) * step.decoding
        progress(f"Replaying {name}", done, len(trace.steps))
    return total


def _padded(step: Step) -> Usage:
    """With a leading axis L. Its tokens are a power of two, so that few shapes are compiled."""
    _, tokens, experts = step.logits.shape
    padding = ((0, 0), (0, ceil_power_of_two(tokens) - tokens), (0, 0))
    sizes = [np.bincount(ids.ravel(), minlength=experts) for ids in step.expert_ids]
    expert_ids = np.pad(step.expert_ids.astype(np.int32), padding, constant_values=experts)
    arrays: Any = expert_ids, np.array(sizes, np.int32), np.pad(step.logits, padding)
    return Usage(*arrays)


@jax.jit(static_argnums=0)
def _step(policy: Policy, state: Any, owners: jax.Array, quotas: jax.Array, usage: Usage) -> Any:
    """`owners` is [sizes, L, E]. A policy never sees the slots, so one state serves every size."""
    state = jax.vmap(policy.observe)(state, usage)
    priority = jax.vmap(policy.priority)(state)

    def layer(owners: jax.Array, quota: jax.Array, usage: Usage, priority: jax.Array) -> Any:
        return run_waves(owners, quota, 1, usage, lambda: priority, lambda wave, _: None, None, branch=True)[1:]

    owners, misses = jax.vmap(jax.vmap(layer), (0, 0, None, None))(owners, quotas, usage, priority)
    return state, owners, jnp.sum(misses, 1)
