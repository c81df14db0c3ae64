"""Tables and answers on stdout, in which what users and models wrote is only ever text."""

import re
import shutil
import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED_WIDTH = 1000


def width() -> int:
    """Outside a terminal, nothing is wrapped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED_WIDTH


def plain(text: str) -> str:
    """Without the control characters that would drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def shown(text: str) -> str:
    """A model's text, which only a pipe or a file gets exactly as it is."""
    return "\t".join(map(plain, text.replace("\r", "").split("\t"))) if sys.stdout.isatty() else text


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    """The columns after the first `text_columns` hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(Text(plain(name)), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    Console(width=width()).print(table)
