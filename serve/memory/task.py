"""Serving, as a task to plan a deployment for."""

import dataclasses

import numpy as np

from ...common.sizes import format_size
from ...models.architecture import Architecture
from ...models.deployment import Outline
from ...models.loading.task import Task, missing_lora_kernel
from ...models.lora.adapter import Adapter
from ...models.lora.bank import NO_ROOM, Bank, Room, bank_specs, describe_bank, ranks_on_experts
from ...models.lora.chosen import joined_bytes
from ...models.parallel.spreading import device_bytes
from ...models.trials.first_run import Work
from ...paging.budget import Demand
from .limits import KV_DTYPES, EngineLimits, EngineOptions, resolve_limits


@dataclasses.dataclass(frozen=True)
class ServingTask(Task):
    engine: EngineOptions = dataclasses.field(default_factory=EngineOptions)
    adapters: tuple[Adapter, ...] = ()
    room: Room = NO_ROOM

    def work(self, architecture: Architecture) -> Work:
        return "shifted" if self._expert_rank(architecture) else super().work(architecture)

    @property
    def sequences(self) -> int:
        return self.engine.max_num_seqs

    @property
    def kv_dtype(self) -> np.dtype:
        return KV_DTYPES[self.engine.kv_dtype] if self.engine.kv_dtype else super().kv_dtype

    def with_smaller_kv(self) -> dict[str, Task]:
        engines = (dataclasses.replace(self.engine, kv_dtype=name) for name in KV_DTYPES if not self.engine.kv_dtype)
        return {f"--kv_dtype={engine.kv_dtype}": dataclasses.replace(self, engine=engine) for engine in engines}

    def advice(self, outline: Outline) -> list[str]:
        lowered = {"--max_num_seqs": self.sequences > 1, "--speculative_tokens": self.engine.speculative_tokens}
        flags = " or ".join(flag for flag, can in lowered.items() if can)
        advice = [f"A lower {flags} needs less"] if flags else []
        if self.room.places:
            size = format_size(_bank_bytes(self.bank(outline), outline))
            advice.append(f"Of the weights, {size} is room for adapters, which --max_loras and --max_lora_rank set")
        return advice

    def missing_kernel(self, outline: Outline) -> str | None:
        ranks = self._expert_rank(outline.architecture)
        reason = self.work(outline.architecture) == "shifted" and missing_lora_kernel(outline, filter(None, [ranks]))
        return f"no {'adapter' if ranks else 'expert'} kernel: {reason}" if reason else None

    def size(
        self, outline: Outline, weights: Demand, limits: EngineLimits | None = None
    ) -> tuple[Demand, EngineLimits]:
        bank = self.bank(outline)
        scratch = weights.scratch + joined_bytes(bank, outline.layout, outline.backend)
        weights = dataclasses.replace(weights, weights=weights.weights + _bank_bytes(bank, outline), scratch=scratch)
        adapted = self.work(outline.architecture) == "shifted"
        limits = limits or resolve_limits(self.engine, outline, weights, adapted)
        return limits.demand(outline, weights, adapted), limits

    def bank(self, outline: Outline) -> Bank | None:
        """Only described."""
        if not self.adapters and not self.room.places:
            return None
        return describe_bank(self.adapters, outline.layout, outline.dtype, outline.backend, self.room)

    def _expert_rank(self, architecture: Architecture) -> int:
        return max(ranks_on_experts(self.adapters), self.room.rank) if architecture.moe else 0


def _bank_bytes(bank: Bank | None, outline: Outline) -> int:
    return device_bytes(bank, outline.mesh, bank_specs(bank, outline.layout))
