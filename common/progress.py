"""How long work reports its progress. Only `cli` shows it."""

from collections.abc import Callable

# Called with a stage's name, its work done so far, and its total.
type Progress = Callable[[str, int, int], None]


def no_progress(stage: str, done: int, total: int) -> None:
    """The `Progress` of a caller that shows none."""
