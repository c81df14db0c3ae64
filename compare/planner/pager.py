"""How many experts a step finds in its slots, from the engine's own policy and slot arithmetic."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...models.architecture import MoeSpec
from ...paging.policies.base import Policy, Usage
from ...paging.slots import run_waves
from .routing import STEPS, STREAMS, RoutingModel, samples_of

_BATCHES = (1, 2, 4, 8, STREAMS)
_WARM_STEPS = STEPS // 4


class HitCurve(NamedTuple):
    """For one layer, on average: the hits of steps that need so many experts."""

    needed: tuple[float, ...]
    hits: tuple[float, ...]

    def misses(self, needed: float) -> float:
        return max(needed - float(np.interp(needed, self.needed, self.hits)), 0)


def blind_curve(moe: MoeSpec, quota: float) -> HitCurve:
    """Of slots that hold any `quota` experts."""
    return HitCurve((0, moe.experts), (0, quota))


@functools.lru_cache(256)
def hit_curve(routing: RoutingModel, moe: MoeSpec, policy: Policy, quota: float, layers: int) -> HitCurve:
    """Replays steady decoding at a few batch sizes. `quota` is the mean of the slots of the `layers`."""
    samples = samples_of(routing, moe)
    bounds = np.floor(quota * np.arange(len(samples) + 1) + 0.5)
    quotas, state = np.diff(bounds).astype(np.int32), jax.tree.map(np.asarray, policy.init(layers, moe.experts))
    counts = []
    with jax.default_device(jax.devices("cpu")[0]):
        for index, (sample, slots) in enumerate(zip(samples, quotas, strict=True)):
            # The slots start full, or a large cache would spend the whole replay filling.
            by_use = np.argsort(-sample.chosen.sum((0, 1)), kind="stable")
            owners = np.where(np.arange(moe.experts) < slots, by_use, -1).astype(np.int32)
            own_state = jax.tree.map(lambda part, index=index: part[index * layers // len(samples)], state)
            counts.append(_replay(policy, own_state, owners, slots, sample.expert_ids.astype(np.int32), sample.logits))
    needed, misses = np.mean(counts, 0, dtype=float).T
    hits = np.minimum((needed - misses) * quota / quotas.mean(), needed)
    points = sorted((dict(zip(needed.tolist(), hits.tolist(), strict=True)) | {0: 0, moe.experts: quota}).items())
    return HitCurve(*zip(*points, strict=True))


@jax.jit(static_argnums=0)
def _replay(policy: Policy, state: Any, owners: jax.Array, quota: Any, ids: jax.Array, logits: jax.Array) -> jax.Array:
    """[batch sizes, 2]: the experts that a step needs, and its misses."""
    experts = len(owners)

    def run_batch(batch: jax.Array) -> jax.Array:
        def run_step(carry: Any, routed: Any) -> tuple[Any, jax.Array]:
            real_ids = jnp.where(jnp.arange(STREAMS)[:, None] < batch, routed[0], experts)
            usage = Usage(real_ids, jnp.zeros(experts, jnp.int32).at[real_ids].add(1, mode="drop"), routed[1])
            after = policy.observe(carry[0], usage)
            priority = policy.priority(after)
            _, held, misses = run_waves(carry[1], quota, 1, usage, lambda: priority, lambda *_: None, None, branch=True)
            return (after, held), jnp.stack([(usage.sizes > 0).sum(), misses])

        return lax.scan(run_step, (state, owners), (ids, logits))[1][_WARM_STEPS:].mean(0)

    return lax.map(run_batch, jnp.array(_BATCHES))
