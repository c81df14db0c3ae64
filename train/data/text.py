"""A file's text, a piece at a time, so that a file need not fit in memory."""

import codecs
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import IO

from ...common.errors import UserError

PIECE_BYTES, HEAD_CHARACTERS = 2**20, 2**18


class TextFile:
    """Its text can be read once.

    Attributes:
      head: Its start, which is enough to tell its format by.
    """

    def __init__(self, pieces: Iterable[str]) -> None:
        self._rest, self.head = iter(pieces), ""
        for piece in self._rest:
            self.head += piece
            if len(self.head.lstrip()) >= HEAD_CHARACTERS:
                break

    def pieces(self) -> Iterator[str]:
        return itertools.chain([self.head], self._rest)

    def lines(self) -> Iterator[str]:
        begun: list[str] = []
        for piece in self.pieces():
            ended, newline, rest = piece.rpartition("\n")
            if newline:
                yield from io.StringIO("".join([*begun, ended, newline]))
                begun = []
            begun.append(rest)
        yield from io.StringIO("".join(begun))


def decoded(stream: IO[bytes], name: str, encoding: str | None) -> Iterator[str]:
    """With every line end as a line feed, inside quoted cells too. A byte-order mark overrules `encoding`."""
    content, lines, held = stream.read(PIECE_BYTES), 0, ""
    marked = json.detect_encoding(content)
    decoder = codecs.getincrementaldecoder(encoding if encoding and marked == "utf-8" else marked)()
    while True:
        try:
            text = held + decoder.decode(content, final=not content)
        except UnicodeDecodeError as error:
            tried = encoding if encoding and not error.encoding.startswith("utf") else error.encoding
            line = lines + error.object[: error.start].decode(tried, "replace").count("\n") + 1
            raise UserError(
                f"{name}, line {line}: the text is not {tried.upper()}; save it as UTF-8, "
                "or name its encoding, such as --data_encoding=cp1252 for a CSV file from Excel"
            ) from error
        ready = text.rstrip("\r") if content else text  # The line feed may come with the next piece.
        lines, held = lines + ready.count("\n"), text[len(ready) :]
        yield ready.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        if not content:
            return
        content = stream.read(PIECE_BYTES)
