"""Rows from CSV, with commas, semicolons, tabs or bars."""

import csv
import io
import itertools
import string
from collections.abc import Iterator

from ...paging.errors import UserError
from .layouts import find_layout, unknown_columns
from .options import DataOptions
from .rows import Row, column_key

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # For a file of one column, whose writer may have quoted any of them, or none.
_HEADER_WITHIN = 10  # Rows. A title, or Excel's `sep=;`, may come first.


def csv_rows(text: str, name: str, options: DataOptions) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    if not text.strip(f"{string.whitespace}\ufeff"):
        return
    delimiter, place, header = _find_header(text, name, options)
    keys = [column_key(cell) for cell in header]
    if twice := next((key for key in keys if key and keys.count(key) > 1), None):
        raise UserError(f"{name} has two columns named {twice!r}; rename one")
    for line, cells in itertools.islice(_records(text, name, delimiter), place + 1, None):
        where = f"{name}, line {line}"
        if len(cells) < len(header) or _filled(cells[len(header) :]):
            # Spreadsheets write every cell, so this is a delimiter or a line break in text without quotes.
            problem = f"the row has {len(cells)} cell(s) but the header has {len(header)}"
            yield Row(where, None, f"{problem}; put text that holds {delimiter!r} or a line break in double quotes")
        elif [column_key(cell) for cell in cells] != keys:  # Files that were joined repeat their header.
            yield Row(where, {key: cell for key, cell in zip(keys, cells, strict=False) if key})


def _find_header(text: str, name: str, options: DataOptions) -> tuple[str, int, list[str]]:
    """The delimiter, place and cells of the first row that names usable columns.

    Prose is full of commas, so `csv.Sniffer`, which counts them, guesses wrongly.
    """
    tables = {
        delimiter: [cells for _, cells in itertools.islice(_records(text, name, delimiter, False), _HEADER_WITHIN)]
        for delimiter in _DELIMITERS
    }
    candidates = [
        (delimiter, place, cells)
        for delimiter, rows in tables.items()
        for place, cells in enumerate(rows)
        if all(_filled(title) < max(2, _filled(cells)) for title in rows[:place])
    ]
    candidates.sort(key=lambda candidate: (candidate[1], -len(candidate[2])))
    for delimiter, place, cells in candidates:
        if find_layout({column_key(cell) for cell in cells}, options):
            return delimiter if len(cells) > 1 else _NO_DELIMITER, place, cells
    raise UserError(f"{name}, line 1: {unknown_columns(candidates[0][2], options)}")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _records(text: str, name: str, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each row that is not blank."""
    lines = (line.removeprefix("\ufeff") for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if _filled(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{name}, line {line}: the row is not valid CSV ({error}); close its quotes, and write " in a cell as ""'
        ) from error
