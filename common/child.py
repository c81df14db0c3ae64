"""Running a function in a fresh process, so that a crash or a hang costs only that call.

The function must be importable, and its arguments and results must pickle. A `UserError` is raised again in the caller.
"""

import contextlib
import logging
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

from .errors import UserError

_EXIT_SECONDS = 30  # A child that has finished gives its device back as it exits.
_LOG_BYTES = 4000


class ChildError(Exception):
    """The child raised an error, died or ran out of time. `log` is the end of what it printed."""

    def __init__(self, cause: str, log: str = "", timed_out: bool = False) -> None:
        super().__init__(cause)
        self.log, self.timed_out = log, timed_out


def call_in_child[R](function: Callable[..., R], *arguments: Any, **options: Any) -> R:
    """`function(*arguments)`, with the options of `iterate_in_child`."""
    (result,) = iterate_in_child(_once, function, arguments, **options)
    return result


def iterate_in_child[R](
    function: Callable[..., Iterable[R]],
    *arguments: Any,
    time_limit: float,
    environment: Mapping[str, str] | None = None,
    log: Path | None = None,
) -> Generator[R]:
    """The items of `function(*arguments)` as they come, each within `time_limit` seconds of being asked for.

    `environment` adds to this process's. The child's output goes to `log`, or else only into a `ChildError`.
    The child has ended when the iteration does.
    """
    ours, theirs = multiprocessing.Pipe()
    with ours, tempfile.TemporaryFile() if log is None else log.open("w+b") as output:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as child; child._serve({theirs.fileno()})"],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )

        def failure(cause: str, timed_out: bool = False) -> ChildError:
            start = max(os.fstat(output.fileno()).st_size - _LOG_BYTES, 0)
            return ChildError(cause, os.pread(output.fileno(), _LOG_BYTES, start).decode(errors="replace"), timed_out)

        try:
            ours.send((function, arguments))
            while ours.poll(time_limit):
                kind, value = ours.recv()
                if kind == "end":
                    return _wait(process)
                if kind == "error":
                    raise value if isinstance(value, UserError) else failure(value)
                yield value
            raise failure(f"it did not finish in {time_limit:.0f} s", timed_out=True)
        except (EOFError, ConnectionError):
            _wait(process)
            raise failure(f"its process ended with {_status(process.returncode)}") from None
        finally:
            process.kill()
            _wait(process)


def _wait(process: subprocess.Popen) -> None:
    """A process that is stuck in a driver may outlast even a kill."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)


def _status(code: int | None) -> str:
    return f"signal {-code}, {signal.strsignal(-code)}" if code and code < 0 else f"status {code}"


def _once[R](function: Callable[..., R], arguments: tuple) -> Iterable[R]:
    return [function(*arguments)]


def _serve(descriptor: int) -> None:
    """The child's whole life."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends it.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pagedmoe").setLevel(logging.INFO)
    parent = multiprocessing.connection.Connection(descriptor)
    os.set_inheritable(descriptor, False)

    def end_with_parent() -> None:
        parent.poll(None)
        os._exit(1)

    try:
        function, arguments = parent.recv()
        threading.Thread(target=end_with_parent, daemon=True).start()
        for item in function(*arguments):
            parent.send(("item", item))
        parent.send(("end", None))
    except UserError as error:
        parent.send(("error", error))
    except Exception as error:
        logging.exception("The function failed")
        parent.send(("error", f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:1000]}"))
