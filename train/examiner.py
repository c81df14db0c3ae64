"""Evaluation inside a run, on the weights that it has loaded."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..common.progress import Progress
from ..common.sizes import ceil_power_of_two
from ..models.lora.adapter import Adapter
from ..models.lora.bank import place_bank, stack_adapters
from ..models.model import Model
from ..models.parallel import processes
from ..serve.engine import Engine
from ..serve.memory.limits import EngineOptions
from .data import batches
from .evaluation.exam import Answer, Exam
from .evaluation.tally import Tally
from .job import TrainingJob
from .tuner import Tuner

_ADAPTER = "tuned"
_LANES, _KV_TOKENS, _STEP_TOKENS = 16, 4096, 256  # Small, so that answering needs about the memory of a training step.


def engine_options(job: TrainingJob) -> EngineOptions | None:
    """Of the engine that answers the held-out rows, if any are answered."""
    if not (job.exam and job.exam.questions):
        return None
    length = min(ceil_power_of_two(job.exam.length), job.exam.positions)
    return EngineOptions(
        max_model_len=length,
        max_num_seqs=_LANES,
        max_num_batched_tokens=min(_STEP_TOKENS, ceil_power_of_two(job.data_options.max_length)),
        kv_cache_tokens=max(min(_LANES * length, _KV_TOKENS), length),
        paging_mode="cache",
        memory_splits=1,
    )


class Examiner:
    def __init__(self, job: TrainingJob, exam: Exam, tuner: Tuner, progress: Progress) -> None:
        """Before the tuner begins, since only then has every method the model as it was."""
        self.exam, self._tuner, self._progress = exam, tuner, progress
        self._parts: Any = batches(exam.examples, job.data_options, tuner.evaluated_rows, None)
        self._references: list[np.ndarray] = []
        for index in range(len(self._parts)) if exam.objective.uses_reference else ():
            self._references.append(tuner.untuned_losses(self._parts[index]))
            progress("Scoring the untuned model", index + 1, len(self._parts))

    def losses(self, stopped: Callable[[], bool]) -> Tally | None:
        """The objective's figures, or None once `stopped`."""
        tally, count = Tally(), len(self._parts)
        for index in range(count):
            stops = stopped()
            self._progress("Evaluating", count if stops else index, count)
            if stops:
                return None
            batch, reference = self._parts[index], self._references[index] if self._references else None
            self.exam.add_losses(tally, self._tuner.losses(batch), reference, batch)
        self._progress("Evaluating", count, count)
        return tally

    def answers(self, tally: Tally) -> list[Answer]:
        """Of several processes, only the first gets them."""
        adapter = self._tuner.adapter()
        with self._tuner.released():  # The engine's slots take the place of the experts that steps keep on the device.
            return self._answers(self._tuner.model, adapter, tally)

    def _answers(self, model: Model, adapter: Adapter | None, tally: Tally) -> list[Answer]:
        bank = stack_adapters([adapter] if adapter else [], model.layout, model.dtype, model.backend)
        engine = Engine(model, self.exam.tokenizer, place_bank(bank, model.layout, model.memories.device))
        if adapter:
            engine.adapters.add(_ADAPTER, engine.vocabulary)
        engine.executor.keeps_programs = True
        if not processes.is_first():
            engine.executor.follow()
            return []
        answers = self.exam.answer(engine, adapter and _ADAPTER, tally, self._progress)
        engine.executor.dismiss()
        return answers
