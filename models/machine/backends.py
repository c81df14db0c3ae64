"""The best kernels for a model on a device."""

import os

import jax.numpy as jnp
from jax.typing import DTypeLike

from ...common.cache import cache_folder
from ...common.errors import UserError
from ...kernels import expert_ffn, native
from ...kernels.backend import Backend, Platform
from ...kernels.chips import gpu_chip, tpu_chip
from ...kernels.native import library
from ..architecture import Architecture

_CPU_KERNELS = "PAGEDMOE_CPU_KERNELS"


def choose_backend(
    platform: Platform, generation: str, architecture: Architecture, dtype: DTypeLike, coherent_link: bool = False
) -> Backend:
    """Our own kernels where they can run this model, else the XLA path with the reason."""
    if platform == "cpu":
        return _cpu_backend(architecture, dtype)
    if platform == "gpu":
        best = Backend("pallas-gpu", platform, miss_copy="kernel", chip=gpu_chip(generation, coherent_link))
        if best.chip is None:
            reason = f"the Pallas kernels need compute capability 8.x, 9.0, 10.x or 12.x, not {generation}"
            return Backend("xla", platform, reason=reason)
    else:
        best = Backend("pallas-tpu", platform, chip=tpu_chip(generation))
        if best.chip is None:
            return Backend("xla", platform, reason=f"the Pallas kernels need TPU v5, v6 or v7, not {generation}")
    reasons = [mixer.unsupported(dtype, best, training=False) for mixer in architecture.mixers]
    if architecture.moe:
        reasons.append(expert_ffn.unsupported(architecture.moe.width, architecture.hidden, dtype, best))
    reason = next(filter(None, reasons), None)
    if reason is not None:
        return Backend("xla", platform, reason=f"no Pallas kernel: {reason}")
    return best


def load_kernels(backend: Backend) -> None:
    """Readies a back end that another process chose."""
    if backend.instruction_set:
        library.load(backend.instruction_set, cache_folder() / "kernels")


def load_host_functions() -> str | None:
    """Loads the native library for its functions that prepare weights, on any back end. Says why if it cannot."""
    try:
        if library.loaded() is None:
            library.load(library.instruction_sets()[0], cache_folder() / "kernels")
    except library.BuildError as error:
        return str(error)
    return None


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
    best = Backend("native", "cpu", miss_copy="kernel", reason=asked, instruction_set=wanted)
    widths = [x.mlp_width or 0 for x in architecture.layers] + [architecture.moe.width if architecture.moe else 0]
    reasons = (mixer.unsupported(dtype, best, training=False) for mixer in architecture.mixers)
    reason = native.unsupported(dtype, architecture.hidden) or next(filter(None, reasons), None)
    reason = reason or native.unsupported(dtype, *widths)
    if reason is None:
        try:
            library.load(wanted, cache_folder() / "kernels")
            return _for_dense_inputs(best, architecture, dtype)
        except library.BuildError as error:
            reason = str(error)
    return Backend("xla", "cpu", reason=f"no native kernels: {reason}")


def _for_dense_inputs(best: Backend, architecture: Architecture, dtype: DTypeLike) -> Backend:
    """The native product reads whole vectors of a matrix's inputs, and a low-rank one may have any number."""
    for spec in dict.fromkeys(architecture.layers):
        for name, (inputs, _) in architecture.dense_matrices(spec).items():
            if reason := native.unsupported(dtype, inputs.size):
                return best.without("linear", f"XLA computes linear for {name}: {reason}")
    return best
