"""Batches by step number."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .examples import Examples
from .options import DataOptions

if TYPE_CHECKING:
    import grain


class TrainingBatch(NamedTuple):
    """Each is [batch_size, max_length], and zero in padding."""

    tokens: np.ndarray  # int32
    targets: np.ndarray  # int32: the next token of the same example.
    weights: np.ndarray  # float32: 1 where the target carries loss, else 0.
    segment_ids: np.ndarray  # int32: 1, 2, ... for the examples in a row. Attention stays within one.
    positions: np.ndarray  # int32: from 0 in each example.


def steps_per_epoch(examples: Examples, batch_size: int) -> int:
    """The steps after which every example has been seen."""
    return math.ceil(len(examples.sequences) / batch_size)


def batches(
    examples: Examples, options: DataOptions, batch_size: int, seed: int | None
) -> "grain.MapDataset[TrainingBatch]":
    """Endless, and shuffled anew in each epoch, which may end inside a batch. The position is just the step.

    Sources with weights take turns, each with epochs of its own.
    With no seed it is one pass in order, whose last batch is padded.
    """
    shape = batch_size, options.max_length
    return batch_numbers(examples, batch_size, seed).map(functools.partial(fill, examples, shape))


def batch_numbers(examples: Examples, batch_size: int, seed: int | None) -> "grain.MapDataset[Sequence[int]]":
    """Of the sequences in each of `batches`."""
    import grain  # It takes seconds, and brings JAX.

    numbers = grain.MapDataset.range(len(examples.sequences))
    if seed is not None and examples.shares:
        parts = [grain.MapDataset.range(share.start, share.stop) for share in examples.shares]
        parts = [part.shuffle((seed + index) % 2**32).repeat() for index, part in enumerate(parts)]
        numbers = grain.MapDataset.mix(parts, [share.weight for share in examples.shares])
    elif seed is not None:
        numbers = numbers.shuffle(seed % 2**32).repeat()
    return numbers.batch(batch_size, batch_fn=list)


def fill(examples: Examples, shape: tuple[int, int], numbers: Sequence[int]) -> TrainingBatch:
    """The batch of those sequences."""
    batch = TrainingBatch(
        *(np.zeros(shape, np.float32 if name == "weights" else np.int32) for name in TrainingBatch._fields)
    )
    for row, number in enumerate(numbers):
        start = 0
        for segment, index in enumerate(examples.sequences[number], 1):
            ids, trained = examples.items[index]
            end = start + len(ids)
            batch.tokens[row, start:end] = ids
            batch.targets[row, start : end - 1] = ids[1:]
            batch.weights[row, start : end - 1] = trained[1:]
            batch.segment_ids[row, start:end] = segment
            batch.positions[row, start:end] = np.arange(len(ids))
            start = end
    return batch
