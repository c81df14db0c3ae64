"""What a model is wanted for, which decides its kernels and what it needs beside its weights."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...kernels import expert_train, grouped_matmul
from ...paging.budget import Demand
from ..architecture import Architecture
from ..deployment import Outline
from ..trials.first_run import Work
from .options import ModelOptions


@dataclasses.dataclass(frozen=True)
class Task:
    """Only the weights. Serving and fine-tuning each have a subclass."""

    options: ModelOptions

    def work(self, architecture: Architecture) -> Work:
        return "shifted" if architecture.moe and architecture.moe.biased else "serving"

    @property
    def sequences(self) -> int | None:
        """How many there are to share among the ranks of a mesh."""
        return None

    @property
    def writes_weights(self) -> bool:
        """If so, they are neither packed nor left on disk."""
        return False

    @property
    def kv_dtype(self) -> np.dtype:
        return jnp.dtype(self.options.dtype)

    def with_smaller_kv(self) -> dict[str, "Task"]:
        """By the flag that asks for each."""
        return {}

    def advice(self, outline: Outline) -> list[str]:
        """Sentences on which of its own flags would help, if it does not fit."""
        return []

    def missing_kernel(self, outline: Outline) -> str | None:
        """Why the outline's back end cannot do this task, which then takes the XLA path."""
        return None

    def size(self, outline: Outline, weights: Demand, limits: Any = None) -> tuple[Demand, Any]:
        """`weights` with all else that the task needs, and its `Deployment.limits`, which it chooses unless given."""
        return weights, None


def missing_lora_kernel(outline: Outline, ranks: Iterable[int]) -> str | None:
    """Why the outline's back end cannot run its experts under LoRA, with factors of these ranks on them."""
    own, kernels = outline.layout.local, (outline.dtype, outline.backend)
    if own.moe is None:
        return None
    sizes = own.moe.width, own.hidden
    reasons = [expert_train.unsupported(*sizes, *kernels)]
    reasons += [grouped_matmul.unsupported(rank, size, *kernels) for rank in ranks for size in sizes]
    return next(filter(None, reasons), None)
