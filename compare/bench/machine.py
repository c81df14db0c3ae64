"""This machine, as a result records it."""

import dataclasses
import datetime
import functools
import platform as host
import resource
import sys
from importlib import metadata
from typing import Any

import jax

from ...configs import config_names
from ...models.loading.options import ModelOptions
from ...models.machine.hardware import survey
from ...models.model import Model
from ..platforms import Platform, read_platform
from ..resolved import resolved

_PACKAGES = ("pagedmoe", "jax", "jaxlib", "flax", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin", "tokenizers")
_MEMORY_TOLERANCE = 0.2  # The runtime keeps some. An H100, a GH200 and an H200 differ by more, or the nearest wins.


@dataclasses.dataclass(frozen=True)
class MeasuredMachine:
    kind: str
    generation: str
    device: str
    devices: int
    device_memory: int | None  # None on a CPU.

    def distance(self, platform: Platform) -> float:
        """How far its device's memory is from the platform's, as a share."""
        return abs(self.device_memory / platform.device_memory - 1) if self.device_memory else 0.0

    def can_be(self, platform: Platform) -> bool:
        """It may have devices to spare."""
        same = platform.kind == self.kind and (self.kind == "cpu" or platform.generation == self.generation)
        return same and platform.devices <= self.devices and self.distance(platform) <= _MEMORY_TOLERANCE

    def platform(self, devices: int) -> Platform | None:
        """The smallest provided platform that it can be, for a run on `devices`."""
        platforms = [read_platform(name) for name in config_names("platforms")]
        fitting = [platform for platform in platforms if self.can_be(platform) and platform.devices >= devices]
        return min(fitting, key=lambda platform: (self.distance(platform), platform.devices), default=None)


@functools.cache
def this_machine() -> MeasuredMachine:
    """Call it before a model loads, since the device's allocator is then no larger than that model's budget."""
    own = survey()
    if own.platform == "cpu":
        return MeasuredMachine("cpu", "cpu", read_platform("cpu").description, own.devices, None)
    return MeasuredMachine(own.platform, own.generation, own.device_kind, own.devices, own.total)


def today() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def versions() -> dict[str, str]:
    found = {"python": host.python_version()}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def run_fields(model: Model, options: ModelOptions, platform: Platform | None) -> dict[str, Any]:
    """The fields of a `Result` that every run on this machine has."""
    machine, devices = this_machine(), model.mesh.devices
    platform = platform or machine.platform(devices)
    return {
        "kind": "measured",
        "date": today(),
        "model": options.model,
        "platform": platform and platform.name,
        "device": machine.device,
        "devices": devices,
        "mesh": str(model.mesh),
        "backend": str(model.backend),
        "versions": versions(),
        "settings": dataclasses.asdict(options),
        "resolved": resolved(model.deployment),
        "peak_memory_bytes": _peak_memory(machine),
    }


def _peak_memory(machine: MeasuredMachine) -> int:
    if machine.kind == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices())
