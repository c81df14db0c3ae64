"""Running functions in a process of their own."""

import contextlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

from ...common.errors import UserError


@contextlib.contextmanager
def other_process() -> Iterator[Callable[..., Any]]:
    """Yields `call(function, *arguments)`. The process is a fresh one, and ends with the block or with this one."""
    context = multiprocessing.get_context("spawn")
    lifeline, held = context.Pipe(duplex=False)
    with (
        lifeline,
        held,
        ProcessPoolExecutor(1, context, _start, (lifeline, logging.getLogger("pagedmoe").level)) as executor,
    ):

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return executor.submit(function, *arguments).result()
            except BrokenExecutor as error:
                raise UserError("A measuring process was killed, most likely for lack of memory; free some") from error
            except KeyboardInterrupt:
                held.close()  # The executor would wait for the function to finish.
                raise

        yield call


def _start(lifeline: multiprocessing.connection.Connection, log_level: int) -> None:
    def end_with_it() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    logging.basicConfig(format="%(message)s")
    logging.getLogger("pagedmoe").setLevel(log_level)
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_it, daemon=True).start()
