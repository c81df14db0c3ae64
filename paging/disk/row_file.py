"""A file of equal rows, each of which is one aligned read that leaves nothing in the system's page cache."""

import contextlib
import errno
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ...common.errors import UserError
from ...common.files import has_changed


def _open_uncached(path: Path, flags: int) -> int:
    """Some systems and file systems can only go through their cache."""
    try:
        return os.open(path, flags | getattr(os, "O_DIRECT", 0), 0o666)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return os.open(path, flags, 0o666)


@contextlib.contextmanager
def writing_rows(path: Path) -> Iterator[Callable[[int, np.ndarray], None]]:
    """Any thread may write a row by its number. All are on the disk once the block has ended without an error."""
    descriptor = _open_uncached(path, os.O_WRONLY | os.O_CREAT)

    def write(index: int, row: np.ndarray) -> None:
        done = 0
        while done < len(row):
            done += os.pwrite(descriptor, row[done:].data, index * len(row) + done)

    try:
        yield write
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class RowFile:
    """It stays readable if it is removed, but refuses to be read once it has changed."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, _open_uncached(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.opened = os.fstat(self._descriptor)

    def read(self, index: int, row: np.ndarray) -> None:
        done = 0
        try:
            while done < len(row) and (size := os.preadv(self._descriptor, [row[done:].data], index * len(row) + done)):
                done += size
            failure = None
        except OSError as error:
            failure = error
        if has_changed(self._descriptor, self.opened) or (done < len(row) and not failure):
            raise UserError(f"{self.path} changed while experts were read from it; start again, which writes it anew")
        if failure:
            raise UserError(f"Cannot read an expert from {self.path}: {failure.strerror}; check the disk") from failure
