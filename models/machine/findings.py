"""What checks of the kernels found on this kind of device, which later runs follow."""

import dataclasses
import json
import logging
import re
from collections.abc import Container
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...common.cache import cache_folder
from ...common.errors import UserError
from ...common.files import write_whole
from ...kernels.backend import Backend
from ...kernels.plans import ExpertLayer, Plan
from ..parallel import processes

VERSION = 1
# In `Backend.failed`, each stands for both expert ops of a model that has such experts.
QUANTISED, CODED = "quantised experts", "coded experts"

# The op that each case of a check stands for. If a case that is not here fails, XLA takes over all.
OPS = {
    "paged_attention": "paged_attention",
    "fp8_attention": "paged_attention",
    "flash_attention": "flash_attention",
    "delta_rule": "delta_rule",
    "delta_training": "delta_training",
    "indexed_attention": "indexed_attention",
    "routed_ffn": "expert_ffn",
    "expert_ffn": "expert_ffn",
    "packed_ffn": "expert_ffn",
    "quantised_ffn": "expert_ffn",
    "coded_ffn": "expert_ffn",
    "expert_forward": "expert_train",
    "expert_backward": "expert_train",
    "packed_forward": "expert_train",
    "packed_backward": "expert_train",
    "quantised_forward": "expert_train",
    "quantised_backward": "expert_train",
    "coded_forward": "expert_train",
    "coded_backward": "expert_train",
    "coded_linear": "linear",
    "grouped_matmul": "grouped_matmul",
    "norms": "norms",
    "routing": "routing",
    "sampling": "sampling",
    "unpack": "packing",
    "miss_copy": "miss_copy",
    "pager": "miss_copy",
    "in_place": "in_place",
}

_MOST_PASSES = 1000

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Failure:
    """A kernel that is wrong at one model's sizes is trusted with no other's."""

    kernel: str  # The case's name. `pager` is the miss copy in the form that took over from a failed one.
    model: str
    build: str  # As `build_of` gives it.


def build_of(backend: Backend, dtype: DTypeLike) -> str:
    return " ".join(filter(None, [backend.name, backend.instruction_set, jnp.dtype(dtype).name]))


@dataclasses.dataclass(frozen=True)
class Findings:
    failures: tuple[Failure, ...] = ()
    plans: tuple[tuple[ExpertLayer, Plan], ...] = ()
    link_bytes_per_s: float | None = None
    version: int = VERSION
    passes: tuple[str, ...] = ()  # Names the trials that first runs have passed.

    @classmethod
    def read(cls, device_kind: str) -> Self:
        """Nothing, if this device was not checked with this JAX or the file cannot be used."""
        path = findings_path(device_kind)
        try:
            return cls._parse(**json.loads(path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, ValueError, TypeError):
            _log.warning("Ignoring %s, which is damaged or from another version; run `pagedmoe check` again", path)
            return cls()

    @classmethod
    def _parse(
        cls, failures: Any = (), plans: Any = (), link_bytes_per_s: Any = None, version: Any = VERSION, passes: Any = ()
    ) -> Self:
        if version != VERSION or not 0 < (link_bytes_per_s or 1) < 1e15:
            raise ValueError
        failures = (Failure(**one) for one in failures)
        plans = ((ExpertLayer(*key), Plan(*plan)) for key, plan in plans)
        findings = cls(tuple(failures), tuple(plans), link_bytes_per_s, passes=tuple(passes))
        hash(findings)  # Refuses a list where a name or a number belongs.
        return findings

    def shared(self) -> "Findings":
        """A job's processes must compile the same programs, so all take every failure and the first's measurements."""
        found = processes.gather(self)
        failures = tuple(dict.fromkeys(failure for each in found for failure in each.failures))
        return dataclasses.replace(found[0], failures=failures, passes=self.passes)

    def save(self, device_kind: str, rechecked: tuple[str, str] | None = None) -> None:
        """Adds these to the saved ones, which lose their failures of the model and build that were `rechecked`."""
        old = self.read(device_kind)
        old = dataclasses.replace(old, failures=tuple(x for x in old.failures if (x.model, x.build) != rechecked))
        try:
            write_whole(findings_path(device_kind), json.dumps(dataclasses.asdict(old.joined(self))).encode())
        except OSError as error:
            raise UserError(f"Cannot save what the check found: {error}. PAGEDMOE_CACHE moves its folder") from error

    def joined(self, new: "Findings") -> "Findings":
        return Findings(
            tuple(dict.fromkeys(self.failures + new.failures)),
            tuple((dict(self.plans) | dict(new.plans)).items()),
            new.link_bytes_per_s or self.link_bytes_per_s,
            passes=tuple(dict.fromkeys(self.passes + new.passes))[-_MOST_PASSES:],
        )

    def apply(self, backend: Backend, dtype: DTypeLike, forced: Container[str] = ()) -> Backend:
        """`backend` with the measured choices, and each op that failed in its next form, unless it is `forced`."""
        build = build_of(backend, dtype)
        failures = {
            x.kernel: x.model for x in self.failures if x.build == build and OPS.get(x.kernel, "") not in forced
        }
        backend = dataclasses.replace(backend, plans=self.plans, link_bytes_per_s=self.link_bytes_per_s)
        for kernel in sorted(failures, key=lambda kernel: kernel == "pager"):
            changes: dict[str, Any]
            if kernel in ("miss_copy", "pager"):
                form = "loop" if (kernel, backend.miss_copy) == ("miss_copy", "kernel") else "host"
                changes, remedy = {"miss_copy": form}, f"misses are copied by the {form}"
            elif backend.name == "xla":
                changes, remedy = {}, "nothing can take its place"
            elif kernel == "in_place":
                changes, remedy = {"chip": backend.built_for._replace(coherent=False)}, "misses are copied first"
            elif kernel == "routed_ffn":
                changes, remedy = {"expert_forms": ("dispatched",)}, "XLA gathers the experts' tokens"
            elif kernel in OPS:
                op = OPS[kernel]
                if op.startswith("expert"):
                    op = {"quantised": QUANTISED, "coded": CODED}.get(kernel.partition("_")[0], op)
                changes, remedy = {"failed": backend.failed | {op}}, f"XLA computes {op}"
            else:
                backend, changes, remedy = backend.fall_back(""), {}, "XLA computes every op"
            why = f"{kernel} failed here, so {remedy} until `pagedmoe check --model={failures[kernel]}` passes"
            backend = backend.changed(why, **changes)
        return backend


def findings_path(device_kind: str) -> Path:
    kind = re.sub(r"[^a-z0-9]+", "-", device_kind.lower())
    return cache_folder() / "checks" / f"{kind}-jax-{jax.__version__}.json"
