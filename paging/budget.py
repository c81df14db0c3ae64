"""How many slots fit the memory budgets. Plain arithmetic, done before anything is loaded."""

import bisect
import dataclasses
import math

from ..common.errors import DoesNotFit, HostIsShort, UserError
from ..common.sizes import format_size

# The experts that a host holds on their way from disk: about so many bytes, within these counts for each device.
_READING_BYTES, _FEWEST_READ, _MOST_READ = 2**28, 3, 16


@dataclasses.dataclass(frozen=True)
class Demand:
    """Bytes that a job needs on each device, apart from the choice of how many experts are resident."""

    layers: int  # Those with experts.
    experts: int  # In each of them.
    expert_bytes: int  # Of one expert.
    weights: int  # All but the experts.
    kv: int = 0
    scratch: int = 0
    optimiser: int = 0
    unpacked_bytes: int | None = None  # Of one expert, if they are stored packed or quantised.
    raw_experts: int = 0  # Those that do not pack. They stay on the device, beside the slots.
    expert_parts: int = 1  # The devices that a layer's experts are shared among.
    width_parts: int = 1  # Those that each expert is cut among.
    host_devices: int = 1  # Those whose pools are in one host's memory.

    @property
    def fixed(self) -> int:
        return self.weights + self.raw_bytes + self.kv + self.scratch + self.optimiser

    @property
    def all_experts(self) -> int:
        return self.count * self.expert_bytes

    @property
    def raw_bytes(self) -> int:
        return self.raw_experts * (self.unpacked_bytes or 0)

    @property
    def count(self) -> int:
        return self.layers * self.experts

    def slots_for(self, fraction: float) -> int:
        """Those in that share of the experts' bytes before packing or quantising."""
        gain = self.unpacked_bytes / self.expert_bytes if self.unpacked_bytes else 1
        return min(math.floor((fraction * self.count - self.raw_experts) * gain + 1e-9), self.count)


