"""The training loop: steps, evaluation, the log and checkpoints."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from ..common.errors import UserError, from_callbacks
from ..common.progress import Progress, no_progress
from ..models.loading.load import describe_here, load, plan_here
from ..models.machine.device import out_of_memory
from ..models.model import Model
from ..models.parallel import processes
from ..models.weights.identity import Identity
from .best import Best
from .checkpoints import Saver
from .data import batches
from .evaluation.exam import Answer
from .evaluation.tally import Tally
from .examiner import Examiner, engine_options
from .job import TrainingJob
from .methods import method_of
from .optimiser import learning_rate
from .output_folder import claimed
from .reporting.curves import Curves
from .reporting.log import Entry, Log, Reporter, is_evaluated
from .reporting.trackers import open_tracker
from .task import TrainingTask
from .tuner import Tuner


class _Files(NamedTuple):
    """Only a job's first process writes."""

    saver: Saver
    log: Log
    reporters: Sequence[Reporter]


class Trainer:
    """A job with its model loaded.

    Attributes:
      step: The steps done.
      saved_step: That of the last checkpoint, which may still be being written.
      best: The best checkpoint so far, if rows are held out.
    """

    def __init__(
        self, job: TrainingJob, tuner: Tuner, identity: Identity, files: _Files | None, progress: Progress
    ) -> None:
        self.job, self.step, self.saved_step = job, job.first_step, job.first_step
        self._tuner, self._identity, self._files = tuner, identity, files
        self._batches: Any = batches(job.examples, job.data_options, job.recipe.batch_size, job.recipe.seed)
        self.best = Best(job) if job.exam and files else None
        self._examiner = job.exam and Examiner(job, job.exam, tuner, progress)
        tuner.begin(progress)

    @property
    def model(self) -> Model:
        return self._tuner.model

    @classmethod
    @contextlib.contextmanager
    def open(cls, job: TrainingJob, progress: Progress = no_progress) -> Iterator[Self]:
        """Loads the model last, when nothing else can be refused. On the way out it waits for the last save."""
        task = TrainingTask(job.model_options, job.recipe, job.data_options.max_length, engine_options(job))
        deployment = plan_here(job.source.architecture, task)
        tuner = method_of(job.recipe, job.source.architecture).tuner(job, describe_here(deployment))
        with contextlib.ExitStack() as stack:
            files = None
            if processes.is_first():
                stack.enter_context(claimed(job))
                saver = stack.enter_context(contextlib.closing(Saver(job.folder, job.options.keep_checkpoints)))
                log = stack.enter_context(contextlib.closing(Log(job.folder, job.first_step)))
                reporters: list[Reporter] = [stack.enter_context(contextlib.closing(Curves(job.folder, log.earlier)))]
                for name in job.options.report_to:
                    tracker = open_tracker(name, job.folder, job.settings(), job.first_step)
                    reporters.append(stack.enter_context(contextlib.closing(tracker)))
                files = _Files(saver, log, reporters)
            identity = Identity.of(job.source, job.model_options.random_weights, progress)
            identity.require_same()
            model = load(deployment, job.source, job.model_options.random_weights, progress)
            progress("Compiling", 0, 1)
            tuner.take(model)
            progress("Compiling", 1, 1)
            del model  # A tuner that writes to the weights has newer arrays.
            yield cls(job, tuner, identity, files, progress)

    def train(self, stopped: Callable[[], bool] = lambda: False) -> Iterator[Entry]:
        """Yields what it logs. Once `stopped`, it finishes the step under way. It ends with everything saved."""
        job, files, saved_time = self.job, self._files, time.monotonic()

        def any_stopped() -> bool:
            return any(processes.gather(stopped()))

        earlier = files.log.earlier if files else []
        if not any(processes.gather(is_evaluated(earlier, self.step))):
            yield from self._evaluate_if_due(any_stopped)
        while self.step < job.last_step and not any_stopped():
            yield self._take_step()
            if files:
                files.saver.check()
            overdue = time.monotonic() - saved_time >= 60 * (job.options.checkpoint_minutes or math.inf)
            if processes.gather(overdue)[0] or self._is_due(job.options.checkpoint_every):
                self._save()
                saved_time = time.monotonic()
            yield from self._evaluate_if_due(any_stopped)
        if self.saved_step < self.step:
            self._save()
        self._wait()
        processes.gather(None)  # No process reports success before the last checkpoint is whole.

    def _is_due(self, every: int) -> bool:
        return self.step in (0, self.job.last_step) or (every > 0 and self.step % every == 0)

    @from_callbacks()
    def _take_step(self) -> Entry:
        start, batch, rate = time.perf_counter(), self._batches[self.step], learning_rate(self.job.recipe, self.step)
        try:
            metrics = jax.device_get(self._tuner.step(self.step, batch, np.float32(rate)))
        except jax.errors.JaxRuntimeError as error:
            if not out_of_memory(error):
                raise
            raise UserError(
                f"Step {self.step + 1} ran out of memory under the plan {self.model.plan}; end what else uses the "
                "device, or lower --resident_experts or --micro_batch_size"
            ) from error
        loss, router_loss, grad_norm, finite, figures = jax.tree.map(np.ndarray.item, metrics)
        self.model.check_reads()
        if not finite:
            kept = f"the checkpoint of step {self.saved_step} is unharmed" if self.saved_step else "nothing was saved"
            raise UserError(
                f"Step {self.step + 1} is not finite (loss {loss:g}, gradient norm {grad_norm:g}), so the run stops "
                f"and {kept}; try a lower --learning_rate"
            )
        self.step += 1
        tokens = int(np.count_nonzero(batch.segment_ids))
        entry = {"step": self.step, "loss": loss, **figures, "learning_rate": rate, "grad_norm": grad_norm}
        entry |= {"router_loss": router_loss} if self.model.architecture.moe else {}
        entry |= self._tuner.about(self.step - 1)
        entry |= {"tokens": tokens, "tokens_per_s": tokens / (time.perf_counter() - start)}
        return self._log(entry)

    def _evaluate_if_due(self, stopped: Callable[[], bool]) -> Iterator[Entry]:
        if self._examiner is None or not self._is_due(self.job.options.eval_every):
            return
        with from_callbacks():
            tally = self._examiner.losses(stopped)
        self.model.check_reads()
        if tally is None:
            return
        answers = self._answer(tally)
        # Only the first process has the answers. The best is saved before it is logged, since a resume trusts the log.
        if self.step and processes.gather(self.best is not None and self.best.is_beaten_by(tally.means()))[0]:
            record, trees = self._tuner.snapshot(self.job.record(self.step, self._identity), is_best=True)
            if self.best:
                self.best.save(record, tally.means(), trees)
        entry = {"step": self.step} | {f"eval_{name}": value for name, value in tally.means().items()}
        yield self._log(entry | ({"eval_samples": self._examiner.exam.sample(answers)} if answers else {}))

    def _answer(self, tally: Tally) -> list[Answer]:
        if not (self._examiner and self._examiner.exam.questions):
            return []
        if self.saved_step < self.step:  # Answering takes a while, cannot be stopped, and runs the user's code.
            self._save()
        return self._examiner.answers(tally)

    def _log(self, entry: Entry) -> Entry:
        for reporter in (self._files.log, *self._files.reporters) if self._files else ():
            reporter.add(entry)
        return entry

    def _save(self) -> None:
        self._wait()
        snapshot = self._tuner.snapshot(self.job.record(self.step, self._identity), is_best=False)
        if self._files:
            self._files.saver.save(*snapshot)
        self.saved_step = self.step
        if self._files:
            self._files.log.publish()

    def _wait(self) -> None:
        if self._files:
            self._files.saver.wait()
            self._tuner.remove_unused()
