"""What a device will hold, as the deployment's own plan has it."""

import dataclasses

from ...models.deployment import Deployment
from ...paging.stream.training import divide_slots
from ..workloads import Finetuning, Workload


@dataclasses.dataclass(frozen=True)
class Memory:
    """In bytes, on each device but for the last."""

    kind: str  # `predicted` or `compiled`.
    device: int  # The sum of the next five.
    weights: int  # All but the experts.
    experts: int
    kv: int
    optimiser: int  # LoRA's factors and Adam's moments.
    temporaries: int
    reserved: int  # What the real command sets aside, and checks against its budget.
    host: int  # The pool of experts, for all devices.


def predicted_memory(deployment: Deployment, workload: Workload) -> Memory:
    plan, demand, experts = deployment.plan, deployment.plan.demand, deployment.plan.slot_bytes
    if isinstance(workload, Finetuning) and plan.paged:  # Every layer keeps as many experts, so some slots go unused.
        kept, wave = divide_slots(plan)
        experts = (kept * demand.layers + 2 * wave) * demand.expert_bytes
    parts = demand.weights + demand.raw_bytes, experts, demand.kv, demand.optimiser, demand.scratch
    return Memory("predicted", sum(parts), *parts, reserved=plan.device_bytes, host=plan.host_bytes)
