"""Where to keep what can be made again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Holds compiled programs, quantised experts and the compilers of other platforms. It is safe to delete."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("PAGEDMOE_CACHE") or home / "pagedmoe").expanduser()
