"""Progress bars on stderr."""

from typing import Any

from tqdm import tqdm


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
