"""The memory plan, as a command prints it at start-up."""

from collections.abc import Sequence

import jax

from ..common.sizes import format_size
from ..models.deployment import Deployment
from ..models.model import Model
from ..models.parallel import processes
from ..models.weights.weight_formats import encoding_names
from ..serve.engine import Engine
from ..serve.memory.limits import KV_DTYPES, EngineLimits, EngineOptions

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
    lines.append(f"formats   {format_names(splits[0].deployment)}")
    if plan.demand.count:
        stored = splits[0].deployment.format.name or "not packed"
        stored += f" but for {plan.demand.raw_experts}, counted as weights" if plan.demand.raw_experts else ""
        stored += f", {format_size(plan.disk_bytes)} on disk" * plan.on_disk
        lines.append(f"experts   {stored}, " + (f"paging mode {limits.paging_mode}" if plan.paged else "all resident"))
    return "\n".join([*mesh_lines(splits[0]), *lines])


def length_line(engine: Engine, options: EngineOptions) -> str:
    """The length limit, and why if it is below the model's."""
    limits, positions = engine.limits, engine.model.architecture.max_positions
    length = min(limits.max_model_len, limits.kv_tokens)
    if length == positions:
        return f"length    {length} tokens, the model's own limit"
    if length == options.max_model_len:
        reason = "as --max_model_len says"
    elif length < limits.kv_tokens:
        reason = "as the attention kernel's page table holds no more; a lower --max_num_seqs leaves more for each"
    elif options.kv_cache_tokens:
        reason = "as the KV cache holds no more (--kv_cache_tokens)"
    else:
        reason = "as the KV cache that fits by default holds no more; --max_model_len asks for a larger one"
    return f"length    {length} of the model's {positions} tokens, {reason}"


def format_names(deployment: Deployment) -> str:
    """Of the weights beside the experts, and of the KV cache if it has another type than the model."""
    weights = f"{encoding_names(deployment.architecture, experts=False) or deployment.dtype.name} weights"
    return weights + "".join(f", {name} KV cache" for name, dtype in KV_DTYPES.items() if dtype == deployment.kv_dtype)


def mesh_lines(model: Model) -> list[str]:
    """None for a machine with one device."""
    mesh, count = model.mesh, processes.count()
    present = jax.device_count() if count > 1 else jax.local_device_count()
    if present == 1:
        return []
    used = f"{mesh.devices} of {present} devices" if mesh.devices < present else f"{present} devices"
    where = f" in {count} processes" if count > 1 else ""
    return [f"mesh      {mesh} on {used}{where}; sizes are for each device, but the pool's is for each host"]
