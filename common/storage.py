"""Failures of a disk or a bucket, as one line."""

import contextlib
import errno
import os
import sys
import traceback
from collections.abc import Iterator

from .errors import UserError

NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def cause_of(error: Exception) -> str:
    """TensorStore tells of a full disk only after several hundred characters."""
    text = " ".join(str(error).split())
    if isinstance(error, FileNotFoundError) and not error.errno:  # gcsfs gives only the name, as of a missing bucket.
        text = f"not found: {text}"
    return next((cause for cause in NO_ROOM if cause in text), text[:200] or type(error).__name__)


@contextlib.contextmanager
def explained(problem: str, fix: str) -> Iterator[None]:
    """Turns a failure of storage into one line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Orbax, TensorStore and each file system have their own types.
        raise UserError(f"{problem} ({cause_of(error)}); {fix}") from error


def drop_late_callbacks() -> None:
    """Orbax raises the first array's failure and closes its event loop.

    TensorStore then prints a traceback for each other array, as it cannot tell that loop of its result.
    """
    previous = sys.unraisablehook
    if getattr(previous, "__module__", None) == __name__:
        return

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        caller = [frame.name for frame in traceback.extract_tb(unraisable.exc_traceback, limit=1)]
        if (caller, str(unraisable.exc_value)) != (["call_soon_threadsafe"], "Event loop is closed"):
            previous(unraisable)

    sys.unraisablehook = hook
