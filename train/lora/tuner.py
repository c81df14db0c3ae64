"""A run of LoRA: its factors, its compiled steps, and what its checkpoints hold."""

from typing import Any

import jax
import numpy as np
from etils import epath

from ...models.architecture import Architecture
from ...models.lora import run_folder
from ...models.lora.adapter import Adapter, Factors
from ...models.lora.files import read_adapter
from ...models.machine.device import compile_program
from ...models.model import Model
from ...models.parallel import processes
from ...models.parallel.spreading import put
from ..data import TrainingBatch
from ..experts import Pair
from ..frozen import freeze
from ..job import TrainingJob
from ..rows import describe_batch, describe_input
from ..settings import Recipe
from ..tuner import StepMetrics, Tuner
from .factors import ByLayer, Stacked, adopt_factors, describe_factors, new_factors, stack, unstack
from .step import State, evaluate, train_step


class LoraTuner(Tuner):
    def __init__(self, job: TrainingJob, described: Model) -> None:
        super().__init__(job, described)
        architecture, factors = job.source.architecture, _described(described, job.recipe)
        if job.checkpoint is None:
            zeros = (jax.tree.map(lambda x: put(np.zeros(x.shape, x.dtype), x.sharding), factors) for _ in range(2))
            arrays = stack(first_factors(job), architecture, factors), *zeros
        else:
            arrays = (stack(each, architecture, factors) for each in _restore(job.checkpoint, architecture))
        self._state = State(put(np.array(job.first_step, np.int32), described.memories.device), *arrays)

    def _compile(self) -> None:
        model, recipe, length = self.model, self.job.recipe, self.job.data_options.max_length
        self._step = compile_step(model, recipe, length)
        if self.job.exam:
            given = _described(model, recipe), freeze(model, True), describe_batch(model, self.evaluated_rows, length)
            lowered = evaluate.lower(*given, recipe.lora, model.backend, recipe.goal.sides == 2)
            self._evaluate = compile_program(lowered, model.backend)

    def step(self, step: int, batch: TrainingBatch, rate: np.float32) -> StepMetrics:
        self._state, metrics = self._step(self._state, self._frozen, batch, rate)
        return metrics

    def losses(self, batch: TrainingBatch) -> np.ndarray:
        return np.asarray(self._evaluate(self._state.factors, self._frozen, batch))

    def untuned_losses(self, batch: TrainingBatch) -> np.ndarray:
        zeros = jax.tree.map(lambda factor: 0 * factor, self._state.factors)  # They add nothing, in the same program.
        return np.asarray(self._evaluate(zeros, self._frozen, batch))

    def adapter(self) -> Adapter:
        return as_adapter(self.job, unstack(self._state.factors, self.model.architecture))

    def snapshot(self, record: run_folder.Record, is_best: bool) -> tuple[run_folder.Record, dict[str, Any]]:
        factors, mean, square = (
            {run_folder.factors_key(*key): x._asdict() for key, x in unstack(each, self.model.architecture).items()}
            for each in self._state[1:]
        )
        return record, {run_folder.ADAPTER: factors, run_folder.OPTIMISER: {"mean": mean, "square": square}}


def compile_step(model: Model, recipe: Recipe, length: int) -> jax.stages.Compiled:
    return compile_program(lower_step(model, recipe, length), model.backend)


def lower_step(model: Model, recipe: Recipe, length: int) -> jax.stages.Lowered:
    """`train_step` for rows of `length` tokens. `model` may be only described."""
    state = State(describe_input(model, np.int32), *[_described(model, recipe)] * 3)
    batch, rate = describe_batch(model, recipe.batch_size, length), describe_input(model, np.float32)
    return train_step.lower(state, freeze(model, described=True), batch, rate, recipe, model.backend)


def first_factors(job: TrainingJob) -> ByLayer:
    start = job.source.architecture, job.recipe.lora, job.recipe.seed
    adapter = read_adapter(job.options.adapter, job.source) if job.options.adapter else None
    if processes.count() > 1:
        own = {"an --adapter with the checksum": adapter and adapter.checksum}
        processes.require_same(own, "give them all the same")
    if adapter is None:
        return new_factors(*start)
    adapter.warn_of_other_format(job.formats)
    return adopt_factors(adapter, *start)


def as_adapter(job: TrainingJob, factors: ByLayer) -> Adapter:
    adapted = job.recipe.lora.all_adapted(job.source.architecture)
    return Adapter({key: Factors(*pair, adapted[key].scale) for key, pair in factors.items()}, "the run")


def _described(model: Model, recipe: Recipe) -> Stacked:
    return describe_factors(model.architecture, recipe.lora, model.memories.device, model.layout)


def _restore(checkpoint: epath.Path, architecture: Architecture) -> tuple[ByLayer, ...]:
    adapter = run_folder.read_run_adapter(str(checkpoint))
    adapter.check(architecture)
    moments = run_folder.read_arrays(checkpoint, run_folder.OPTIMISER)
    mean, square = (
        {key: Pair(**moments[name][run_folder.factors_key(*key)]) for key in adapter.factors}
        for name in ("mean", "square")
    )
    return {key: Pair(a, b) for key, (a, b, _) in adapter.factors.items()}, mean, square
