"""Everything that a run needs but the model's weights, read and checked before they load."""

import dataclasses
import datetime
import logging
import math
from collections.abc import Callable
from typing import Any

from etils import epath

from ..common import checksums
from ..common.errors import UserError
from ..common.progress import Progress, no_progress
from ..models.hf.adapter_chat import AdapterChat
from ..models.hf.tokenizer import Tokenizer
from ..models.loading.options import ModelOptions
from ..models.lora import run_folder
from ..models.lora.files import adapter_base_model, read_adapter_chat
from ..models.parallel import processes
from ..models.tuned.files import checked_files
from ..models.tuned.source import open_model_or_run
from ..models.weights.identity import Identity
from ..models.weights.source import ModelSource
from ..models.weights.weight_formats import WeightFormats
from .data import DataOptions, Examples, Purpose, Reading, is_first_reading, open_sources
from .evaluation.exam import Exam
from .evaluation.scoring import Scoring
from .reporting.log import is_evaluated, read_log
from .reporting.trackers import require_trackers
from .settings import LoraSettings, Recipe, RunOptions

# A resumed run may change these, all of `Scoring` and `RunOptions`, and of `ModelOptions` all but `_WEIGHTS`.
_MAY_CHANGE = {"steps", "micro_batch_size"}
_WEIGHTS = {"dtype", "expert_dtype", "weight_dtype", "random_weights"}
# These may differ between hosts.
_PATHS = {"model", "revision", "tokenizer", "expert_placement", "data", "eval_data", "adapter", "output_dir", "metric"}
# The data's fingerprint covers what these change.
_IN_FINGERPRINT = {"messages_column", "prompt_column", "completion_column", "text_column", "data_encoding"}
_IN_FINGERPRINT |= {"context_columns", "message_keys", "chosen_column", "rejected_column", "row_marks"}
_USUAL_ANSWERS = 32

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    source: ModelSource
    model_options: ModelOptions
    data_options: DataOptions
    recipe: Recipe  # With `steps` set.
    options: RunOptions  # With its data as pinned names.
    scoring: Scoring
    tokenizer: Tokenizer  # With the template and end tokens of the adapter that the run began from.
    examples: Examples
    exam: Exam | None  # Of the held-out rows.
    checkpoint: epath.Path | None  # To resume from.
    saved: run_folder.Record | None  # Its record.

    @property
    def folder(self) -> epath.Path:
        return run_folder.run_path(self.options.output_dir)

    @property
    def eval_examples(self) -> Examples | None:
        return self.exam and self.exam.examples

    @property
    def best_by(self) -> str:
        """The figure that picks the best checkpoint."""
        assert self.exam
        return self.options.best_by or self.exam.main_figure

    @property
    def judged_by(self) -> str | None:
        """Figures can be compared for as long as this stays the same."""
        return self.exam and checksums.of_json([self.exam.examples.fingerprint, self.scoring.settings(), self.best_by])

    @property
    def first_step(self) -> int:
        """The steps done before this command."""
        return self.saved.step if self.saved else 0

    @property
    def last_step(self) -> int:
        return min(self.recipe.steps, self.options.stop_after or self.recipe.steps)

    @property
    def formats(self) -> WeightFormats:
        return self.model_options.formats(self.source)

    def is_finished(self) -> bool:
        """Whether neither a step nor the last evaluation is left. A damaged run is refused."""
        if self.checkpoint is None or self.first_step < self.last_step:
            return False
        if self.saved and self.recipe.tunes_weights:
            checked_files(self.checkpoint, self.saved)
        else:
            run_folder.read_arrays(self.checkpoint, run_folder.ADAPTER)
        return (
            self.exam is None
            or self.first_step > self.last_step
            or is_evaluated(read_log(self.folder), self.first_step)
        )

    def settings(self) -> dict[str, Any]:
        """By flag, so that `--config` can read them."""
        parts = self.model_options, self.data_options, self.recipe, self.recipe.lora, self.options
        values = {field.name: getattr(part, field.name) for part in parts for field in dataclasses.fields(part)}
        del values["lora"], values["epochs"]
        lora = self.recipe.lora
        return (
            values
            | self.scoring.settings()
            | {
                "model": self.source.location,
                "revision": self.source.commit,
                "tokenizer": self.source.other_tokenizer and self.source.other_tokenizer[0],
                "lora_targets": lora.lora_targets and sorted(set(lora.lora_targets)),
                "expert_rank": lora.expert_rank or lora.lora_rank,
                "report_to": list(self.options.report_to),
            }
        )

    def record(self, step: int, model: Identity | None = None) -> run_folder.Record:
        settings = self.settings()
        adapted = {} if self.recipe.tunes_weights else self.recipe.lora.all_adapted(self.source.architecture)
        scales = {name: one.scale for (_, name), one in adapted.items()}
        date = self.examples.date.isoformat()
        chat = AdapterChat.between(self.source.tokenizer, self.tokenizer)
        end_ids = sorted(map(int, self.examples.end_ids - self.tokenizer.stop_ids))
        data = self.examples.fingerprint, date
        more = {"model": model, "chat": chat, "end_ids": end_ids, "encodings": self.formats.encodings}
        return run_folder.Record(step, settings["model"], scales, settings, *data, **more)

    def require_same(self) -> None:
        """Refuses the processes of a job if they would not take the same steps."""
        flags = {f"--{name}": value for name, value in self.settings().items() if name not in _PATHS}
        data = [examples and examples.fingerprint for examples in (self.examples, self.eval_examples)]
        processes.require_same(flags | {"examples with the checksums": data}, "give them all the same flags and data")
        processes.require_same(
            {"a last checkpoint at step": self.first_step}, "give an --output_dir that all hosts share, or a gs:// URL"
        )


