"""Rows from JSON and JSON Lines. People mix the two names up, so one reader takes both."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ...paging.errors import UserError
from .layouts import find_layout
from .options import DataOptions
from .rows import Row, column_key

_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte-order marks.


def json_rows(text: str, name: str, options: DataOptions) -> Iterator[Row]:
    """The file is a series of rows or of arrays of rows, or one object that holds such an array."""
    reader, is_first = _Reader(text, name), True
    while reader.peek():
        if reader.peek() == "[":
            yield from _array_rows(reader)
        else:
            row = reader.row()
            key = _wrapping_key(row.value, options) if is_first and not reader.peek() else None
            yield from [row] if key is None else _array_rows(_Reader(text, name).enter(key))
        is_first = False


def _array_rows(reader: "_Reader") -> Iterator[Row]:
    """An array of messages is one conversation."""
    rows = reader.array()
    for first in itertools.islice(rows, 1):
        keys = set(map(column_key, first.value)) if isinstance(first.value, dict) else set()
        is_message = keys >= {"role", "content"} or keys >= {"from", "value"}
        yield Row(first.where, [first.value, *(row.value for row in rows)]) if is_message else first
    yield from rows


def _wrapping_key(value: Any, options: DataOptions) -> str | None:
    """As `data` in {"version": 1, "data": [...]}."""
    if not isinstance(value, dict) or find_layout(set(map(column_key, value)), options):
        return None
    keys = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return keys[0] if len(keys) == 1 else None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key {max(names, key=names.count)!r} appears twice")
    return values


class _Reader:
    """`json` parses each row. This steps over what lies between them, and counts lines."""

    def __init__(self, text: str, name: str) -> None:
        self._text, self._name = text, name
        self._position, self._line = 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)

    def peek(self) -> str:
        """The next character that is not space, or none at the end."""
        if space := _SPACE.match(self._text, self._position):
            self._move(space.end())
        return self._text[self._position : self._position + 1]

    def enter(self, key: str) -> "_Reader":
        """Moves to a value of the object that comes next."""
        self.expect("{")
        while self.row().value != key:
            self.expect(":")
            self.row()
            self.expect(",")
        self.expect(":")
        return self

    def expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            seen = repr(found) if found else "the end of the file"
            raise UserError(f"{self._where()}: expected {character!r} but found {seen}; repair the JSON")
        self._move(self._position + 1)

    def array(self) -> Iterator[Row]:
        self.expect("[")
        while self.peek() not in ("]", ""):
            row = self.row()
            if row.problem:  # In an array, nothing says where the next row begins.
                raise UserError(f"{row.where}: {row.problem}")
            yield row
            if self.peek() not in ("]", ""):
                self.expect(",")
        self.expect("]")

    def row(self) -> Row:
        self.peek()
        where, start = self._where(), self._position
        try:
            value, end = self._decoder.raw_decode(self._text, start)
        except (ValueError, RecursionError) as error:
            end = self._text.find("\n", start)
            self._move(len(self._text) if end < 0 else end)
            cause = str(error).partition(" (char")[0]
            return Row(where, None, f"the row is not valid JSON ({cause}); repair it")
        self._move(end)
        return Row(where, value)

    def _move(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _where(self) -> str:
        return f"{self._name}, line {self._line}"
