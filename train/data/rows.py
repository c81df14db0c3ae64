"""A data file's row, and where to find it."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Row(NamedTuple):
    where: str  # Such as `chat.jsonl, line 3`.
    value: Any  # By column name, unless the row is bad.
    problem: str | None = None  # Why it could not be parsed, if the rows after it still can be.


def column_key(name: str) -> str:
    """Names match whatever their letter case and surrounding space."""
    return name.strip().casefold()


def listed(names: Iterable[str]) -> str:
    """For errors. A row of data may have been taken for names, so they are cut short."""
    return ", ".join(repr(name[:30]) for name in list(names)[:12]) or "none"
