"""Rows from JSON and JSON Lines. People mix the two names up, so one reader takes both."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ...paging.errors import UserError
from .rows import Row

_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte-order marks.
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|examples|items|records|train|test|validation)"\s*:\s*(?=\[)', re.IGNORECASE)
_CONVERSATION = re.compile(r'\[\s*\{\s*"(?:role|from|content|value)"', re.IGNORECASE)


def json_rows(text: str, name: str) -> Iterator[Row]:
    """The file is a series of rows, of arrays of rows, or of objects that hold such an array under one key."""
    reader = _Reader(text, name)
    while reader.peek():
        if reader.take(_WRAPPER):
            yield from reader.array()
            reader.expect("}")
        elif reader.peek() == "[" and not reader.sees(_CONVERSATION):
            yield from reader.array()
        else:
            yield reader.row()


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
        self.take(_SPACE)
        return self._text[self._position : self._position + 1]

    def sees(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self._text, self._position)

    def take(self, pattern: re.Pattern[str]) -> bool:
        if match := self.sees(pattern):
            self._move(match.end())
        return match is not None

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