def prepare(
    model_options: ModelOptions,
    data_options: DataOptions,
    recipe: Recipe,
    options: RunOptions,
    on_row: Callable[[], object] = lambda: None,
    progress: Progress = no_progress,
    source: ModelSource | None = None,
    scoring: Scoring | None = None,
) -> TrainingJob:
    """Writes only to the cache. With no `output_dir`, as in a dry run, there is nothing to resume."""
    require_trackers(options.report_to)
    scoring = scoring or Scoring()
    checkpoint = run_folder.last_checkpoint(run_folder.run_path(options.output_dir)) if options.output_dir else None
    saved = run_folder.read_record(checkpoint) if checkpoint else None
    source = source or _open_model(model_options, options, saved)
    recipe = _without_lora(recipe, options) if recipe.tunes_weights else recipe
    recipe.check(source.architecture, model_options)
    if data_options.max_length > (positions := source.architecture.max_positions):
        raise UserError(
            f"--max_length={data_options.max_length} is more than this model takes; use at most {positions}"
        )
    chat = saved.chat if saved else read_adapter_chat(options.adapter, source) if options.adapter else AdapterChat()
    tokenizer = chat.applied_to(source.tokenizer)
    date = datetime.date.fromisoformat(saved.date) if saved else datetime.date.today()
    reading = Reading(tokenizer, data_options, date, on_row, is_first_reading(saved and saved.data_fingerprint))
    for name in ("tune", "objective") if saved else ():
        if saved and (was := saved.settings.get(name, getattr(Recipe, name))) != getattr(recipe, name):
            raise _conflict(options.output_dir, saved, f"--{name}={was}", f"--{name}={getattr(recipe, name)}")
    if saved and saved.judged_by and recipe.tunes_weights:
        raise UserError(f"{options.output_dir} has no optimiser to resume with; give it to --model to start from it")
    examples, held_out, options = _read_data(reading, recipe, options, saved)
    exam = Exam(held_out, tokenizer, recipe.goal, scoring, positions, _USUAL_ANSWERS) if held_out else None
    _check_evaluation(exam, scoring, options.best_by)
    if not recipe.steps:
        recipe = dataclasses.replace(
            recipe, steps=math.ceil(recipe.epochs * len(examples.sequences) / recipe.batch_size)
        )
    job = TrainingJob(
        source, model_options, data_options, recipe, options, scoring, tokenizer, examples, exam, checkpoint, saved
    )
    if saved:
        _refuse_conflicts(saved, job)
        _refuse_other_model(saved, job, progress)
        _refuse_other_data(saved, job)
    return job


def _without_lora(recipe: Recipe, options: RunOptions) -> Recipe:
    """LoRA's flags are no error, so that a provided recipe serves both ways of tuning."""
    if options.adapter:
        raise UserError(
            "--tune=blocks starts from a model, not from --adapter; give --model a run of blocks, or what "
            "`export --merge` makes of an adapter"
        )
    usual = LoraSettings(expert_rank=recipe.lora.expert_rank and LoraSettings.lora_rank)
    if unused := [f"--{name}" for name, value in vars(recipe.lora).items() if value != getattr(usual, name)]:
        _log.warning("--tune=blocks trains no adapter, so it does not use %s", " or ".join(unused))
    return dataclasses.replace(recipe, lora=LoraSettings())


