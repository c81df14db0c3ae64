"""Which implementation of the ops a program uses."""

import dataclasses
import importlib
from types import ModuleType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .chips import H100, V6E, Chip
from .numerics import FP8
from .plans import ExpertLayer, Form, Plan

type Platform = Literal["cpu", "gpu", "tpu"]
type BackendName = Literal["pallas-tpu", "pallas-gpu", "native", "xla", "reference"]
type MissCopy = Literal["kernel", "loop", "host"]

COMPILER_OPTIONS: dict[str, Any] = {
    # XLA otherwise keeps float32 intermediates in some fusions and not in others, so that the same bfloat16 expression
    # gives different bits inside and outside the pager's loops.
    "xla_allow_excess_precision": False,
    "xla_gpu_dot_merger_threshold_mb": 0,  # To join a layer's products, it would copy their weights in every step.
}
if jax.__version_info__ < (0, 12):
    # That fusion points a kernel's result into a loop's stacked results, which is wrong if the kernel works in place.
    COMPILER_OPTIONS["xla_gpu_enable_dynamic_slice_fusion"] = False

_MODULES = {"pallas-tpu": "tpu", "pallas-gpu": "gpu", "native": "native", "xla": "xla", "reference": "reference"}
# The ops that an accelerator has no kernel for.
LEFT_TO_XLA = {
    "pallas-gpu": frozenset({"indexed_training", "recall", "sampling"}),
    "pallas-tpu": frozenset({"indexed_attention", "indexed_training", "recall", "sampling"}),
}


@dataclasses.dataclass(frozen=True)
class Backend:
    """The kernels for the platform being compiled for, which need not be the one that runs this process.

    Attributes:
      name: The family of kernels.
      platform: Where the program runs.
      miss_copy: How an expert gets from the pool to a slot; see `miss_copy`.
      reason: Why this is not the platform's best back end; empty when it is.
      instruction_set: What the native kernels were built for.
      chip: What the Pallas kernels are built for; by default an H100 or a v6e.
      failed: The ops that XLA computes, as their kernels failed a check on this device or the user asks for it.
      expert_forms: Those that a serving step's experts may take. Where none can run, they are `dispatched`.
      plans: The fastest plans for the experts, as `pagedmoe check` measured them on this device.
      link_bytes_per_s: The rate of the miss copy that it measured, if it has.
    """

    name: BackendName
    platform: Platform
    miss_copy: MissCopy = "loop"
    reason: str = ""
    instruction_set: str = ""
    chip: Chip | None = None
    failed: frozenset[str] = frozenset()
    expert_forms: tuple[Form, ...] = ("fused", "split", "tall", "dispatched")
    plans: tuple[tuple[ExpertLayer, Plan], ...] = dataclasses.field(default=(), repr=False)
    link_bytes_per_s: float | None = None

    def __str__(self) -> str:
        name = f"xla with native {self.instruction_set} kernels" if self.name == "native" else self.name
        return f"{name} on {self.platform}" + (f" ({self.reason})" if self.reason else "")

    def changed(self, why: str, **changes: Any) -> "Backend":
        return dataclasses.replace(self, reason="; ".join(filter(None, [self.reason, why])), **changes)

    def fall_back(self, reason: str) -> "Backend":
        """The XLA path, for a job that needs a kernel which this back end lacks."""
        miss_copy = "loop" if self.name == "native" else self.miss_copy
        reason = "; ".join(filter(None, [reason, self.reason]))
        return Backend("xla", self.platform, miss_copy, reason, link_bytes_per_s=self.link_bytes_per_s)

    def without(self, op: str, why: str) -> "Backend":
        """With XLA in the place of the op's kernel."""
        return self.changed(why, failed=self.failed | {op})

    def lacking(self, *forms: Form) -> "Backend":
        """For experts in a format that the kernels of those forms do not take, or take only slowly."""
        return dataclasses.replace(self, expert_forms=tuple(form for form in self.expert_forms if form not in forms))

    @property
    def unfused(self) -> "Backend":
        """For coded experts."""
        return self.lacking("fused", "tall")

    def family(self, op: str) -> BackendName:
        """Whose kernel computes the op in package `op`."""
        name = op.rpartition(".")[2]
        return "xla" if name in self.failed or name in LEFT_TO_XLA.get(self.name, ()) else self.name

    def has_kernel(self, op: str) -> bool:
        """If not, XLA's ops compute it."""
        return self.family(op) not in ("xla", "reference")

    def is_pallas(self, op: str) -> bool:
        return self.family(op).startswith("pallas")

    def module(self, op: str) -> ModuleType:
        """This back end's implementation of the op in package `op`. Pallas is slow to import, so it loads late."""
        return importlib.import_module(f"{op}.{_MODULES[self.family(op)]}")

    def unsupported(self, op: str, *sizes: Any) -> str | None:
        """Why its kernel for the op cannot take these sizes and types, or None if it can. XLA takes any."""
        return self.module(op).unsupported(*sizes) if self.has_kernel(op) else None

    @property
    def built_for(self) -> Chip:
        return self.chip or (H100 if self.platform == "gpu" else V6E)

    def options(self, op: str) -> dict[str, Any]:
        """Keyword arguments that only this back end's implementation of `op` takes."""
        return {"chip": self.built_for} if self.family(op) == "pallas-gpu" else {}

    def storage_dtype(self, dtype: DTypeLike) -> np.dtype:
        """The type of large buffers that hold `dtype` values.

        XLA's CPU compiler widens whole bfloat16 arrays to float32 to slice or update them, but leaves integers alone.
        It does the same to fp8, which most GPUs lack too.
        """
        if jnp.dtype(dtype) == FP8:
            return FP8 if self.platform == "tpu" else np.dtype(np.uint8)
        as_bits = self.name in ("native", "xla") and self.platform == "cpu" and jnp.dtype(dtype) == jnp.bfloat16
        return np.dtype(np.uint16 if as_bits else dtype)
