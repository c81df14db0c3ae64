"""Fine-tuning, as a task to plan a deployment for: its memory beyond the weights, and kernels for its shapes."""

import dataclasses
from typing import Any

from ..models.architecture import Architecture
from ..models.deployment import Outline
from ..models.loading.task import Task, missing_lora_kernel
from ..models.step.scratch import allocator_slack, training_scratch
from ..models.trials.first_run import Work
from ..paging.budget import Demand
from ..serve.memory.limits import EngineLimits, EngineOptions, resolve_limits
from .data import TrainingBatch
from .loss import CHUNK_TOKENS
from .methods import method_of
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

    @property
    def writes_weights(self) -> bool:
        return self.recipe.tunes_weights

    def advice(self, outline: Outline) -> list[str]:
        flags = f"{method_of(self.recipe, outline.architecture).size_flags}, --micro_batch_size or --max_length"
        flags = "--batch_size, " * (self._batch_bytes(outline) > 2**30) + flags
        return [f"A lower {flags} needs less{', as may --eval_answers=0' if self.answering else ''}"]

    def missing_kernel(self, outline: Outline) -> str | None:
        reasons = [
            mixer.unsupported(outline.dtype, outline.backend, training=True) for mixer in outline.layout.local.mixers
        ]
        reasons.append(
            missing_lora_kernel(outline, method_of(self.recipe, outline.architecture).expert_ranks(outline.layout))
        )
        return next((f"no training kernel: {reason}" for reason in reasons if reason), None)

    def size(self, outline: Outline, weights: Demand, limits: Any = None) -> tuple[Demand, EngineLimits | None]:
        """The optimiser's share is what is trained and Adam's two moments."""
        recipe, layout, ranks = self.recipe, outline.layout, outline.mesh.ranks
        recipe.check(outline.architecture, self.options)
        rows = recipe.micro_rows(self.length, ranks)
        tokens, passes = rows * self.length, recipe.rank_rows(ranks) // rows
        trained, gradients, served, joining = method_of(recipe, outline.architecture).sizes(outline, passes)
        passing = training_scratch(outline, tokens, min(CHUNK_TOKENS, tokens))
        scratch = self._batch_bytes(outline) + gradients + max(passing, joining) + allocator_slack(outline)
        if self.answering:  # Its KV cache exists only between steps.
            shifted = bool(layout.local.moe)
            limits = limits or resolve_limits(self.answering, outline, weights, shifted)
            engine = limits.demand(outline, weights, shifted)
            scratch = max(scratch, engine.kv + engine.scratch - weights.scratch + served)
        return dataclasses.replace(weights, scratch=weights.scratch + scratch, optimiser=3 * trained), limits

    def _batch_bytes(self, outline: Outline) -> int:
        """A step is given all of its rows at once."""
        return 4 * len(TrainingBatch._fields) * self.recipe.rank_rows(outline.mesh.ranks) * self.length
