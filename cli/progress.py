"""Progress bars on stderr."""

import logging
import sys
from typing import Any

from tqdm import tqdm

from ..common.progress import Progress

_log = logging.getLogger(__name__)


class ProgressBars:
    """A `Progress` that shows one bar for each stage, if stderr is a terminal."""

    def __init__(self) -> None:
        self._bar: Any = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if self._bar is None:
            layout = "{desc}: {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"
            self._bar = tqdm(desc=stage, total=total, bar_format=layout, leave=False, disable=None)
        self._bar.update(done - self._bar.n)
        if done >= total:
            self._bar.close()
            self._bar = None


def stage_progress() -> Progress:
    """A server's stderr is often a log file, which gets a line for each quarter of a stage instead of a bar."""
    logged: set[tuple[str, int]] = set()

    def log(stage: str, done: int, total: int) -> None:
        if (quarter := (stage, 4 * done // max(total, 1))) not in logged:
            logged.add(quarter)
            _log.info("%s: %d%%", stage, 100 * done // max(total, 1))

    return ProgressBars() if sys.stderr.isatty() else log
