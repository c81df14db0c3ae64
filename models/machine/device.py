"""JAX's settings for this process, the host's memory, and compiling on a device that is short of it."""

import contextlib
import ctypes
import logging
import re
from pathlib import Path

import jax
import psutil

from ...common.cache import PROGRAMS, cache_folder
from ...kernels.backend import Backend
from .compile_cache import repair_damaged_programs

# That pass counts an array again for each kernel that updates it. It then warns, and recomputes for no reason.
_GPU_OPTIONS = {"xla_disable_hlo_passes": "rematerialization"}
# Untuned, XLA's own products can be ten times as slow. cuBLAS chooses its tiles without timing them.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

_log = logging.getLogger(__name__)


def configure_jax() -> None:
    """Keeps compiled programs in the cache folder, unless the user has chosen a place for them."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / PROGRAMS))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    repair_damaged_programs()


def free_host_memory() -> int:
    """What the system can still give, within a container's limit."""
    free = psutil.virtual_memory().available
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def return_freed_memory() -> None:
    """glibc would keep the hundreds of megabytes that compiling has freed."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Other C libraries lack it.
        ctypes.CDLL(None).malloc_trim(0)


def out_of_memory(error: object) -> bool:
    """Whether an error is for lack of device or host memory. A kernel that wants too much VMEM is at fault itself."""
    text = str(error).lower()
    return bool(re.search("out of memory|memoryerror|memory space hbm|allocating device", text)) and "vmem" not in text


def compile_program(lowered: jax.stages.Lowered, backend: Backend) -> jax.stages.Compiled:
    """A GPU's compiler times its choices on copies of a product's operands. Without room for those, it guesses."""
    if backend.platform != "gpu":
        return lowered.compile()
    try:
        return lowered.compile({**_GPU_OPTIONS})
    except jax.errors.JaxRuntimeError as error:
        if not out_of_memory(error):
            raise
    _log.warning(
        "The GPU has no room to tune a program. It is compiled untuned, so it may be slower and round otherwise"
    )
    return lowered.compile({**_GPU_OPTIONS, **_UNTUNED})
