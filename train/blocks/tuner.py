"""A run of blocks: the active one's optimiser, its steps, and what its checkpoints hold.

After every step the active block is rounded into the model, so that is always the tuned one, to evaluate or to save.
"""

import dataclasses
import functools
import operator
import zlib
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from ...common.progress import Progress
from ...models.lora import run_folder
from ...models.machine.device import compile_program
from ...models.model import Model
from ...models.parallel import processes
from ...models.parallel.spreading import fetch, put
from ...models.tuned import files
from ...models.tuned.files import Unit
from ..data import TrainingBatch
from ..job import TrainingJob
from ..optimiser import Optimised
from ..rows import count_units
from ..tuner import StepMetrics, Tuner
from .passes import Outcome, Rows
from .programs import Gradients, Lowering, UnitPrograms
from .references import References
from .units import Block, Weights, blocks_of, kinds_of


class BlockTuner(Tuner):
    def __init__(self, job: TrainingJob, described: Model) -> None:
        super().__init__(job, described)
        self._active: dict[Unit, Optimised] = {}  # Empty between turns.
        self._changed: set[Unit] = set()  # Since the last snapshot.
        self._names = dict(job.saved.weights or {}) if job.saved else {}
        self._references: References | None = None
        self._saved_files = files.checked_files(job.checkpoint, job.saved) if job.checkpoint and job.saved else {}

    def _compile(self) -> None:
        job, architecture = self.job, self.model.architecture  # Its files may have untied the head.
        self._kinds, self._blocks = kinds_of(architecture), blocks_of(architecture, job.recipe.block_layers)
        lowering = Lowering(self.model, job.recipe, job.data_options.max_length)
        reached = self._blocks[: -(-max(job.first_step, job.last_step) // job.recipe.block_steps)]
        build = functools.partial(compile_program, backend=self.model.backend)
        compiled = functools.cache(lambda kind: UnitPrograms(*map(build, lowering.unit(kind))))
        self._programs = {unit: compiled(self._kinds[unit]) for block in reached for unit in block.units}
        self._descend = build(lowering.descend)

    def begin(self, progress: Progress) -> None:
        """The model was loaded untuned, even to resume, so that an objective can have its reference."""
        job = self.job
        if job.recipe.goal.uses_reference:
            self._references = References(job, self.evaluated_rows, self.untuned_losses, progress)
        for done, (unit, file) in enumerate(self._saved_files.items(), 1):
            self._place(unit, self._on_device(unit, safetensors.numpy.load_file(file)), turn=0)
            progress("Loading tuned weights", done, len(self._saved_files))
        if job.checkpoint and job.first_step % job.recipe.block_steps:
            trees = run_folder.read_arrays(job.checkpoint, run_folder.OPTIMISER)
            for unit in self._block(job.first_step).units:
                own = (
                    {path: trees[x][f"{unit}.{path}"] for path in self._kinds[unit].weights} for x in Optimised._fields
                )
                self._active[unit] = Optimised(*(self._on_device(unit, each) for each in own))

    def about(self, step: int) -> dict[str, Any]:
        return {"block": self._block(step).name}

    def step(self, step: int, batch: TrainingBatch, rate: np.float32) -> StepMetrics:
        block, (turn, count) = self._block(step), divmod(step, self.job.recipe.block_steps)
        for unit in () if count else block.units:
            self._active[unit] = self._programs[unit].begin(self._take(unit))
        grads, outcome = self.gradients(block, batch, self._references and self._references.of_step(step))
        norm = np.sqrt(np.sum(jax.device_get([each.square for each in grads.values()])))
        finite = np.isfinite(outcome.figures["loss"] + norm)
        for unit in block.units:
            given = self._active[unit], grads.pop(unit).values, norm, np.int32(count), rate
            self._active[unit], sound = self._programs[unit].update(*given)
            del given
            finite &= np.asarray(sound)
            self._place(unit, self._active[unit].weights, turn)
        self._changed.update(block.units)
        if count + 1 == self.job.recipe.block_steps:
            self._active.clear()
        loss = outcome.figures.pop("loss")
        return jax.tree.map(np.asarray, StepMetrics(loss, outcome.router_loss, norm, finite, outcome.figures))

    def gradients(self, block: Block, batch: TrainingBatch, reference: Any) -> tuple[dict[Unit, Gradients], Outcome]:
        """Summed over the batch's passes."""
        counts, size = np.array(count_units(self.job.recipe.goal, batch), np.float32), self.evaluated_rows
        whole = jax.tree.map(lambda x: np.pad(x, [(0, -len(x) % size), (0, 0)]), (batch, reference))
        sums: dict[Unit, Gradients] = {}
        outcomes = []
        for first in range(0, len(whole[0].tokens), size):
            rows = Rows._make([*jax.tree.map(operator.itemgetter(slice(first, first + size)), whole), counts])
            outcome, descent, d_out = self._descend(self._frozen, rows, np.int32(block.passed))
            for unit in block.units:
                programs = self._programs[unit]
                grads, d_out = programs.learn(self._frozen, rows, descent, d_out, _number(unit))
                sums[unit] = jax.block_until_ready(programs.add(sums[unit].values, grads.values) if first else grads)
                del grads  # Neither it nor the descent may live through the next.
            del descent
            outcomes.append(jax.device_get(outcome))
        return sums, jax.tree.map(lambda *parts: np.sum(parts, 0), *outcomes)

    def losses(self, batch: TrainingBatch) -> np.ndarray:
        rows = Rows(batch, batch.weights if self.job.recipe.goal.uses_reference else None, np.ones(2, np.float32))
        return np.asarray(self._descend(self._frozen, rows, np.int32(0))[0].losses)

    untuned_losses = losses

    def snapshot(self, record: run_folder.Record, is_best: bool) -> tuple[run_folder.Record, dict[str, Any]]:
        for unit in sorted(self._changed, key=str):
            weights = {path: self._as_values(unit, path, fetch(x)) for path, x in self._take(unit).items()}
            if processes.is_first():
                self._names[str(unit)] = files.write_unit(self.job.folder, unit, weights)
        self._changed.clear()
        record = record._replace(format_version=2, weights=dict(self._names))
        if is_best or not self._active:
            return record, {}
        trees: dict[str, Any] = {name: {} for name in Optimised._fields}
        for unit, state in self._active.items():
            for name, weights in state._asdict().items():  # A CPU's own arrays would be donated while they are saved.
                trees[name] |= {f"{unit}.{path}": np.array(fetch(values)) for path, values in weights.items()}
        return record, {run_folder.OPTIMISER: trees}

    def remove_unused(self) -> None:
        files.remove_unused(self.job.folder)

    def _block(self, step: int) -> Block:
        return self._blocks[step // self.job.recipe.block_steps % len(self._blocks)]

    def _take(self, unit: Unit) -> Weights:
        return self._programs[unit].take(self._frozen, _number(unit))

    def _as_values(self, unit: Unit, path: str, stored: np.ndarray) -> np.ndarray:
        return stored.view(self._kinds[unit].weights[path].own_dtype or self.model.dtype)

    def _on_device(self, unit: Unit, weights: Weights) -> Weights:
        described = self._kinds[unit].describe(self.model.layout, self.model.memories.device)
        return {path: put(weights[path].astype(np.float32), x.sharding) for path, x in described.items()}

    def _place(self, unit: Unit, weights: Weights, turn: int) -> None:
        """A turn has one seed, so a weight that the optimiser has not moved stays as it was rounded."""
        model, parameters = self.model, self._kinds[unit].parameters(self.model.decoder)
        seed = np.uint32(zlib.crc32(f"{self.job.recipe.seed}.{turn}.{unit}".encode()))
        held = {path: parameter.get_value() for path, parameter in parameters.items()}
        held, rows = self._programs[unit].place(held, weights, _number(unit), seed)
        for path, values in held.items():
            parameters[path].set_value(values)
        if rows is not None and model.experts is not None:
            stream = self._frozen.stream.with_layer(model.architecture.expert_layers.index(unit), rows)
            self._frozen = self._frozen._replace(stream=stream)
            self.model = dataclasses.replace(model, experts=stream.stored_in(model.experts))


def _number(unit: Unit) -> np.int32:
    return np.int32(unit if isinstance(unit, int) else 0)
