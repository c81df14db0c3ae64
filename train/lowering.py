"""The training step from shapes alone, for this device or for one that is only compiled for."""

from typing import Any

import jax
import numpy as np

from ..models.model import Model
from .data import TrainingBatch
from .factors import describe_factors
from .frozen import freeze
from .settings import Recipe
from .step import State, evaluate, train_step


def lower_step(model: Model, recipe: Recipe, length: int) -> jax.stages.Lowered:
    """`train_step` for rows of `length` tokens. `model` may be only described."""
    factors = describe_factors(model.architecture, recipe.lora, model.memories.device, model.layout)
    state = State(_describe(model, np.int32), factors, factors, factors)
    batch, rate = _describe_batch(model, recipe.batch_size, length), _describe(model, np.float32)
    return train_step.lower(state, freeze(model, described=True), batch, rate, recipe, model.backend)


def lower_evaluation(model: Model, recipe: Recipe, rows: int, length: int) -> jax.stages.Lowered:
    factors = describe_factors(model.architecture, recipe.lora, model.memories.device, model.layout)
    batch = _describe_batch(model, rows, length)
    return evaluate.lower(
        factors, freeze(model, described=True), batch, recipe.lora, model.backend, recipe.goal.sides == 2
    )


def _describe_batch(model: Model, rows: int, length: int) -> TrainingBatch:
    ids = _describe(model, np.int32, rows, length)
    return TrainingBatch(ids, ids, _describe(model, np.float32, rows, length), ids, ids)


def _describe(model: Model, dtype: type, *shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=model.memories.device)
