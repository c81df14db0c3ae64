"""A command as one process of several."""

import os
import sys

from absl import flags

from ..models.parallel import processes
from .options import read_options


def join_job(values: flags.FlagValues) -> None:
    """If the flags name one. A CPU's collectives print to the standard output, so only Python's stays there."""
    processes.join(read_options(values, processes.ProcessOptions))
    if processes.count() > 1:
        sys.stdout = os.fdopen(os.dup(1), "w", 1, sys.stdout.encoding, sys.stdout.errors)
        os.dup2(2, 1)
