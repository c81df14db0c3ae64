"""Gives the split controller its costs, from the model's sizes."""

from ...models.deployment import Deployment
from ...paging.reuse import ExpertReuse
from ..schedule.scheduler import Scheduler
from .limits import EngineLimits
from .split_controller import Costs, Split, SplitController
from .splits import all_splits

# Bytes a second that a device reads. Choices depend on it only weakly, as the host link is 20 to 100 times slower.
DEVICE_SPEED = 1000 * 10**9


def new_controller(deployment: Deployment[EngineLimits], scheduler: Scheduler) -> SplitController | None:
    """None if the split is fixed."""
    splits, link_speed = all_splits(deployment), deployment.limits.host_link_speed
    demand, moe = deployment.plan.demand, deployment.layout.local.moe
    if moe is None or len(splits) == 1:
        return None
    return SplitController(
        [Split(split.limits.kv_tokens, split.plan.slots) for split in splits],
        Costs(demand.expert_bytes / link_speed, demand.expert_bytes / DEVICE_SPEED, demand.weights / DEVICE_SPEED),
        ExpertReuse(demand.layers, demand.experts, moe.top_k),
        scheduler,
    )
