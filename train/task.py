"""Fine-tuning, as a task to plan a deployment for: its memory beyond the weights, and kernels for its shapes."""

import dataclasses

import numpy as np

from ..kernels.backend import Backend
from ..models.architecture import Axis
from ..models.deployment import Outline
from ..models.loading.task import Task, missing_lora_kernel
from ..models.model import tree_bytes
from ..models.parallel.exchange import TRAINING_CHUNKS, expert_rows
from ..models.parallel.layout import Layout
from ..models.parallel.spreading import device_bytes
from ..models.step.scratch import mesh_bytes
from ..models.trials.first_run import Work
from ..paging.budget import Demand
from .factors import describe_factors, stored_specs
from .loss import CHUNK_TOKENS
from .settings import Recipe


@dataclasses.dataclass(frozen=True)
class TrainingTask(Task):
    recipe: Recipe
    length: int  # The tokens in a row.

    @property
    def work(self) -> Work:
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

    def size(self, outline: Outline, weights: Demand) -> tuple[Demand, None]:
        """The optimiser's share is the factors and Adam's two moments."""
        recipe, layout, ranks = self.recipe, outline.layout, outline.mesh.ranks
        described, rows = describe_factors(outline.architecture, recipe.lora), recipe.micro_rows(self.length, ranks)
        factors = device_bytes(described, outline.mesh, stored_specs(layout, recipe.lora))
        gradients = factors * (1 if rows == recipe.rank_rows(ranks) else 2)  # Accumulation keeps a sum too.
        if rows < recipe.rank_rows(ranks):  # A compiler may then round all the factors once, ahead of the passes.
            gradients += factors * outline.dtype.itemsize // 4
        if layout.placement:  # Putting the factors in its order gathers them.
            gradients += 2 * tree_bytes(described)
        scratch = gradients + _activation_bytes(layout, rows * self.length, outline.dtype, outline.backend)
        return dataclasses.replace(weights, scratch=weights.scratch + scratch, optimiser=3 * factors), None


def _activation_bytes(layout: Layout, tokens: int, dtype: np.dtype, backend: Backend) -> int:
    """An upper estimate, known before compiling."""
    architecture = layout.local
    hidden, moe, size = architecture.hidden, architecture.moe, dtype.itemsize
    query_width = max(mixer.cost.width for mixer in architecture.mixers)
    mlp_width = max(layer.mlp_width or 0 for layer in architecture.layers)
    kept = (len(architecture.layers) + architecture.sandwich_norms * len(architecture.expert_layers)) * hidden * size
    # Compilers may copy the matrices of each layer that they see of a group out of their stacks.
    group = max(len(segment.runs) for segment in architecture.segments)
    matrices = group * (4 * query_width + 3 * mlp_width) * hidden * size
    layer = tokens * (10 * hidden + 10 * query_width + 5 * mlp_width) * 4
    if moe:
        rows = expert_rows(layout, tokens, TRAINING_CHUNKS, backend)
        layer += rows * (8 * hidden + 10 * moe.width) * size + 3 * moe.width * hidden * 4
    head = layout.cut(Axis("vocabulary", architecture.vocabulary)).size * 3 * min(CHUNK_TOKENS, tokens) * 4
    return tokens * kept + matrices + layer + head + mesh_bytes(layout, size, tokens)
