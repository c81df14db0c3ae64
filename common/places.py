"""The paths that users give. Some may be a bucket's URL, and the others must be on this machine."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import UserError
from .storage import explained

if TYPE_CHECKING:
    from etils import epath

_BUCKET = "gs:/"  # All that `pathlib` leaves of gs://.


def is_url(path: str | os.PathLike[str]) -> bool:
    return "://" in str(path) or str(path).startswith(_BUCKET)


def expanded(name: str) -> Path:
    """`Path.expanduser` raises on a slip such as `~models/x`."""
    return Path(os.path.expanduser(name))


def local_path(name: str, flag: str, other: str | None = None) -> Path:
    """`Path` alone would take a URL for a folder called `gs:`. `other` is what else the flag takes."""
    if is_url(name):
        wanted = " or ".join(filter(None, ["a path on this machine", other]))
        raise UserError(f"{flag}={name} is a URL, but must be {wanted}; for a bucket, copy the files or mount it")
    return expanded(name)


def spare_inputs(output: str, flag: str, inputs: Iterable[str | None]) -> None:
    """Refuses an output that would replace one of the command's own inputs, under any of its names."""
    read = [expanded(name) for name in inputs if name]
    if os.path.isfile(path := expanded(output)) and any(os.path.isfile(one) and path.samefile(one) for one in read):
        raise UserError(f"{flag}={output} is a file that this command reads; give a new one")


def path_or_url(name: str) -> "epath.Path":
    """A bucket is listed afresh each time. gcsfs would keep a listing for ever, and miss a run's newer checkpoints."""
    from etils import epath
    from etils.epath.backend import fsspec_backend

    if name.startswith(_BUCKET):
        if not name.startswith("gs://"):
            raise UserError(f"{name} lacks a slash; write a bucket as gs://NAME, and in Python as text, not a Path")
        with explained(f"Cannot reach {name}", "check your Google Cloud credentials"):
            listings = fsspec_backend.fs(name).dircache
        listings.use_listings_cache = False
        listings.clear()
    try:
        return epath.Path(os.path.expanduser(name))
    except KeyError as error:  # Of the URL's scheme.
        raise UserError(
            f"{name} is a kind of URL that is not taken; give a path, a gs:// URL or, for what is on the hub, "
            "its id such as owner/name"
        ) from error
