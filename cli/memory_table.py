"""The memory plan, as a command prints it at start-up."""

from collections.abc import Sequence

from ..models.model import Model
from ..paging.sizes import format_size
from ..serve.limits import EngineLimits

_COLUMNS = ("weights", "slots", "KV", "scratch", "device", "host pool", "experts", "KV tokens")


def memory_table(splits: Sequence[Model], limits: EngineLimits) -> str:
    """A row for each split between slots and KV."""
    rows: list[tuple[str, ...]] = [("memory", *_COLUMNS)]
    for index, (model, kv_tokens) in enumerate(zip(splits, limits.splits, strict=True), 1):
        plan, demand = model.plan, model.plan.demand
        sizes = (
            demand.weights + demand.raw_bytes,
            plan.slot_bytes,
            demand.kv,
            demand.scratch,
            plan.device_bytes,
            plan.host_bytes,
        )
        name = f"  split {index}" if len(splits) > 1 else ""
        rows.append((name, *map(format_size, sizes), f"{plan.slots}/{demand.count}", str(kv_tokens)))
    lines = [f"{name:9}" + "".join(f"{cell:>11}" for cell in cells) for name, *cells in rows]
    plan = splits[0].plan
    if plan.demand.count:
        stored = "packed" if plan.demand.unpacked_bytes else "not packed"
        stored += f" but for {plan.demand.raw_experts}, counted as weights" if plan.demand.raw_experts else ""
        lines.append(f"experts   {stored}, " + (f"paging mode {limits.paging_mode}" if plan.paged else "all resident"))
    return "\n".join(lines)
