"""`pagedmoe export`: a run as a PEFT adapter, or merged into its model."""

import sys

from absl import flags

from ..models.adapter import UNQUANTISED
from ..models.adapter_files import adapter_base_model, read_adapter
from ..models.source import ModelSource, open_model
from ..paging.errors import UserError
from ..train.export import check_output_dir, export_merged, export_peft
from .parsing import command_flags
from .progress import ProgressBars

FLAGS = command_flags()
flags.DEFINE_string(
    "checkpoint", None, "A run's --output_dir, whose latest step is used; or a PEFT adapter.", flag_values=FLAGS
)
flags.DEFINE_string("output_dir", None, "A new or empty folder, or a gs:// URL.", flag_values=FLAGS)
flags.DEFINE_bool("merge", False, "Write a whole Hugging Face model with the adapter added in.", flag_values=FLAGS)
flags.DEFINE_string("model", None, "A hub id or a folder. Default: the one it was trained on.", flag_values=FLAGS)


def main() -> None:
    if not FLAGS.checkpoint:
        raise UserError("There is nothing to export; add --checkpoint with the --output_dir of a finetune run")
    if not FLAGS.output_dir:
        raise UserError("There is nowhere to write; add --output_dir with a new folder")
    check_output_dir(FLAGS.output_dir)
    source = open_model(FLAGS.model) if FLAGS.model else _trained_model(FLAGS.checkpoint)
    adapter = read_adapter(FLAGS.checkpoint, source)
    if FLAGS.merge:
        if adapter.expert_dtype not in (None, UNQUANTISED):
            print(
                f"{FLAGS.checkpoint} was trained on {adapter.expert_dtype} experts, but is merged into unquantised "
                f"ones; for the model that it learnt on, use --adapter with --expert_dtype={adapter.expert_dtype}",
                file=sys.stderr,
            )
        export_merged(adapter, source, FLAGS.output_dir, ProgressBars())
        print(f"Wrote {source.name}, merged with {FLAGS.checkpoint}, to {FLAGS.output_dir}")
    else:
        export_peft(adapter, source, FLAGS.output_dir)
        print(f"Wrote a PEFT adapter for {source.name} to {FLAGS.output_dir}")


def _trained_model(checkpoint: str) -> ModelSource:
    name = adapter_base_model(checkpoint)
    if name is None:
        raise UserError(f"{checkpoint} does not say which model it was trained on; add --model")
    try:
        return open_model(name)
    except UserError as error:
        raise UserError(f"{checkpoint} was trained on {name}, which cannot be opened: {error}") from error
