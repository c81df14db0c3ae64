"""Where to keep what can be made again, and how much of it."""

import contextlib
import json
import logging
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from .errors import UserError
from .places import local_path
from .sizes import format_size, parse_size

STORES, QUANTISED, PROGRAMS, TOKENS, TUNED = "stores", "experts", "programs", "tokens", "tuned"
COMPILERS = "compilers"
KINDS = {STORES: "experts to page from disk", QUANTISED: "quantised experts", PROGRAMS: "compiled programs"}
KINDS |= {TOKENS: "tokenised data", TUNED: "tuned weights from a bucket", COMPILERS: "another platform's compiler"}
SPARE_DISK = 2**30  # The cache never fills a disk.
MOVE_IT = "set PAGEDMOE_CACHE to a folder on another disk"

_LIMIT, _USUAL_LIMIT = "PAGEDMOE_CACHE_LIMIT", "200GiB"

_log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """What is removed as a whole."""

    path: Path
    name: str
    size: int
    used: float  # When it was last written or opened.
    about: str


def cache_folder() -> Path:
    """Holds compiled programs, experts and the compilers of other platforms. It is safe to delete."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return local_path(os.environ.get("PAGEDMOE_CACHE") or str(home / "pagedmoe"), "PAGEDMOE_CACHE")


def cache_limit() -> int | None:
    """None if the user set none. The usual one then leaves out a single entry that is larger."""
    try:
        return parse_size(text) if (text := os.environ.get(_LIMIT)) else None
    except UserError as error:
        raise UserError(f"{_LIMIT}: {error}") from error


def limit_in_force() -> int:
    return parse_size(_USUAL_LIMIT) if (limit := cache_limit()) is None else limit


def entries(root: Path) -> list[Entry]:
    """The least recently used first."""
    folders = [one for kind in KINDS for one in ([root / kind] if kind == PROGRAMS else (root / kind).glob("*"))]
    found = (_entry(folder, folder.relative_to(root)) for folder in folders if folder.is_dir())
    return sorted((entry for entry in found if entry.size), key=lambda entry: entry.used)


def remove(entry: Entry) -> None:
    """A run that has it open goes on."""
    try:
        entry.path.unlink() if entry.path.is_symlink() else shutil.rmtree(entry.path)
    except OSError as error:
        raise UserError(f"Cannot remove {entry.path}: {error.strerror}") from error


def make_room(size: int, keep: Path, replaces: bool = False) -> None:
    """For `size` bytes in the entry `keep`, by removing the others that were used least recently.

    They come on top of what it holds, unless it `replaces` that.
    """
    if (limit := cache_limit()) is not None and size > limit:
        raise UserError(f"The experts need {format_size(size)} in the cache, but {_LIMIT} allows less; raise it")
    held = [entry for entry in entries(keep.parents[1]) if not (replaces and entry.path == keep)]
    if limit is None:  # An entry above the usual limit competes only with others that are.
        held = [entry for entry in held if (entry.size > limit_in_force()) == (size > limit_in_force())]
    excess = sum(entry.size for entry in held) + size - limit_in_force()
    for entry in (entry for entry in held if entry.path != keep):
        if excess > 0:
            _log.info("Removing %s (%s) to keep the cache within %s", entry.name, format_size(entry.size), _LIMIT)
            remove(entry)
            excess -= entry.size


def _entry(folder: Path, name: Path) -> Entry:
    size, used, about = 0, 0.0, KINDS[name.parts[0]]
    for file in folder.rglob("*"):
        with contextlib.suppress(OSError):  # Another process may remove it meanwhile.
            status = file.stat()
            size, used = size + status.st_size * file.is_file(), max(used, status.st_mtime)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        about += f": {json.loads((folder / 'manifest.json').read_bytes())['about']}"
    return Entry(folder, name.as_posix(), size, used, about)
