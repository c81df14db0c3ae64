"""Examples in the cache folder, so that data is tokenised once and need not fit in memory."""

import contextlib
import dataclasses
import datetime
import io
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...common import checksums
from ...common.cache import MOVE_IT, TOKENS, cache_folder, make_room
from ...common.storage import cause_of
from .arrays import OnDisk
from .examples import CONTENT_TYPES, Contents, Examples, Index, Share
from .findings import Counted

# Writes the contents to the files that it is given. The examples that it returns have none yet.
type Make = Callable[[Contents[Any]], Examples]

_MANIFEST = "manifest.json"
_log = logging.getLogger(__name__)


def in_memory(make: Make) -> Examples:
    files = Contents(io.BytesIO(), io.BytesIO(), io.BytesIO())
    examples = make(files)
    arrays = [np.frombuffer(file.getbuffer(), dtype) for file, dtype in zip(files, CONTENT_TYPES, strict=True)]
    contents: Any = Contents(*arrays)
    held_out = examples.held_out and dataclasses.replace(examples.held_out, contents=contents)
    return dataclasses.replace(examples, contents=contents, held_out=held_out)


def cached(key: Any, make: Make) -> Examples:
    """`key` has all that the examples depend on, as JSON. An entry appears whole, and never changes."""
    folder = cache_folder() / TOKENS / checksums.of_json(key)
    with contextlib.suppress(OSError, ValueError, KeyError):
        return _open(folder)
    try:
        return _written(folder, make)
    except OSError as error:
        cause = error.strerror or cause_of(error)
    _log.warning("The tokens stay in memory, as %s cannot keep them (%s); %s", folder.parent, cause, MOVE_IT)
    return in_memory(make)


def _written(folder: Path, make: Make) -> Examples:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".", ignore_cleanup_errors=True) as scratch:
        with contextlib.ExitStack() as stack:
            opened: list[IO] = [stack.enter_context(Path(scratch, x).open("wb")) for x in Contents._fields]
            examples = make(Contents(*opened))
        _save(examples, Path(scratch))
        examples = _open(Path(scratch))
        shutil.rmtree(folder, ignore_errors=True)  # It is damaged, or another process has just made the same.
        with contextlib.suppress(OSError):
            os.rename(scratch, folder)
    make_room(0, folder)
    return examples


def _save(examples: Examples, folder: Path) -> None:
    parts = []
    for number, part in enumerate(filter(None, (examples, examples.held_out))):
        for name, array in part.index._asdict().items():
            np.save(folder / f"{number}.{name}.npy", array)
        plain = {name: value for name, value in vars(part).items() if name not in ("contents", "index", "held_out")}
        parts.append(plain | {"end_ids": sorted(part.end_ids), "date": part.date.isoformat()})
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    (folder / _MANIFEST).write_text(json.dumps({"about": examples.path, "parts": parts, "sizes": sizes}))


def _open(folder: Path) -> Examples:
    manifest = json.loads((folder / _MANIFEST).read_bytes())
    if any((folder / name).stat().st_size != size for name, size in manifest["sizes"].items()):
        raise ValueError("a file was cut short")
    with contextlib.suppress(OSError):
        (folder / _MANIFEST).touch()  # The least recently used entries are removed first.
    contents: Any = Contents(*(OnDisk(folder / name, dtype) for name, dtype in CONTENT_TYPES._asdict().items()))

    def part(number: int, plain: dict[str, Any]) -> Examples:
        index = Index(*(np.load(folder / f"{number}.{name}.npy", mmap_mode="r") for name in Index._fields))
        plain["shares"], plain["end_ids"] = [Share(*share) for share in plain["shares"]], frozenset(plain["end_ids"])
        plain["remarks"] = {kind: Counted(*counted) for kind, counted in plain["remarks"].items()}
        plain["date"] = datetime.date.fromisoformat(plain["date"])
        return Examples(contents, index, **plain)

    examples, *held_out = (part(*each) for each in enumerate(manifest["parts"]))
    return dataclasses.replace(examples, held_out=next(iter(held_out), None))
