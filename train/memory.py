"""What training needs of a device: memory beyond the weights, and kernels for its shapes."""

import dataclasses

import numpy as np

from ..kernels import expert_train, flash_attention, grouped_matmul
from ..kernels.backend import Backend
from ..models.architecture import Architecture
from ..models.loading.load import JobDemand, Target
from ..models.model import tree_bytes
from ..models.parallel.exchange import TRAINING_CHUNKS, expert_rows
from ..models.parallel.layout import Axis, Layout
from ..models.parallel.spreading import device_bytes
from ..models.step.scratch import mesh_bytes
from ..paging.budget import Demand
from .factors import describe_factors, stored_specs
from .loss import CHUNK_TOKENS
from .settings import LoraSettings, Recipe


def training_target(target: Target, architecture: Architecture, lora: LoraSettings) -> Target:
    """`target`, on the XLA path and with the reason if a kernel cannot train this model."""
    # A step's arithmetic can hide its copies, but never the unpacking.
    target = dataclasses.replace(target, packs_for_speed=False)
    own = target.layout(architecture).local
    backend, dtype, moe = target.backend, target.dtype, own.moe
    reasons = [
        flash_attention.unsupported(kind.heads, kind.kv_heads, kind.head_size, dtype, backend)
        for kind in own.attention_kinds
    ]
    if moe:
        reasons.append(expert_train.unsupported(moe.width, architecture.hidden, dtype, backend))
        for rank in {adapted.rank for adapted in lora.all_adapted(architecture).values() if adapted.target.experts}:
            reasons += [grouped_matmul.unsupported(rank, n, dtype, backend) for n in (moe.width, architecture.hidden)]
    reason = next(filter(None, reasons), None)
    if reason:
        target = dataclasses.replace(target, backend=backend.fall_back(f"no training kernel: {reason}"))
    return target.under_lora(architecture)


def training_demand(recipe: Recipe, length: int, target: Target) -> JobDemand:
    """For rows of `length` tokens. The optimiser's share is the factors and Adam's two moments."""

    def add(architecture: Architecture, demand: Demand) -> Demand:
        layout, ranks = target.layout(architecture), target.mesh.ranks
        described, rows = describe_factors(architecture, recipe.lora), recipe.micro_rows(length, ranks)
        factors = device_bytes(described, target.mesh, stored_specs(layout, recipe.lora))
        gradients = factors * (1 if rows == recipe.rank_rows(ranks) else 2)  # Accumulation keeps a sum too.
        if rows < recipe.rank_rows(ranks):  # A compiler may then round all the factors once, ahead of the passes.
            gradients += factors * target.dtype.itemsize // 4
        if layout.placement:  # Putting the factors in its order gathers them.
            gradients += 2 * tree_bytes(described)
        scratch = gradients + _activation_bytes(layout, rows * length, target.dtype, target.backend)
        return dataclasses.replace(demand, scratch=demand.scratch + scratch, optimiser=3 * factors)

    return add


def _activation_bytes(layout: Layout, tokens: int, dtype: np.dtype, backend: Backend) -> int:
    """An upper estimate, known before compiling."""
    architecture = layout.local
    hidden, moe, size = architecture.hidden, architecture.moe, dtype.itemsize
    query_width = max(kind.heads * kind.head_size for kind in architecture.attention_kinds)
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
