"""What `pagedmoe check` found on this kind of device, which later runs follow."""

import dataclasses
import json
import logging
import os
import re
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import pydantic
from jax.typing import DTypeLike

from ..kernels.backend import Backend
from ..kernels.plans import Layer, Plan
from ..paging.errors import UserError
from . import processes
from .device import cache_folder

VERSION = 1
QUANTISED = "quantised experts"  # In `Backend.failed`, it stands for both expert ops of a model that has them.

# The op that XLA takes over when a case of `check` fails. For any other case, it takes over all.
_OPS = {
    "paged_attention": "paged_attention",
    "flash_attention": "flash_attention",
    "expert_ffn": "expert_ffn",
    "routed_ffn": "expert_ffn",
    "packed_ffn": "expert_ffn",
    "expert_forward": "expert_train",
    "expert_backward": "expert_train",
    "grouped_matmul": "grouped_matmul",
    "unpack": "packing",
    "quantised_ffn": QUANTISED,
    "quantised_forward": QUANTISED,
    "quantised_backward": QUANTISED,
}

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Failure:
    """A kernel that is wrong at one model's sizes is trusted with no other's."""

    kernel: str
    model: str
    build: str  # As `build_of` gives it.


def build_of(backend: Backend, dtype: DTypeLike) -> str:
    return " ".join(filter(None, [backend.name, backend.instruction_set, jnp.dtype(dtype).name]))


@dataclasses.dataclass(frozen=True)
class Findings:
    failures: tuple[Failure, ...] = ()
    plans: tuple[tuple[Layer, Plan], ...] = ()
    link_bytes_per_s: float | None = None
    version: int = VERSION

    @classmethod
    def read(cls, device: Any) -> Self:
        """Nothing, if this device was not checked with this JAX or the file cannot be used."""
        path = findings_path(device)
        try:
            findings = pydantic.TypeAdapter(cls).validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, ValueError):
            findings = None
        if findings is None or findings.version != VERSION or not 0 < (findings.link_bytes_per_s or 1) < 1e15:
            _log.warning("Ignoring %s, which is damaged or from another version; run `pagedmoe check` again", path)
            return cls()
        return findings

    @classmethod
    def shared(cls, device: Any) -> "Findings":
        """A job's processes must compile the same programs, so all take every failure and the first's measurements."""
        found = processes.gather(cls.read(device))
        return dataclasses.replace(found[0], failures=tuple(dict.fromkeys(x for each in found for x in each.failures)))

    def write(self, device: Any) -> Path:
        path = findings_path(device)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}.tmp")
            partial.write_text(json.dumps(dataclasses.asdict(self)))
            return partial.replace(path)
        except OSError as error:
            raise UserError(f"Cannot save what the check found: {error}. PAGEDMOE_CACHE moves its folder") from error

    def updated(self, model: str, build: str, new: "Findings") -> "Findings":
        """After `model` is checked again, which clears its earlier failures."""
        kept = (failure for failure in self.failures if (failure.model, failure.build) != (model, build))
        plans = tuple((dict(self.plans) | dict(new.plans)).items())
        return Findings((*kept, *new.failures), plans, new.link_bytes_per_s or self.link_bytes_per_s)

    def apply(self, backend: Backend, dtype: DTypeLike) -> Backend:
        """`backend` with the measured choices, and without the kernels that failed."""
        failures = {x.kernel: x.model for x in self.failures if x.build == build_of(backend, dtype)}
        backend = dataclasses.replace(backend, plans=self.plans, link_bytes_per_s=self.link_bytes_per_s)
        # In this order, since the pager is checked with the miss copy that takes over.
        for kernel in sorted(failures, key=lambda kernel: kernel == "pager"):
            changes: dict[str, Any]
            if kernel in ("miss_copy", "pager"):
                form = "loop" if (kernel, backend.miss_copy) == ("miss_copy", "kernel") else "host"
                changes, remedy = {"miss_copy": form}, f"misses are copied by the {form}"
            elif backend.name == "xla":
                changes, remedy = {}, "nothing can take its place"
            elif kernel in _OPS:
                changes, remedy = {"failed": backend.failed | {_OPS[kernel]}}, f"XLA computes {_OPS[kernel]}"
            else:
                backend, changes, remedy = backend.fall_back(""), {}, "XLA computes every op"
            reason = f"{kernel} failed `pagedmoe check --model={failures[kernel]}`, so {remedy}"
            backend = dataclasses.replace(backend, reason="; ".join(filter(None, [backend.reason, reason])), **changes)
        return backend


def findings_path(device: Any) -> Path:
    kind = re.sub(r"[^a-z0-9]+", "-", device.device_kind.lower())
    return cache_folder() / "checks" / f"{kind}-jax-{jax.__version__}.json"
