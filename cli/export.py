"""`pagedmoe export`: a run as a PEFT adapter, or as a whole model."""

import functools
import signal
import sys

from ..train.exporting.command import ExportOptions, run_export
from .options import define_options, read_options
from .parsing import command_flags
from .progress import ProgressBars

FLAGS = command_flags()
define_options(FLAGS, ExportOptions)


def main() -> None:
    options = read_options(FLAGS, ExportOptions)
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # That removes what was written.
    try:
        source, record = run_export(options, ProgressBars(), functools.partial(print, file=sys.stderr))
    finally:
        signal.signal(signal.SIGTERM, usual)
    step = f" (step {record.step}, the best)" if record and options.best else ""
    if record and record.weights is not None:
        print(f"Wrote the model that {options.checkpoint} tuned{step} to {options.output_dir}")
    elif options.merge:
        print(f"Wrote {source.name}, merged with {options.checkpoint}{step}, to {options.output_dir}")
    else:
        print(f"Wrote a PEFT adapter for {source.name}{step} to {options.output_dir}")
