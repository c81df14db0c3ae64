"""`pagedmoe export`: a run as a PEFT adapter, or merged into its model."""

import sys

from absl import flags

from ..common.errors import UserError
from ..common.progress import Progress
from ..models.lora.adapter import Adapter
from ..models.lora.files import adapter_base_model, read_adapter
from ..models.weights.source import ModelSource, open_model
from ..models.weights.weight_formats import WeightFormats
from ..train.export import check_output_dir, export_merged, export_peft, refuse_to_merge
from .parsing import command_flags
from .progress import ProgressBars

FLAGS = command_flags()
flags.DEFINE_string(
    "checkpoint", None, "A run's --output_dir, whose latest step is used; or a PEFT adapter.", flag_values=FLAGS
)
flags.DEFINE_string("output_dir", None, "A new or empty folder, or a gs:// URL.", flag_values=FLAGS)
flags.DEFINE_bool("merge", False, "Write a whole Hugging Face model with the adapter added in.", flag_values=FLAGS)
flags.DEFINE_string("model", None, "A hub id or a folder. Default: the one it was trained on.", flag_values=FLAGS)
flags.DEFINE_string("revision", None, "A hub model's branch, tag or commit. Default: as trained on.", flag_values=FLAGS)
flags.DEFINE_string("tokenizer", None, "A hub id or a folder. Default: as trained with.", flag_values=FLAGS)


def main() -> None:
    if not FLAGS.checkpoint:
        raise UserError("There is nothing to export; add --checkpoint with the --output_dir of a finetune run")
    if not FLAGS.output_dir:
        raise UserError("There is nowhere to write; add --output_dir with a new folder")
    check_output_dir(FLAGS.output_dir)
    source = _model()
    if FLAGS.merge:
        refuse_to_merge(source)
    adapter = read_adapter(FLAGS.checkpoint, source)
    if FLAGS.merge:
        _check_merge(adapter, source, progress := ProgressBars())
        export_merged(adapter, source, FLAGS.output_dir, progress)
        print(f"Wrote {source.name}, merged with {FLAGS.checkpoint}, to {FLAGS.output_dir}")
    else:
        export_peft(adapter, source, FLAGS.output_dir)
        print(f"Wrote a PEFT adapter for {source.name} to {FLAGS.output_dir}")


def _model() -> ModelSource:
    if (base := adapter_base_model(FLAGS.checkpoint)) is None:
        if not FLAGS.model:
            raise UserError(f"{FLAGS.checkpoint} does not say which model it was trained on; add --model")
        return open_model(FLAGS.model, FLAGS.revision, FLAGS.tokenizer)
    try:
        return open_model(*base.unless_given(FLAGS.model or None, FLAGS.revision, FLAGS.tokenizer))
    except UserError as error:
        if FLAGS.model:
            raise
        raise UserError(f"{FLAGS.checkpoint} was trained on {base.name}, which cannot be opened: {error}") from error


def _check_merge(adapter: Adapter, source: ModelSource, progress: Progress) -> None:
    """Merging into another model than the one that was trained on takes a flag that names it."""
    if adapter.model and source.folder and (difference := adapter.model.difference(source, progress)):
        problem = f"{source.name} is not the model that {FLAGS.checkpoint} was trained on: it has {difference}"
        if not (FLAGS.model or FLAGS.revision):
            raise UserError(f"{problem}; give that model to --model, or --model={source.name} to merge all the same")
        print(problem, file=sys.stderr)
    if warning := adapter.other_format(WeightFormats(), merging=True):
        print(warning, file=sys.stderr)
