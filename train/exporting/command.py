"""`export`: finds the adapter and its model, checks them, and writes."""

import dataclasses
import logging
from collections.abc import Callable

from ...common.errors import UserError
from ...common.options import Group
from ...common.progress import Progress, no_progress
from ...models.lora import run_folder
from ...models.lora.adapter import Adapter
from ...models.lora.files import adapter_base_model, read_adapter, run_record
from ...models.tuned.source import open_model_or_run, with_run
from ...models.weights.source import ModelSource
from ...models.weights.weight_formats import WeightFormats
from .writing import check_output_dir, export_merged, export_peft, export_tuned, refuse_to_merge

_EXPORT = Group("Export")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ExportOptions:
    checkpoint: str | None = _EXPORT.option(None, "A run's --output_dir, whose latest step is used; or a PEFT adapter.")
    output_dir: str | None = _EXPORT.option(None, "A new or empty folder, or a gs:// URL.")
    merge: bool = _EXPORT.option(
        False, "Write a whole Hugging Face model with the adapter added in, as for a run of blocks."
    )
    best: bool = _EXPORT.option(False, "Take the run's best checkpoint instead of its last.")
    model: str | None = _EXPORT.option(None, "A hub id or a folder. Default: the one it was trained on.")
    revision: str | None = _EXPORT.option(None, "A hub model's branch, tag or commit. Default: as trained on.")
    tokenizer: str | None = _EXPORT.option(None, "A hub id or a folder. Default: as trained with.")


def run_export(
    options: ExportOptions, progress: Progress = no_progress, warn: Callable[[str], object] = _log.warning
) -> tuple[ModelSource, run_folder.Record | None]:
    """Returns the model, and the record of the checkpoint if that is a run's."""
    if not options.checkpoint:
        raise UserError("There is nothing to export; add --checkpoint with the --output_dir of a finetune run")
    if not options.output_dir:
        raise UserError("There is nowhere to write; add --output_dir with a new folder")
    check_output_dir(options.output_dir)
    path = run_folder.best_of(options.checkpoint) if options.best else options.checkpoint
    source, record = _model(path, options), run_record(path)
    if record and record.weights is not None:
        export_tuned(with_run(source, path), options.output_dir, progress, record)
        return source, record
    if options.merge:
        refuse_to_merge(source)
    adapter = read_adapter(path, source)
    if options.merge:
        _check_merge(adapter, source, options, progress, warn)
        export_merged(adapter, source, options.output_dir, progress, record)
    else:
        if source.tuning:
            warn(f"Other tools cannot open its model, {source.name}; for them, export that too, and give it to --model")
        export_peft(adapter, source, options.output_dir, record)
    return source, record


def _model(path: str, options: ExportOptions) -> ModelSource:
    if (base := adapter_base_model(path)) is None:
        if not options.model:
            raise UserError(f"{path} does not say which model it was trained on; add --model")
        return open_model_or_run(options.model, options.revision, options.tokenizer)
    try:
        return open_model_or_run(*base.unless_given(options.model or None, options.revision, options.tokenizer))
    except UserError as error:
        if options.model:
            raise
        raise UserError(f"{path} was trained on {base.name}, which cannot be opened: {error}") from error


def _check_merge(
    adapter: Adapter, source: ModelSource, options: ExportOptions, progress: Progress, warn: Callable[[str], object]
) -> None:
    """Merging into another model than the one that was trained on takes a flag that names it."""
    if adapter.model and source.folder and (difference := adapter.model.difference(source, progress)):
        problem = f"{source.name} is not the model that {options.checkpoint} was trained on: it has {difference}"
        if not (options.model or options.revision):
            raise UserError(f"{problem}; give that model to --model, or --model={source.name} to merge all the same")
        warn(problem)
    if warning := adapter.other_format(WeightFormats(), merging=True):
        warn(warning)
