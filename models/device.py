"""The devices that this process runs on: JAX's settings and their memory."""

import os
from pathlib import Path
from typing import Any

import jax
import psutil

from ..kernels.backend import Platform
from ..paging.budget import Limits
from ..paging.errors import UserError
from ..paging.sizes import format_size
from . import processes
from .compile_cache import repair_damaged_programs

_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


def cache_folder() -> Path:
    """Holds compiled programs, quantised experts and the compilers of other platforms. It is safe to delete."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("PAGEDMOE_CACHE") or home / "pagedmoe").expanduser()


def open_device(*, budgeted: bool = False) -> Any:
    """The first device."""
    configure_jax(budgeted=budgeted)
    return jax.local_devices()[0]


def configure_jax(*, budgeted: bool = False) -> None:
    """These settings take effect if JAX has not started yet, and yield to the user's own."""
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.95"  # The rest is for the CUDA context and loaded kernels.
    if budgeted:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault(_PINNED_LIMIT, str(psutil.virtual_memory().total // 10**9 + 1))
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    repair_damaged_programs()


def free_host_memory() -> int:
    """What the system can still give, within a container's limit."""
    free = psutil.virtual_memory().available
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def memory_limits(device_memory: int | None, host_memory: int | None, resident_experts: float | None) -> Limits:
    """The user's budgets, with what the smallest device and host have for those not given.

    On a CPU, the limits of a "device" are those of its whole host.
    """
    devices, free = jax.local_devices(), free_host_memory()
    on_cpu = devices[0].platform == "cpu"
    statistics = [] if on_cpu else [device.memory_stats() for device in devices]
    capacity = min((each["bytes_limit"] - each["bytes_in_use"] for each in statistics), default=free)
    free, capacity = map(min, zip(*processes.gather((free, capacity)), strict=True))
    host = free if host_memory is None else min(host_memory, free)
    if on_cpu:
        return Limits(free if device_memory is None else device_memory, host, resident_experts, combined=free)
    return Limits(capacity if device_memory is None else min(device_memory, capacity), host, resident_experts)


def check_pinned_limit(platform: Platform, pool_bytes: int) -> None:
    limit = os.environ.get(_PINNED_LIMIT, "64")
    if platform == "gpu" and pool_bytes > float(limit) * 2**30:
        raise UserError(
            f"The expert pool needs {format_size(pool_bytes)} of pinned host memory, but {_PINNED_LIMIT} is {limit}; "
            "raise it or unset it"
        )
