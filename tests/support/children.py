"""Functions for child processes to run."""

import os
import signal
import sys
import time

from pagedmoe.common.errors import UserError


def count_then(ending):
    yield os.getpid()
    print("last words", file=sys.stderr, flush=True)
    if ending == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if ending == "hang":
        time.sleep(600)
    raise {"mistake": UserError, "bug": KeyError}[ending]("why")
