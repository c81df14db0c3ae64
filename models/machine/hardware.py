"""What this process's devices are, found out without opening them here.

Two things must come before a process opens an accelerator: the children that try its kernels, since one process holds
a TPU at a time, and the memory plan, since XLA sizes its allocators once. So a child looks at the devices first.
"""

import ctypes
import dataclasses
import functools
import importlib.util
import logging
import os
import re
from typing import Any

import jax
from jax._src import xla_bridge

from ...common.child import ChildError, call_in_child
from ...kernels.backend import Platform
from . import allocators

_PLUGINS = ("libtpu", "jax_cuda12_plugin", "jax_cuda13_plugin")
_SURVEY_SECONDS = 300  # The hosts of a TPU slice wait for each other.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Hardware:
    platform: Platform
    device_kind: str
    generation: str  # A GPU's compute capability, such as `9.0`, or a TPU's kind, such as `TPU v5 lite`.
    devices: int
    usable: tuple[int, ...] = ()  # The bytes that a run may take of each accelerator.
    total: int = 0  # The whole memory of the smallest one.
    runtime: str = ""  # The versions of the driver and its library.

    @property
    def coherent_link(self) -> bool:
        """Whether NVLink-C2C joins the GPU to a Grace CPU."""
        return re.search(r"\bG[HB]\d00\b", self.device_kind) is not None


def is_open() -> bool:
    """Whether JAX has started in this process. It has no public name for that."""
    return xla_bridge.backends_are_initialized()


def survey() -> Hardware:
    """Opens nothing, unless there can only be a CPU or a child cannot look."""
    if not is_open() and _may_accelerate() and (hardware := _survey_by_child()):
        return hardware
    return look()


def look() -> Hardware:
    """Opens the devices."""
    devices = jax.local_devices()
    first = devices[0]
    generation = str(getattr(first, "compute_capability", "")) if first.platform == "gpu" else first.device_kind
    found = Hardware(first.platform, first.device_kind, generation, len(devices))
    if first.platform == "cpu":
        return found
    statistics = [device.memory_stats() for device in devices]
    return dataclasses.replace(
        found,
        usable=tuple(each["bytes_limit"] - each["bytes_in_use"] for each in statistics),
        total=min(each["bytes_limit"] for each in statistics),
        runtime=f"{first.client.platform_version} {_cuda_version() or ''}".strip(),
    )


def child_environment() -> dict[str, str]:
    """For a child that uses this process's devices briefly."""
    visible = jax.config.values["jax_cuda_visible_devices"]  # Set by joining a job under Slurm.
    platforms = jax.config.values["jax_platforms"]
    shown = {} if visible == "all" else {"JAX_CUDA_VISIBLE_DEVICES": visible}
    return allocators.ON_DEMAND | shown | ({"JAX_PLATFORMS": platforms} if platforms else {})


def _may_accelerate() -> bool:
    return jax.config.values["jax_platforms"] != "cpu" and any(map(importlib.util.find_spec, _PLUGINS))


@functools.cache
def _survey_by_child() -> Hardware | None:
    try:
        hardware = call_in_child(_look_at_free_memory, time_limit=_SURVEY_SECONDS, environment=child_environment())
    except ChildError as error:
        _log.warning("A first look at the devices failed (%s), so their memory is left to JAX's defaults", error)
        hardware = None
    missed_gpu = hardware is None or hardware.platform == "cpu"
    if missed_gpu and importlib.util.find_spec("jax_cuda13_plugin") and 0 < _cuda_version() < 13000:
        _log.warning("CUDA 13 needs NVIDIA's driver 580 or newer. For this driver, install pagedmoe's cuda12 extra")
    return hardware


def _look_at_free_memory() -> Hardware:
    """XLA's limit on a GPU is a share of its whole memory, of which a desktop or another job may hold some."""
    if not allocators.user_set_fraction():
        os.environ[allocators.FRACTION] = str(allocators.MOST_FRACTION)
    hardware = look()
    if hardware.platform != "gpu" or not _cuda_version():
        return hardware
    free, totals = zip(*(_cuda_memory(device.local_hardware_id) for device in jax.local_devices()), strict=True)
    usable = map(allocators.usable_memory, hardware.usable, free, totals)
    return dataclasses.replace(hardware, usable=tuple(usable), total=min(totals))


def _cuda(function: str, *arguments: Any) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise OSError(f"{function} returned {status}")


def _cuda_version() -> int:
    """The newest CUDA that the driver runs, such as 12080, or 0 without a driver."""
    version = ctypes.c_int()
    try:
        _cuda("cuDriverGetVersion", ctypes.byref(version))
    except OSError:
        return 0
    return version.value


def _cuda_memory(ordinal: int) -> tuple[int, int]:
    """The free and the whole bytes of a GPU, on which XLA has made its context."""
    device, context, free, total = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    _cuda("cuDeviceGet", ctypes.byref(device), ordinal)
    _cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _cuda("cuCtxSetCurrent", context)
    _cuda("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value