@dataclasses.dataclass(frozen=True)
class Limits:
    """Bytes that a job may use."""

    device: int  # On each device.
    host: int  # On each host.
    resident_experts: float | None = None  # None takes as many as fit.
    combined: int | None = None  # On a CPU, what a "device" and its pool both come out of.
    on_disk: bool = False  # Paged experts stay there, and `host` only bounds a cache of them.
    free: tuple[int, int] | None = None  # What an accelerator and its host have, beyond which no flag can go.

    def cached(self, demand: Demand) -> int | None:
        """A device's experts in that cache. A CPU's slots are the same memory, so there it only keeps reads going."""
        if not self.on_disk:
            return None
        one_each = demand.expert_bytes * demand.host_devices
        reading = min(_READING_BYTES, _MOST_READ * one_each, self.host or _READING_BYTES)
        return min(max((reading if self.combined else self.host) // one_each, _FEWEST_READ), demand.count)

    def pool(self, demand: Demand) -> int:
        """Its bytes, if the experts are paged."""
        return (self.cached(demand) or demand.count) * demand.expert_bytes


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    demand: Demand
    slots: int
    paged: bool  # If not, every expert has a slot and there is no pool.
    cached: int | None = None  # If the experts are paged from disk, the pool holds only so many.

    @property
    def on_disk(self) -> bool:
        return self.cached is not None

    @property
    def quotas(self) -> tuple[int, ...]:
        """Slots of each layer."""
        layers = self.demand.layers
        return tuple(self.slots // layers + (layer < self.slots % layers) for layer in range(layers))

    @property
    def slot_bytes(self) -> int:
        return self.slots * self.demand.expert_bytes

    @property
    def device_bytes(self) -> int:
        return self.demand.fixed + self.slot_bytes

    @property
    def pool_bytes(self) -> int:
        """Of one device."""
        return (self.cached or self.demand.count) * self.demand.expert_bytes if self.paged else 0

    @property
    def pinned_bytes(self) -> int:
        return 0 if self.on_disk else self.pool_bytes

    @property
    def host_bytes(self) -> int:
        return self.pool_bytes * self.demand.host_devices

    @property
    def disk_bytes(self) -> int:
        """Devices that hold the same part of the experts read one copy of it."""
        return self.demand.all_experts * self.demand.expert_parts * self.demand.width_parts * self.on_disk

    def fits(self, limits: Limits) -> bool:
        together = limits.combined is None or self.device_bytes + self.pool_bytes <= limits.combined
        return together and self.device_bytes <= limits.device and (self.on_disk or self.host_bytes <= limits.host)

    def __str__(self) -> str:
        demand = self.demand
        parts = {
            "weights": demand.weights + demand.raw_bytes,
            "slots": self.slot_bytes,
            "KV": demand.kv,
            "scratch": demand.scratch,
            "optimiser state": demand.optimiser,
        }
        listed = ", ".join(f"{name} {format_size(size)}" for name, size in parts.items())
        disk = f", disk {format_size(self.disk_bytes)}" * self.on_disk
        return f"device {format_size(self.device_bytes)} ({listed}), host pool {format_size(self.host_bytes)}{disk}"


def plan_memory(demand: Demand, limits: Limits) -> MemoryPlan:
    """The plan that `limits` asks for, or an error with flag values that fit."""
    fraction = limits.resident_experts
    if fraction is not None and not 0 <= fraction <= 1:
        raise UserError(f"--resident_experts={fraction:g} is not a fraction: use a value above 0 and at most 1")
    slots = _most_slots(demand, limits) if fraction is None else demand.slots_for(fraction)
    plan = _with_slots(demand, slots, limits)
    # A share that gives each layer a slot on one device gives it a slot on every device of a mesh.
    unshared = dataclasses.replace(demand, experts=demand.experts * demand.expert_parts)
    if fraction is not None and unshared.slots_for(fraction) < demand.layers:
        raise UserError(
            f"--resident_experts={fraction:g} leaves a layer with no slot. The least is "
            f"--resident_experts={_fraction(_with_slots(unshared, 0))}, which needs {plan}; "
            f"{_fixes(plan, limits, 'with')}"
        )
    if not plan.fits(limits):
        no_pool_fits = plan.host_bytes > limits.host and not plan.on_disk
        if plan.device_bytes > limits.device:
            short = f"{format_size(limits.device)} of device memory"
        elif no_pool_fits:
            short = f"{format_size(limits.host)} of host memory"
        else:
            short = f"this machine's {format_size((limits.combined or 0) * demand.host_devices)} of free host memory"
        error = DoesNotFit if plan.device_bytes > limits.device and not no_pool_fits else HostIsShort
        raise error(f"The model does not fit {short}. It needs {plan}; {_fixes(plan, limits, 'use')}")
    return plan


def least_memory(demand: Demand) -> str:
    """What a job needs at the two ends: with a slot for each layer, and with no pool."""
    paged, resident = _with_slots(demand, 0), _with_slots(demand, demand.count)
    if not demand.layers:
        return f"device {format_size(resident.device_bytes)}"
    return (
        f"device {format_size(paged.device_bytes)} with a host pool of {format_size(paged.host_bytes)}, "
        f"or device {format_size(resident.device_bytes)} with none"
    )


def _with_slots(demand: Demand, slots: int, limits: Limits | None = None) -> MemoryPlan:
    slots = max(slots, demand.layers)
    paged = slots < demand.count
    return MemoryPlan(demand, slots, paged, limits.cached(demand) if limits and paged else None)


def _most_slots(demand: Demand, limits: Limits) -> int:
    total = demand.count
    if total == 0 or _with_slots(demand, total).fits(limits):
        return total
    room = limits.device if limits.combined is None else min(limits.device, limits.combined - limits.pool(demand))
    return min((room - demand.fixed) // demand.expert_bytes, total - 1)


def _fraction(plan: MemoryPlan) -> str:
    """The shortest `--resident_experts` that gives the plan's slots."""
    demand, scale = plan.demand, 10 ** len(str(plan.demand.count))
    return f"{bisect.bisect_left(range(scale + 1), plan.slots, key=lambda n: demand.slots_for(n / scale)) / scale:g}"


def _fixes(plan: MemoryPlan, limits: Limits, verb: str) -> str:
    demand = plan.demand
    flags = f"--device_memory={format_size(plan.device_bytes)}"
    if plan.paged and not plan.on_disk:
        flags += f" and --host_memory={format_size(plan.host_bytes)}"
    free = limits.free
    is_short = free and (plan.device_bytes > free[0] or (plan.host_bytes > free[1] and not plan.on_disk))
    fixes = [f"{verb} at least {flags}{', on a machine with that much free' if is_short else ''}"]
    if demand.layers:
        best = _with_slots(demand, _most_slots(demand, limits), limits)
        resident = _with_slots(demand, demand.count)
        if best.fits(limits):
            fixes.append(f"--resident_experts={_fraction(best)} fits as it is")
        elif plan.paged:
            fixes.append(f"--device_memory={format_size(resident.device_bytes)} needs no pool")
    return "; ".join(fixes)
