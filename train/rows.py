"""A batch as a compiled step takes it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..models.model import Model
from ..models.parallel.layout import Layout
from .data import TrainingBatch
from .objectives import Objective


def describe_input(model: Model, dtype: type, *shape: int) -> Any:
    """An array that every device gets whole."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=model.memories.device)


def describe_batch(model: Model, rows: int, length: int) -> TrainingBatch:
    ids = describe_input(model, np.int32, rows, length)
    return TrainingBatch(ids, ids, describe_input(model, np.float32, rows, length), ids, ids)


def for_ranks[T](rows: T, layout: Layout) -> T:
    """Adds rows until each rank has as many. Being zeros, they are all padding."""
    return jax.tree.map(lambda x: jnp.pad(x, [(0, -len(x) % layout.shape.ranks), (0, 0)]), rows)


def count_units(objective: Objective, batch: TrainingBatch) -> tuple[jax.Array, jax.Array]:
    """What the objective's figures are means over, and what the balance loss is: its units, and the real tokens."""
    return jnp.maximum(objective.units(batch).sum(), 1), jnp.maximum((batch.segment_ids != 0).sum(), 1)
