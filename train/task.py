"""Fine-tuning, as a task to plan a deployment for: its memory beyond the weights, and kernels for its shapes."""

import dataclasses
from typing import Any

from ..models.architecture import Architecture
from ..models.deployment import Outline
from ..models.loading.task import Task, missing_lora_kernel
from ..models.model import tree_bytes
from ..models.parallel.spreading import device_bytes
from ..models.step.scratch import training_scratch
from ..models.trials.first_run import Work
from ..paging.budget import Demand
from ..serve.memory.limits import EngineLimits, EngineOptions, resolve_limits
from .factors import describe_factors, stored_specs
from .loss import CHUNK_TOKENS
from .settings import Recipe


@dataclasses.dataclass(frozen=True)
class TrainingTask(Task):
    recipe: Recipe
    length: int  # The tokens in a row.
    answering: EngineOptions | None = None  # Of an engine that takes turns with the steps, to evaluate.

    def work(self, architecture: Architecture) -> Work:
        return "training"

    @property
    def sequences(self) -> int:
        return self.recipe.batch_size

    def missing_kernel(self, outline: Outline) -> str | None:
        own = outline.layout.local
        reasons = [mixer.unsupported(outline.dtype, outline.backend, training=True) for mixer in own.mixers]
        adapted = self.recipe.lora.all_adapted(outline.architecture).values() if own.moe else ()
        reasons.append(missing_lora_kernel(outline, {one.rank for one in adapted if one.target.experts}))
        return next((f"no training kernel: {reason}" for reason in reasons if reason), None)

    def size(self, outline: Outline, weights: Demand, limits: Any = None) -> tuple[Demand, EngineLimits | None]:
        """The optimiser's share is the factors and Adam's two moments."""
        recipe, layout, ranks = self.recipe, outline.layout, outline.mesh.ranks
        described, rows = describe_factors(outline.architecture, recipe.lora), recipe.micro_rows(self.length, ranks)
        factors = device_bytes(described, outline.mesh, stored_specs(layout, recipe.lora))
        tokens, passes = rows * self.length, recipe.rank_rows(ranks) // rows
        scratch = training_scratch(outline, tokens, min(CHUNK_TOKENS, tokens), factors, passes)
        if layout.placement:  # Putting the factors in its order gathers them.
            scratch += 2 * tree_bytes(described)
        if self.answering:  # Its KV cache and its copy of the factors exist only between steps.
            shifted = bool(layout.local.moe)
            limits = limits or resolve_limits(self.answering, outline, weights, shifted)
            served = limits.demand(outline, weights, shifted)
            scratch = max(scratch, served.kv + served.scratch - weights.scratch + factors)
        return dataclasses.replace(weights, scratch=weights.scratch + scratch, optimiser=3 * factors), limits
