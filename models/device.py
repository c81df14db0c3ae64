"""The device that this process runs on: JAX's settings, its memory, and the best kernels for a model there."""

import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.typing import DTypeLike

from ..kernels import expert_ffn, native, paged_attention
from ..kernels.backend import Backend, Platform
from ..kernels.native import library
from ..paging.budget import Limits
from ..paging.errors import UserError
from ..paging.sizes import format_size
from .architecture import Architecture

_CPU_KERNELS = "PAGEDMOE_CPU_KERNELS"
_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


def cache_folder() -> Path:
    """Holds compiled programs and the compilers of other platforms. It is safe to delete."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("PAGEDMOE_CACHE") or home / "pagedmoe").expanduser()


def open_device(*, budgeted: bool = False) -> Any:
    """The first device. The settings below take effect if JAX has not started yet, and yield to the user's own."""
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.95"  # The rest is for the CUDA context and loaded kernels.
    if budgeted:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault(_PINNED_LIMIT, str(psutil.virtual_memory().total // 10**9 + 1))
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return jax.local_devices()[0]


def free_host_memory() -> int:
    """What the system can still give, within a container's limit."""
    free = psutil.virtual_memory().available
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def memory_limits(
    device: Any, device_memory: int | None, host_memory: int | None, resident_experts: float | None
) -> Limits:
    """The user's budgets, with what the machine has for those not given."""
    free = free_host_memory()
    host = free if host_memory is None else min(host_memory, free)
    if device.platform == "cpu":
        return Limits(free if device_memory is None else device_memory, host, resident_experts, combined=free)
    statistics = device.memory_stats()
    capacity = statistics["bytes_limit"] - statistics["bytes_in_use"]
    return Limits(capacity if device_memory is None else min(device_memory, capacity), host, resident_experts)


def check_pinned_limit(platform: Platform, pool_bytes: int) -> None:
    limit = os.environ.get(_PINNED_LIMIT, "64")
    if platform == "gpu" and pool_bytes > float(limit) * 2**30:
        raise UserError(
            f"The expert pool needs {format_size(pool_bytes)} of pinned host memory, but {_PINNED_LIMIT} is {limit}; "
            "raise it or unset it"
        )


def generation_of(device: Any) -> str:
    """A GPU's compute capability, such as `9.0`, or a TPU's kind, such as `TPU v5 lite`."""
    return str(getattr(device, "compute_capability", "")) if device.platform == "gpu" else device.device_kind


def choose_backend(platform: Platform, generation: str, architecture: Architecture, dtype: DTypeLike) -> Backend:
    """Our own kernels where they can run this model, else the XLA path with the reason."""
    if platform == "cpu":
        return _cpu_backend(architecture, dtype)
    if platform == "gpu":
        best = Backend("pallas-gpu", platform, miss_copy="kernel")
        if generation != "9.0":
            return Backend(
                "xla", platform, reason=f"the Pallas kernels need Hopper, not compute capability {generation}"
            )
    else:
        best = Backend("pallas-tpu", platform)
        if re.match(r"TPU v[234]\b", generation):
            return Backend("xla", platform, reason=f"the Pallas kernels need TPU v5 or later, not {generation}")
    reasons = [
        paged_attention.unsupported(kind.heads, kind.kv_heads, kind.head_size, dtype, best)
        for kind in architecture.attention_kinds
    ]
    if architecture.moe:
        reasons.append(expert_ffn.unsupported(architecture.moe.width, architecture.hidden, dtype, best))
    reason = next(filter(None, reasons), None)
    return best if reason is None else Backend("xla", platform, reason=f"no Pallas kernel: {reason}")


def _cpu_backend(architecture: Architecture, dtype: DTypeLike) -> Backend:
    if dtype == jnp.float32:
        return Backend("xla", "cpu")
    available = library.instruction_sets()
    wanted = os.environ.get(_CPU_KERNELS) or available[0]
    if wanted not in (*available, "xla"):
        raise UserError(f"{_CPU_KERNELS} is {wanted}, but this CPU runs {', '.join(available)} and xla")
    asked = "" if wanted == available[0] else f"{_CPU_KERNELS} asks for it"
    if wanted == "xla":
        return Backend("xla", "cpu", reason=asked)
    sizes = [architecture.hidden, *(kind.head_size for kind in architecture.attention_kinds)]
    sizes += [layer.mlp_width or 0 for layer in architecture.layers] + [
        architecture.moe.width if architecture.moe else 0
    ]
    reason = native.unsupported(dtype, *sizes)
    if reason is None:
        try:
            library.load(wanted, cache_folder() / "kernels")
            return Backend("native", "cpu", miss_copy="kernel", reason=asked, instruction_set=wanted)
        except library.BuildError as error:
            reason = str(error)
    return Backend("xla", "cpu", reason=f"no native kernels: {reason}")
