"""The checkpoint that did best on the held-out rows, which a run keeps beside its last ones."""

import contextlib
import logging
import math
from collections.abc import Mapping
from typing import Any

from ..models.lora import run_folder
from .checkpoints import Saver
from .job import TrainingJob

_log = logging.getLogger(__name__)


class Best:
    """Attributes:
    record: That of the best checkpoint so far, with its figures.
    """

    def __init__(self, job: TrainingJob) -> None:
        self._job, self._folder = job, job.folder / run_folder.BEST
        checkpoint = run_folder.last_checkpoint(self._folder)
        self.record = checkpoint and run_folder.read_record(checkpoint)
        # Before its first checkpoint, a run may begin again with any settings.
        if self.record and (self.record.judged_by != job.judged_by or job.saved is None):
            _log.warning("The next evaluation replaces %s, which was chosen in another way", checkpoint)
            self.record = None

    def is_beaten_by(self, figures: Mapping[str, float]) -> bool:
        """A lower loss settles a tie."""
        so_far = self.record and self.record.evaluation
        return math.isfinite(figures["loss"]) and (not so_far or self._rank(figures) > self._rank(so_far))

    def save(self, record: run_folder.Record, figures: Mapping[str, float], trees: Mapping[str, Any]) -> None:
        record = record._replace(evaluation=figures, judged_by=self._job.judged_by)
        with contextlib.closing(Saver(self._folder, keep=None)) as saver:
            saver.replace_all(record, trees)
        self.record = record

    def _rank(self, figures: Mapping[str, float]) -> tuple[float, float]:
        return 0 if self._job.best_by == "loss" else figures[self._job.best_by], -figures["loss"]
