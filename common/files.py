"""Reading a user's text, noticing that an open file changed, and writing one so that no reader sees half of it."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def text_of(content: bytes, encoding: str | None = None) -> str:
    """A byte-order mark, or the zero bytes of UTF-16 and UTF-32, overrule `encoding`. The default is UTF-8."""
    marked = json.detect_encoding(content)
    return content.decode(encoding if encoding and marked == "utf-8" else marked)


def version_of(status: os.stat_result) -> tuple[int, int, int]:
    """It differs once a file is rewritten, even by a tool that restores its time of modification."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def has_changed(descriptor: int, before: os.stat_result) -> bool:
    """The time of the last change cannot be set back, but removing a file moves it too."""
    now = os.fstat(descriptor)
    touched = now.st_nlink == before.st_nlink and now.st_ctime_ns != before.st_ctime_ns
    return touched or (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        yield (written := Path(scratch, path.name))
        written.replace(path)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as written:
        written.write_bytes(content)