def _read_data(
    reading: Reading, recipe: Recipe, options: RunOptions, saved: run_folder.Record | None
) -> tuple[Examples, Examples | None, RunOptions]:
    """The rows to train on, those held out, and `options` with their sources pinned."""
    earlier, sides = saved.settings if saved else {}, recipe.goal.sides
    sources = open_sources(options.data, earlier=earlier.get("data"))
    others = [] if options.eval_data is None else open_sources(options.eval_data, True, earlier.get("eval_data"))
    examples = reading.cached(sources, Purpose(sides, options.eval_fraction))
    held_out = reading.cached(others, Purpose(sides, evaluated=True)) if others else examples.held_out
    data, eval_data = ([source.pinned for source in each] for each in (sources, others))
    return examples, held_out, dataclasses.replace(options, data=data, eval_data=eval_data or None)


def _check_evaluation(exam: Exam | None, scoring: Scoring, best_by: str | None) -> None:
    given = {"best_by": best_by, "pattern": scoring.pattern, "metric": scoring.metric}
    if exam is None and (flags := [name for name, value in given.items() if value]):
        raise UserError(f"--{flags[0]} needs held-out rows; add --eval_fraction=0.1 or --eval_data")
    if exam and best_by and best_by not in exam.names:
        raise UserError(f"--best_by={best_by} is not measured in this run; use {', '.join(exam.names)}")


def _open_model(model_options: ModelOptions, options: RunOptions, saved: run_folder.Record | None) -> ModelSource:
    """A hub model stays at the commit that the run, or the adapter that it starts from, was trained on."""
    base = saved.base if saved else adapter_base_model(options.adapter) if options.adapter else None
    given = model_options.model, model_options.revision, model_options.tokenizer
    return open_model_or_run(*(base.unless_given(*given) if base else given))


def _refuse_other_model(saved: run_folder.Record, job: TrainingJob, progress: Progress) -> None:
    if saved.formats != job.formats:
        difference = "{}, not {}".format(*job.formats.contrast(saved.formats))
    else:
        difference = saved.model and saved.model.difference(job.source, progress)
    if difference:
        where, (name, revision, _) = job.options.output_dir, saved.base
        was = f"--model={name}" + f" --revision={revision}" * bool(revision)
        raise UserError(
            f"{job.source.name} is not the model of the run in {where}: it has {difference}; give the run's model "
            f"({was}, as it was) to resume it, or {_elsewhere(where, saved)}"
        )


def _refuse_conflicts(saved: run_folder.Record, job: TrainingJob) -> None:
    now, where = job.record(saved.step), job.options.output_dir
    free = {field.name for options in (ModelOptions, RunOptions, Scoring) for field in dataclasses.fields(options)}
    free -= {*_WEIGHTS, "eval_fraction"}
    free |= _MAY_CHANGE | _IN_FINGERPRINT
    if saved.model is None:  # A run of the first release knows its model only by name.
        free.remove("model")
    if now.scales.keys() == saved.scales.keys():  # However they are spelt.
        free.add("lora_targets")
    if job.options.adapter and epath.Path(job.options.adapter).name != epath.Path(saved.settings["adapter"] or "").name:
        free.remove("adapter")  # Resuming would silently ignore it.
    changed = [name for name, was in saved.settings.items() if name not in free and now.settings.get(name, was) != was]
    if changed:
        was, asked = (" ".join(_flag(name, run.settings[name]) for name in changed) for run in (saved, now))
        raise _conflict(where, saved, was, asked)


def _refuse_other_data(saved: run_folder.Record, job: TrainingJob) -> None:
    """Another model's tokenizer changes the examples too, so the model is checked first."""
    if saved.data_fingerprint != job.examples.fingerprint:
        where, paths = job.options.output_dir, saved.settings["data"]
        was = " ".join(f"--data={path}" for path in ([paths] if isinstance(paths, str) else paths))
        raise UserError(
            f"{where} holds a run on other examples than those in {job.examples.path}, or with another chat "
            f"template; give its data ({was}, as it was) to resume it, or another --output_dir"
        )


def _conflict(where: str, saved: run_folder.Record, was: str, asked: str) -> UserError:
    return UserError(
        f"{where} holds a run with {was}, but this command has {asked}; "
        f"use the run's values to resume it, or {_elsewhere(where, saved)}"
    )


def _elsewhere(where: str, saved: run_folder.Record) -> str:
    return f"another --output_dir (with --{'adapter' if saved.weights is None else 'model'}={where} to start from it)"


def _flag(name: str, value: Any) -> str:
    if value is None:
        return f"no --{name}"
    return f"--{name}={','.join(value) if isinstance(value, list) else value}"
