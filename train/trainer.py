"""The training loop: steps, evaluation, the log and checkpoints."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..models.loading import load_model, local_target
from ..models.model import Model, Progress, no_progress
from ..paging.errors import UserError
from ..paging.streaming import open_stream
from .checkpoints import Saver, restore
from .data import batches
from .factors import stack
from .job import Job
from .log import Entry, Log
from .lowering import lower_step
from .memory import training_demand, training_target
from .output_folder import claimed
from .step import Frozen, State, evaluate, learning_rate


class Trainer:
    """A job with its model loaded.

    Attributes:
      step: The steps done.
      saved_step: That of the last checkpoint, which may still be being written.
    """

    def __init__(self, job: Job, model: Model, state: State, saver: Saver, log: Log, progress: Progress) -> None:
        self.job, self.model, self.step, self.saved_step = job, model, job.first_step, job.first_step
        self._state, self._saver, self._log, self._progress = state, saver, log, progress
        stream = model.experts and open_stream(model.experts, model.plan, model.memories, model.backend)
        self._frozen = Frozen(model.decoder, stream)
        self._batches: Any = batches(job.examples, job.data_options, job.recipe.batch_size, job.recipe.seed)
        progress("Compiling", 0, 1)
        self._step = lower_step(model, job.recipe, job.data_options.max_length).compile()
        progress("Compiling", 1, 1)

    @classmethod
    @contextlib.contextmanager
    def open(cls, job: Job, progress: Progress = no_progress) -> Iterator[Self]:
        """Loads the model last, when nothing else can be refused. On the way out it waits for the last save."""
        architecture = job.source.architecture
        target = training_target(local_target(architecture, job.model_options), architecture, job.recipe.lora)
        demand = training_demand(job.recipe, job.data_options.max_length, target)
        try:
            target.describe(architecture, demand)
        except UserError as error:
            hint = "A lower --expert_rank, --lora_rank, --micro_batch_size or --max_length needs less"
            raise UserError(f"{error}. {hint}" if "does not fit" in str(error) else str(error)) from error
        state = _first_state(job, partial(jax.device_put, device=target.memories.device))
        with (
            claimed(job),
            contextlib.closing(Saver(job.folder, job.options.keep_checkpoints)) as saver,
            contextlib.closing(Log(job.folder, job.first_step)) as log,
        ):
            model = load_model(job.source, target, demand, job.model_options, progress)
            yield cls(job, model, state, saver, log, progress)

    def train(self, stopped: Callable[[], bool] = lambda: False) -> Iterator[Entry]:
        """Yields what it logs. Once `stopped`, it finishes the step under way. It ends with everything saved."""
        job, saved_time = self.job, time.monotonic()
        if not any("eval_loss" in entry and entry["step"] == self.step for entry in self._log.earlier):
            yield from self._evaluate_if_due(stopped)
        while self.step < job.last_step and not stopped():
            yield self._take_step()
            self._saver.check()
            overdue = time.monotonic() - saved_time >= 60 * (job.options.checkpoint_minutes or math.inf)
            if overdue or self._is_due(job.options.checkpoint_every):
                self._save()
                saved_time = time.monotonic()
            yield from self._evaluate_if_due(stopped)
        if self.saved_step < self.step:
            self._save()
        self._saver.wait()

    def _is_due(self, every: int) -> bool:
        return self.step in (0, self.job.last_step) or (every > 0 and self.step % every == 0)

    def _take_step(self) -> Entry:
        start, batch, rate = time.perf_counter(), self._batches[self.step], learning_rate(self.job.recipe, self.step)
        self._state, metrics = self._step(self._state, self._frozen, batch, np.float32(rate))
        loss, router_loss, grad_norm, finite = (value.item() for value in jax.device_get(metrics))
        if not finite:
            kept = f"the checkpoint of step {self.saved_step} is unharmed" if self.saved_step else "nothing was saved"
            raise UserError(
                f"Step {self.step + 1} is not finite (loss {loss:g}, gradient norm {grad_norm:g}), so the run stops "
                f"and {kept}; try a lower --learning_rate"
            )
        self.step += 1
        tokens = int(np.count_nonzero(batch.segment_ids))
        entry = {"step": self.step, "loss": loss, "learning_rate": rate, "grad_norm": grad_norm}
        entry |= {"router_loss": router_loss} if self.model.architecture.moe else {}
        entry |= {"tokens": tokens, "tokens_per_s": tokens / (time.perf_counter() - start)}
        self._log.add(entry)
        return entry

    def _evaluate_if_due(self, stopped: Callable[[], bool]) -> Iterator[Entry]:
        job, examples = self.job, self.job.eval_examples
        if examples is None or not self._is_due(job.options.eval_every):
            return
        parts: Any = batches(examples, job.data_options, job.recipe.micro_rows(job.data_options.max_length), None)
        total = 0.0
        for index in range(len(parts)):
            self._progress("Evaluating", len(parts) if stopped() else index, len(parts))
            if stopped():
                return
            losses = evaluate(self._state.factors, self._frozen, parts[index], job.recipe.lora, self.model.backend)
            total += np.asarray(losses).sum(dtype=np.float64).item()
        self._progress("Evaluating", len(parts), len(parts))
        entry = {"step": self.step, "eval_loss": total / examples.trained_tokens}
        self._log.add(entry)
        yield entry

    def _save(self) -> None:
        self._saver.save(self.job.record(self.step), self._state, self.model.architecture)
        self.saved_step = self.step
        self._log.publish()


def _first_state(job: Job, place: Callable[[np.ndarray], jax.Array]) -> State:
    if job.checkpoint is not None:
        return restore(job.checkpoint, job.source.architecture, place)
    factors = stack(job.first_factors(), job.source.architecture, place)
    mean, square = (jax.tree.map(lambda x: jnp.zeros_like(x, device=x.sharding), factors) for _ in range(2))
    return State(place(np.zeros((), np.int32)), factors, mean, square)
