"""Rows from JSON and JSON Lines. People mix the two names up, so one reader takes both."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ...common.errors import UserError
from .findings import DataFindings
from .layouts import RowLayout, find_layout
from .messages import is_message
from .options import DataOptions
from .rows import Row, column_key

_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte-order marks.
_LONGEST_NUMBER, _MOST_COLUMNS = 64, 2**20


def json_rows(text: Iterable[str], name: str, options: DataOptions, findings: DataFindings) -> Iterator[Row]:
    """The file is a series of rows or of arrays of rows, or one object that holds such an array or a table."""
    reader, is_first = _JsonCursor(text, name), True
    while reader.peek():
        if reader.peek() == "[":
            yield from _array_rows(reader)
        else:
            row = reader.row()
            is_all = is_first and not reader.peek() and isinstance(row.value, dict)
            if is_all and (table := _table(row.value, options)) is not None:
                yield from (Row(f"{name}, row {number}", value) for number, value in enumerate(table, 1))
            elif is_all and (key := _wrapping_key(row.value, options)) is not None:
                findings.not_read("file", (f"{other[:60]!r} in {name}" for other in row.value if other != key))
                yield from _array_rows(reader.again().enter(key))
            else:
                yield row
        is_first = False


def _table(value: dict[str, Any], options: DataOptions) -> list[Any] | None:
    """The rows of an object that is a whole table: pandas's `columns`, `index` and `split`, or a list for a column."""
    parts = list(value.values())
    layout = find_layout(set(map(column_key, value)), options)
    if _are(dict, parts) and layout:
        indices = dict.fromkeys(index for column in parts for index in column)
        rows = [{key: column.get(index) for key, column in value.items()} for index in indices]
        return rows if all(index.isdigit() for index in indices) else None
    if _are(dict, parts):
        return parts if find_layout(set(map(column_key, parts[0])), options) else None
    if not _are(list, parts):
        return None
    if value.keys() - {"index"} == {"columns", "data"} and _are(list, value["data"]):
        names, rows = value["columns"], value["data"]
    elif layout and len(set(map(len, parts))) == 1 and not _is_conversation(value, layout):
        names, rows = list(value), list(zip(*parts, strict=True))
    else:
        return None
    fits = all(len(cells) == len(names) for cells in rows)
    return [dict(zip(map(str, names), cells, strict=True)) for cells in rows] if fits else None


def _is_conversation(value: dict[str, list[Any]], layout: RowLayout) -> bool:
    """Whether the lists hold messages, as objects or as JSON text, and so make one row."""
    items = (item for key, items in value.items() if column_key(key) in layout for item in items)
    return any(isinstance(item, dict) or (str(item).startswith("{") and '"role"' in item) for item in items)


def _are(kind: Any, values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)


def _array_rows(reader: "_JsonCursor") -> Iterator[Row]:
    """An array of messages is one conversation."""
    rows = reader.array()
    for first in itertools.islice(rows, 1):
        yield Row(first.where, [first.value, *(row.value for row in rows)]) if is_message(first.value) else first
    yield from rows


def _wrapping_key(value: dict[str, Any], options: DataOptions) -> str | None:
    """As `data` in {"version": 1, "data": [...]}."""
    if find_layout(set(map(column_key, value)), options):
        return None
    keys = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return keys[0] if len(keys) == 1 else None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key {max(names, key=names.count)!r} appears twice")
    return values


class _Uncounted(str):
    """For each error, `json` counts the lines from the start of the text. With many bad rows, that is quadratic."""

    def count(self, *arguments: Any) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        return 0


class _JsonCursor:
    """`json` parses each row. This steps over what lies between them, and counts lines."""

    def __init__(self, pieces: Iterable[str], name: str, line: int = 1) -> None:
        self._pieces, self._name = iter(pieces), name
        self._text, self._position, self._line = "", 0, line
        self._last = "", 0, line  # The text, position and line at which the last row began.
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)

    def peek(self) -> str:
        """The next character that is not space, or none at the end."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._move(space.end())
            if self._position < len(self._text) or not self._read_on():
                return self._text[self._position : self._position + 1]

    def again(self) -> "_JsonCursor":
        """A cursor over the last row."""
        text, position, line = self._last
        return _JsonCursor([text[position:]], self._name, line)

    def enter(self, key: str) -> "_JsonCursor":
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
        where = self._where()
        value, end, error = self._decode()
        # No string or number holds a line feed. Without one after it, the row may only have been cut short.
        while (error or end > len(self._text) - _LONGEST_NUMBER) and self._text.find("\n", end) < 0 and self._read_on():
            value, end, error = self._decode()
        self._last = self._text, self._position, self._line
        if error is None:
            self._move(end)
            return Row(where, value)
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg}: line {self._line + self._lines_to(error.pos)} column {error.colno}"
        end = self._text.find("\n", self._position)
        self._move(len(self._text) if end < 0 else end)
        return Row(where, None, f"the row is not valid JSON ({cause}); repair it")

    def _decode(self) -> tuple[Any, int, Exception | None]:
        """The next value and its end, or where the error is."""
        try:
            return *self._decoder.raw_decode(self._text, self._position), None
        except (ValueError, RecursionError) as error:
            return None, getattr(error, "pos", self._position), error

    def _read_on(self) -> bool:
        """At least doubles what is ahead, so that a long row is parsed only a few times. False at the end."""
        ahead, pieces, size = len(self._text) - self._position, [], 0
        for piece in self._pieces:
            pieces.append(piece)
            if (size := size + len(piece)) > ahead:
                break
        if size:  # Some of the line stays, for the column of an error.
            first = max(self._text.rfind("\n", 0, self._position) + 1, self._position - _MOST_COLUMNS)
            self._text, self._position = _Uncounted("".join([self._text[first:], *pieces])), self._position - first
        return size > 0

    def _move(self, position: int) -> None:
        self._line += self._lines_to(position)
        self._position = position

    def _lines_to(self, position: int) -> int:
        return str.count(self._text, "\n", self._position, position)

    def _where(self) -> str:
        return f"{self._name}, line {self._line}"
