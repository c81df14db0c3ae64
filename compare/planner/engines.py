"""The programs whose speed can be predicted: pagedmoe, and those whose runs have been published."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...common.errors import UserError
from ...configs import read_config
from ..platforms import Platform
from ..results import Result
from ..workloads import Workload
from .foreign import SglangStep, VllmStep
from .roofline import DEFAULT_EFFICIENCY, Efficiency
from .serving_step import ServingStep

OURS = "pagedmoe"


class Fit(NamedTuple):
    """What `benchmarks/fit_engines.py` found for one kind of device."""

    efficiency: Efficiency
    runs: str  # Those that it was fitted to.
    generations: tuple[str, ...]  # Of their devices.
    # For `throughput`, `tpot` and `ttft`, the measured over the predicted figure in 80% of the runs of left-out models.
    ranges: Mapping[str, tuple[float, float]]


class Launch(NamedTuple):
    """How another engine is started."""

    command: str
    spelling: Mapping[str, str]  # Its words for our flags and their values.
    totals: tuple[str, ...] = ()  # The flags that it counts over all the ranks of the `data` axis, and we for each.


@dataclasses.dataclass(frozen=True)
class Program:
    """An engine. `flags` are ours for its defaults. They and `launches` are by the kind of device."""

    name: str
    title: str
    work: tuple[str, ...] = ("serve",)  # Kinds of workload.
    step: type[ServingStep] = ServingStep
    flags: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    axes: tuple[str, ...] = ("data", "fsdp", "expert", "tensor")  # Of the meshes that are chosen for it.
    launches: Mapping[str, Launch] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @property
    def is_ours(self) -> bool:
        return self.name == OURS

    def fit(self, kind: str) -> Fit | None:
        return None if self.is_ours else _fits(self.name).get(kind)

    def efficiency(self, kind: str) -> Efficiency:
        return fit.efficiency if (fit := self.fit(kind)) else DEFAULT_EFFICIENCY[kind]

    def refusal(self, platform: Platform, workload: Workload) -> str | None:
        if workload.kind not in self.work:
            doing = "serving" if workload.kind == "serve" else "fine-tuning"
            others = " or ".join(name for name, other in PROGRAMS.items() if workload.kind in other.work)
            return f"{self.title} is not predicted for {doing}; use the engine {others}"
        if not self.is_ours and platform.kind not in self.flags:
            return f"No runs of {self.title} on a {platform.kind.upper()} were fitted; use the engine {OURS}"
        return None


@functools.cache
def _fits(name: str) -> dict[str, Fit]:
    return {
        kind: Fit(
            Efficiency(**fit["efficiency"]),
            fit["runs"],
            tuple(fit["generations"]),
            {x: tuple(y) for x, y in fit["ranges"].items()},
        )
        for kind, fit in read_config("engines", name).items()
    }


def _resident(sequences: int, step_tokens: int) -> dict[str, Any]:
    """None of the others pages experts."""
    sizes = {"max_num_seqs": sequences, "max_num_batched_tokens": step_tokens}
    return {"resident_experts": 1.0, "pack_experts": False, **sizes}


_VLLM_WORDS = {
    "tensor": "--tensor-parallel-size",
    "data": "--data-parallel-size",
    "max_num_seqs": "--max-num-seqs",
    "max_num_batched_tokens": "--max-num-batched-tokens",
    "max_model_len": "--max-model-len",
    "kv_dtype": "--kv-cache-dtype",
}
_SGLANG_WORDS = {
    "tensor": "--tp-size",
    "data": "--dp-size",
    "max_num_seqs": "--max-running-requests",
    "max_num_batched_tokens": "--chunked-prefill-size",
    "max_model_len": "--context-length",
    "kv_dtype": "--kv-cache-dtype",
    "fp8": "fp8_e4m3",
}

PROGRAMS = {
    program.name: program
    for program in (
        Program(OURS, OURS, ("serve", "finetune")),
        Program(
            "vllm",
            "vLLM",
            step=VllmStep,
            flags={"gpu": _resident(1024, 8192), "tpu": _resident(256, 2048)},
            axes=("data", "tensor"),
            launches=dict.fromkeys(("gpu", "tpu"), Launch("vllm serve", _VLLM_WORDS)),
        ),
        Program(
            "sglang",
            "SGLang",
            step=SglangStep,
            flags={"gpu": _resident(1024, 8192), "tpu": _resident(256, 2048)},
            axes=("data", "tensor"),
            launches={
                "gpu": Launch("python -m sglang.launch_server --model-path", _SGLANG_WORDS),
                "tpu": Launch(
                    "python -m sgl_jax.launch_server --model-path", _SGLANG_WORDS, ("tensor", "max_num_seqs")
                ),
            },
        ),
        Program("maxtext", "MaxText", ("finetune",), flags={"tpu": {"resident_experts": 1.0, "pack_experts": False}}),
    )
}


def program_of(result: Result, platform: Platform) -> Program:
    """The one that predicts it best. Ours stands in for an engine that is not known there."""
    program = PROGRAMS.get((result.engine.lower().split() or [OURS])[0])
    return program if program and not program.refusal(platform, result.workload) else PROGRAMS[OURS]


def program_named(name: str) -> Program:
    if (program := PROGRAMS.get(name.strip().lower())) is None:
        raise UserError(f"The engine {name!r} cannot be predicted; use {', '.join(PROGRAMS)}")
    return program
