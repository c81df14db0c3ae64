"""How a GPU's threads hold a state: eight lanes share a column, and each has an eighth of its rows in registers."""

from typing import Any

import jax
import jax.numpy as jnp

from ..gpu import scalars, threads
from ..gpu.common import Ref, rem

SHARERS = 8  # Their widest loads of a key are then one line of the cache.
COLUMNS = threads.WARPGROUP // SHARERS  # In a block of threads.
_RUN = 4  # The float32 values in the widest load.
ROW_MULTIPLE = SHARERS * _RUN

type Share = list[jax.Array]  # A thread's rows of a column, or of a vector as long.


def read(row: Ref, first: Any, size: int, thread: jax.Array) -> Share:
    """Of the `size` values from `first` on."""
    own = first + rem(thread, SHARERS) * _RUN
    return [x for run in range(0, size, ROW_MULTIPLE) for x in scalars.load_wide(row, own + run)]


def product(vector: Share, column: Share) -> jax.Array:
    """With the whole column. Two partial sums halve the chain of additions."""
    sums = list(map(jnp.multiply, vector[:2], column[:2]))
    for row in range(2, len(vector)):
        sums[row % 2] = scalars.multiply_add(vector[row], column[row], sums[row % 2])
    return threads.sum_lanes(sums[0] + sums[1], SHARERS)


def add(column: Share, vector: Share, times: jax.Array) -> Share:
    return [scalars.multiply_add(own, times, value) for value, own in zip(column, vector, strict=True)]
