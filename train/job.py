"""Everything that a run needs but the model's weights, read and checked before they load."""

import dataclasses
import datetime
import math
import os
from collections.abc import Callable
from typing import Any

from etils import epath

from ..models import processes, run_folder
from ..models.adapter_files import read_adapter
from ..models.loading import ModelOptions
from ..models.source import ModelSource
from ..paging.errors import UserError
from .data import DataOptions, Examples, load_examples
from .factors import ByLayer, adopt_factors, new_factors
from .settings import Recipe, RunOptions

# A resumed run may change these, all of `RunOptions`, and of `ModelOptions` all but the weights.
_MAY_CHANGE = {"steps", "micro_batch_size"}
_WEIGHTS = {"model", "dtype", "expert_dtype", "random_weights"}
_PATHS = {"model", "expert_placement", "data", "eval_data", "adapter", "output_dir"}  # They may differ between hosts.
# The data's fingerprint covers what these change.
_IN_FINGERPRINT = {"messages_column", "prompt_column", "completion_column", "text_column", "data_encoding"}


@dataclasses.dataclass(frozen=True)
class Job:
    source: ModelSource
    model_options: ModelOptions
    data_options: DataOptions
    recipe: Recipe  # With `steps` set.
    options: RunOptions
    examples: Examples
    eval_examples: Examples | None
    checkpoint: epath.Path | None  # To resume from.
    saved: run_folder.Record | None  # Its record.

    @property
    def folder(self) -> epath.Path:
        return run_folder.run_path(self.options.output_dir)

    @property
    def first_step(self) -> int:
        """The steps done before this command."""
        return self.saved.step if self.saved else 0

    @property
    def last_step(self) -> int:
        return min(self.recipe.steps, self.options.stop_after or self.recipe.steps)

    def settings(self) -> dict[str, Any]:
        """By flag, so that `--config` can read them."""
        parts = self.model_options, self.data_options, self.recipe, self.recipe.lora, self.options
        values = {field.name: getattr(part, field.name) for part in parts for field in dataclasses.fields(part)}
        del values["lora"], values["epochs"]
        name, folder, lora = self.source.name, self.source.folder, self.recipe.lora
        return values | {
            "model": name if self.source.on_hub or folder is None else os.path.abspath(folder),
            "lora_targets": lora.lora_targets and sorted(set(lora.lora_targets)),
            "expert_rank": lora.expert_rank or lora.lora_rank,
        }

    def record(self, step: int) -> run_folder.Record:
        adapted, settings = self.recipe.lora.all_adapted(self.source.architecture), self.settings()
        scales = {name: one.scale for (_, name), one in adapted.items()}
        date = self.examples.date.isoformat()
        return run_folder.Record(step, settings["model"], scales, settings, self.examples.fingerprint, date)

    def require_same(self) -> None:
        """Refuses the processes of a job if they would not take the same steps."""
        flags = {f"--{name}": value for name, value in self.settings().items() if name not in _PATHS}
        data = [examples and examples.fingerprint for examples in (self.examples, self.eval_examples)]
        processes.require_same(flags | {"examples with the checksums": data}, "give them all the same flags and data")
        processes.require_same(
            {"a last checkpoint at step": self.first_step}, "give an --output_dir that all hosts share, or a gs:// URL"
        )

    def first_factors(self) -> ByLayer:
        start = self.source.architecture, self.recipe.lora, self.recipe.seed
        if not self.options.adapter:
            return new_factors(*start)
        adapter = read_adapter(self.options.adapter, self.source)
        adapter.warn_of_other_format(self.model_options.expert_dtype)
        return adopt_factors(adapter, *start)


def prepare(
    source: ModelSource,
    model_options: ModelOptions,
    data_options: DataOptions,
    recipe: Recipe,
    options: RunOptions,
    on_row: Callable[[], object] = lambda: None,
) -> Job:
    """Writes nothing. With no `output_dir`, as in a dry run, there is nothing to resume."""
    recipe.lora.all_adapted(source.architecture)
    if data_options.max_length > (positions := source.architecture.max_positions):
        raise UserError(
            f"--max_length={data_options.max_length} is more than this model takes; use at most {positions}"
        )
    checkpoint = run_folder.last_checkpoint(run_folder.run_path(options.output_dir)) if options.output_dir else None
    saved = run_folder.read_record(checkpoint) if checkpoint else None
    date = datetime.date.fromisoformat(saved.date) if saved else None
    examples = load_examples(options.data, source.tokenizer, data_options, date, on_row)
    eval_examples = None
    if options.eval_data:
        eval_examples = load_examples(options.eval_data, source.tokenizer, data_options, examples.date, on_row)
    if not recipe.steps:
        recipe = dataclasses.replace(
            recipe, steps=math.ceil(recipe.epochs * len(examples.sequences) / recipe.batch_size)
        )
    job = Job(source, model_options, data_options, recipe, options, examples, eval_examples, checkpoint, saved)
    if saved:
        _refuse_conflicts(saved, job)
    return job


def _refuse_conflicts(saved: run_folder.Record, job: Job) -> None:
    now, where = job.record(saved.step), job.options.output_dir
    free = {field.name for options in (ModelOptions, RunOptions) for field in dataclasses.fields(options)} - _WEIGHTS
    free |= _MAY_CHANGE | _IN_FINGERPRINT
    if now.scales.keys() == saved.scales.keys():  # However they are spelt.
        free.add("lora_targets")
    if job.options.adapter and epath.Path(job.options.adapter).name != epath.Path(saved.settings["adapter"] or "").name:
        free.remove("adapter")  # Resuming would silently ignore it.
    changed = [name for name, was in saved.settings.items() if name not in free and now.settings.get(name, was) != was]
    if changed:
        was, asked = (" ".join(_flag(name, run.settings[name]) for name in changed) for run in (saved, now))
        raise UserError(
            f"{where} holds a run with {was}, but this command has {asked}; "
            f"use the run's values to resume it, or another --output_dir (with --adapter={where} to start from it)"
        )
    if saved.data_fingerprint != now.data_fingerprint:
        raise UserError(
            f"{where} holds a run on other examples than those in --data={job.options.data}, or with another chat "
            f"template; give its data ({saved.settings['data']}, as it was) to resume it, or another --output_dir"
        )


def _flag(name: str, value: Any) -> str:
    if value is None:
        return f"no --{name}"
    return f"--{name}={','.join(value) if isinstance(value, list) else value}"
