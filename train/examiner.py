"""Evaluation inside a run, on the weights that it has loaded."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..common.progress import Progress
from ..models.lora.adapter import Adapter
from ..models.lora.bank import place_bank, stack_adapters
from ..models.machine.device import compile_program
from ..models.model import Model
from ..models.parallel import processes
from ..serve.engine import Engine
from ..serve.memory.limits import EngineOptions
from .data import batches
from .evaluation.exam import Answer, Exam
from .evaluation.tally import Tally
from .factors import Stacked
from .frozen import Frozen
from .job import TrainingJob
from .lowering import lower_evaluation

_ADAPTER = "tuned"
_LANES, _KV_TOKENS, _STEP_TOKENS = 16, 4096, 256  # Small, so that answering needs about the memory of a training step.


def engine_options(job: TrainingJob) -> EngineOptions | None:
    """Of the engine that answers the held-out rows, if any are answered."""
    if not (job.exam and job.exam.questions):
        return None
    length = min(1 << (job.exam.length - 1).bit_length(), job.exam.positions)
    return EngineOptions(
        max_model_len=length,
        max_num_seqs=_LANES,
        max_num_batched_tokens=min(_STEP_TOKENS, 1 << (job.data_options.max_length - 1).bit_length()),
        kv_cache_tokens=max(min(_LANES * length, _KV_TOKENS), length),
        paging_mode="cache",
        memory_splits=1,
    )


class Examiner:
    def __init__(self, job: TrainingJob, exam: Exam, model: Model, progress: Progress) -> None:
        self.exam, self._model, self._progress = exam, model, progress
        length, ranks = job.data_options.max_length, model.mesh.ranks
        rows = ranks * job.recipe.micro_rows(length, ranks)
        self._parts: Any = batches(exam.examples, job.data_options, rows, None)
        self._evaluate = compile_program(lower_evaluation(model, job.recipe, rows, length))
        self._references: dict[int, np.ndarray] = {}  # By part. They never change.

    def losses(self, factors: Stacked, frozen: Frozen, stopped: Callable[[], bool]) -> Tally | None:
        """The objective's figures, or None once `stopped`."""
        tally, count = Tally(), len(self._parts)
        for index in range(count):
            stops = stopped()
            self._progress("Evaluating", count if stops else index, count)
            if stops:
                return None
            batch = self._parts[index]
            if self.exam.objective.uses_reference and index not in self._references:
                zeros = jax.tree.map(lambda factor: 0 * factor, factors)  # They add nothing, in the same program.
                self._references[index] = np.asarray(self._evaluate(zeros, frozen, batch))
            losses = np.asarray(self._evaluate(factors, frozen, batch))
            self.exam.add_losses(tally, losses, self._references.get(index), batch)
        self._progress("Evaluating", count, count)
        return tally

    def answers(self, adapter: Adapter, tally: Tally) -> list[Answer]:
        """By an engine that lasts only for this call. Of several processes, only the first gets them."""
        model = self._model
        bank = stack_adapters([adapter], model.layout, model.dtype, model.backend)
        engine = Engine(model, self.exam.tokenizer, place_bank(bank, model.layout, model.memories.device))
        engine.adapters.add(_ADAPTER, engine.vocabulary)
        engine.executor.keeps_programs = True
        if not processes.is_first():
            engine.executor.follow()
            return []
        answers = self.exam.answer(engine, _ADAPTER, tally, self._progress)
        engine.executor.dismiss()
        return answers
