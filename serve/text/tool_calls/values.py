"""Values as models write them: JSON, or something between JSON, Python and their own notation."""

import json
import re
from collections.abc import Callable
from typing import Any

JSON = json.JSONDecoder(strict=False)  # Models leave raw newlines in strings.

_SPACE = re.compile(r"\s*")
_BARE_KEY = re.compile(r"[^:=,{}\[\]]+")
_SINGLE_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*)'", re.DOTALL)
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)
_STRING_OR_BRACE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)
_PYTHON_WORDS = {"None": None, "True": True, "False": False}


def after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def object_end(text: str, start: int) -> int | None:
    """Of the JSON object that begins at `start` and is valid so far. None if it has not ended."""
    depth = 0
    for sign in _STRING_OR_BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(text[sign.start()], 0)
        if not depth:
            return sign.end()
    return None


class LooseReader:
    """Reads JSON, and also bare keys, `=` for `:`, single quotes, a last comma, and Python's three constants.

    Each method returns a value and where it ends, or raises `ValueError`. Text between two of `quote` is a string.
    """

    def __init__(self, text: str, quote: str | None = None) -> None:
        self._text = text
        self._quote = quote

    def value(self, start: int) -> tuple[Any, int]:
        text, start = self._text, after_space(self._text, start)
        if self._quote and text.startswith(self._quote, start):
            end = text.index(self._quote, start + len(self._quote))
            return text[start + len(self._quote) : end], end + len(self._quote)
        if quoted := _SINGLE_QUOTED.match(text, start):
            escaped = _ESCAPE_OR_QUOTE.sub(lambda sign: {"\\'": "'", '"': '\\"'}.get(sign[0], sign[0]), quoted[1])
            return JSON.decode(f'"{escaped}"'), quoted.end()
        if text.startswith("[", start):
            return self._items(start + 1, "]", self.value)
        if text.startswith("{", start):
            pairs, end = self._items(start + 1, "}", self._pair)
            return dict(pairs), end
        for word, value in _PYTHON_WORDS.items():
            if text.startswith(word, start):
                return value, start + len(word)
        return JSON.raw_decode(text, start)

    def _pair(self, start: int) -> tuple[Any, int]:
        if self._text.startswith((self._quote or '"', '"', "'"), start):
            key, end = self.value(start)
        elif bare := _BARE_KEY.match(self._text, start):
            key, end = bare[0].strip(), bare.end()
        else:
            raise ValueError("no key")
        value, end = self.value(self._past(end, ":", "="))
        return (key, value), end

    def _items(self, start: int, closer: str, item: Callable[[int], tuple[Any, int]]) -> tuple[list[Any], int]:
        items, position = [], after_space(self._text, start)
        while not self._text.startswith(closer, position):
            value, end = item(position)
            items.append(value)
            position = after_space(self._text, end)
            if not self._text.startswith(closer, position):
                position = self._past(position, ",")
        return items, position + 1

    def _past(self, position: int, *signs: str) -> int:
        position = after_space(self._text, position)
        if not self._text.startswith(signs, position):
            raise ValueError(f"no {signs[0]}")
        return after_space(self._text, position + 1)
