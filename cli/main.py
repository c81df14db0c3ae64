"""`pagedmoe COMMAND --flag=value`.

A command is a module with its own `FLAGS` and a `main()`. Only the one that is named is imported.
"""

import importlib
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType

from ..common.errors import UserError
from ..common.storage import NO_ROOM
from ..common.version import version
from .help import COMMANDS, command_help, overview
from .parsing import parse_flags

_HELP = {"help", "-h", "-help", "--help"}
_IN_STEP = 0, 128 + signal.SIGINT, 128 + signal.SIGTERM  # A command that returns these has stopped all its processes.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit status."""
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115 - Python has None for one that was closed.
    try:
        if (status := _run(*((sys.argv[1:] if argv is None else argv) or ["help"]))) in _IN_STEP:
            return status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception as error:
        if _job() is None:
            raise
        if type(error).__name__ == "JaxRuntimeError":
            cause = str(error).strip().partition("\n")[0][:200]
            print(
                f"pagedmoe: A step failed, as it does when another process has died ({cause}); start them all again",
                file=sys.stderr,
            )
        else:
            traceback.print_exc()
        status = 1
    if job := _job():
        sys.stdout.flush()
        job.abandon(status)
    return status


def _job() -> ModuleType | None:
    """The module `processes`, if this is one process of several. Importing it here would import JAX."""
    module = sys.modules.get("pagedmoe.models.parallel.processes")
    return module if module and module.count() > 1 else None


def _run(name: str, *arguments: str) -> int:
    if name in _HELP:
        print(overview())
        return 0
    if "--version" in (name, *arguments[:1]):
        print(f"pagedmoe {version()}")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model writes characters that the locale may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pagedmoe").setLevel(logging.INFO)
    try:
        if name not in COMMANDS:
            raise UserError(f"There is no command {name!r}; use {', '.join(COMMANDS)}")
        command = importlib.import_module(f".{name}", __package__)
        if (_HELP - {"help"}).intersection(arguments):
            print(command_help(name, command.FLAGS))
            return 0
        parse_flags(command.FLAGS, arguments)
        status = command.main() or 0
        sys.stdout.flush()  # A failure shows here, and not at exit.
        return status
    except UserError as error:
        print(f"pagedmoe: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        _end_output()
        return 141
    except OSError as error:
        if error.strerror not in NO_ROOM:
            raise
        _end_output()
        print(f"pagedmoe: Cannot write {error.filename or 'the output'} ({error.strerror}); make room", file=sys.stderr)
        return 1


def _end_output() -> None:
    """Drops what stdout cannot take, of which Python would complain again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    sys.exit(main())
