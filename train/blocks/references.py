"""The untuned model's losses on the training rows. They are taken before the first step, which writes over it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...common.progress import Progress
from ..data import TrainingBatch
from ..data.batching import batch_numbers, fill
from ..job import TrainingJob


class References:
    def __init__(
        self, job: TrainingJob, rows: int, losses: Callable[[TrainingBatch], np.ndarray], progress: Progress
    ) -> None:
        """A sequence is always scored with the same `rows` neighbours, so that a resumed run has the same bits."""
        count, shape = len(job.examples.sequences), (rows, job.data_options.max_length)
        self._numbers: Any = batch_numbers(job.examples, job.recipe.batch_size, job.recipe.seed)
        firsts = {n - n % rows for step in range(job.first_step, job.last_step) for n in self._numbers[step]}
        self._losses: dict[int, np.ndarray] = {}
        for done, first in enumerate(firsts, 1):
            self._losses |= enumerate(losses(fill(job.examples, shape, range(first, min(first + rows, count)))), first)
            progress("Scoring the untuned model", done, len(firsts))

    def of_step(self, step: int) -> np.ndarray:
        return np.stack([self._losses[number] for number in self._numbers[step]])
