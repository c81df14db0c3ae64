"""Gives the split controller its costs, from the model's sizes."""

from collections.abc import Sequence

from ...paging.reuse import ExpertReuse
from ..schedule.scheduler import Scheduler
from ..step.programs import Programs
from .split_controller import Costs, Split, SplitController

# Bytes a second that a device reads. Choices depend on it only weakly, as the host link is 20 to 100 times slower.
DEVICE_SPEED = 1000 * 10**9


def new_controller(splits: Sequence[Programs], scheduler: Scheduler) -> SplitController | None:
    """None if the split is fixed."""
    model, link_speed = splits[0].model, splits[0].limits.host_link_speed
    demand, moe = model.plan.demand, model.layout.local.moe
    if moe is None or len(splits) == 1:
        return None
    return SplitController(
        [Split(split.limits.kv_tokens, split.model.plan.slots) for split in splits],
        Costs(demand.expert_bytes / link_speed, demand.expert_bytes / DEVICE_SPEED, demand.weights / DEVICE_SPEED),
        ExpertReuse(demand.layers, demand.experts, moe.top_k),
        scheduler,
    )
