"""Rows from CSV, with commas, semicolons, tabs or bars."""

import csv
import io
import itertools
import re
import string
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...common.errors import UserError
from .cells import with_messages
from .findings import DataFindings
from .layouts import RowLayout, find_layout, unknown_columns
from .options import DataOptions
from .rows import Row, column_key
from .text import TextFile

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # For a file of one column, whose writer may have quoted any of them, or none.
_HEADER_WITHIN = 10  # Rows. A title, or Excel's `sep=;`, may come first.
_MARKDOWN_RULE = re.compile(r"(?=.*\|)(?=.*-)[-:|\s]+")  # Under the header.
COLUMN_NAME = re.compile(r"[\w-]*( [\w-]+)?")


class _CsvRecord(NamedTuple):
    line: int  # Its first.
    cells: list[str]  # Without the spaces after a delimiter, so that `a, "b, c"` has two.
    source: list[str]  # Its lines.


class _Header(NamedTuple):
    delimiter: str
    above: list[_CsvRecord]
    record: _CsvRecord


def csv_rows(
    file: TextFile, name: str, options: DataOptions, findings: DataFindings, is_first_reading: bool
) -> Iterator[Row]:
    text = file.head
    if not text.strip(f"{string.whitespace}\ufeff"):
        return
    header = _find_header(text, options)
    if header is None:
        raise UserError(f"{name}, line 1: {unknown_columns(_candidates(text)[0].record.cells, options)}")
    names = [column_key(cell) for cell in header.record.cells]
    if twice := next((key for key in names if key and names.count(key) > 1), None):
        raise UserError(f"{name} has two columns named {twice!r}; rename one")
    if any(not record.source[0].startswith("sep=") for record in header.above):
        findings.not_read("file", [f"what is above the header on line {header.record.line} of {name}"])
    keys = [key or f"column {number}" for number, key in enumerate(names, 1)]
    delimiter = header.delimiter if len(keys) > 1 else _NO_DELIMITER
    if not is_first_reading and _is_markdown(text, header):
        records, is_exact = _markdown_records(file.lines(), header.record.line + 1), [False] * len(keys)
    else:
        records = itertools.islice(_records(file.lines(), name, delimiter), len(header.above) + 1, None)
        # A file that has `prompt, completion` for its header has such spaces in its rows too.
        is_exact = [not is_first_reading and not cell.startswith(" ") for cell in _exact(header.record, delimiter)]
    layout = None if is_first_reading or options.raw else find_layout(keys, options)
    for record in records:
        where, cells = f"{name}, line {record.line}", record.cells
        if len(cells) < len(keys) or _filled(cells[len(keys) :]):
            # Spreadsheets write every cell, so this is a delimiter or a line break in text without quotes.
            problem = f"the row has {len(cells)} cell(s) but the header has {len(keys)}"
            yield Row(where, None, f"{problem}; put text that holds {delimiter!r} or a line break in double quotes")
        elif [column_key(cell) for cell in cells] != names:  # Files that were joined repeat their header.
            columns = zip(keys, cells, _exact(record, delimiter), is_exact, strict=False)
            yield _row(where, {key: exact if keep else cell for key, cell, exact, keep in columns}, layout)


def _row(where: str, cells: dict[str, str], layout: RowLayout | None) -> Row:
    try:
        return Row(where, with_messages(cells, layout) if layout else cells)
    except UserError as error:
        return Row(where, None, str(error))


def _is_markdown(text: str, header: _Header) -> bool:
    below = next(itertools.islice(io.StringIO(text), header.record.line, None), "")
    return bool(_MARKDOWN_RULE.fullmatch(below))


def _markdown_records(lines: Iterable[str], rule: int) -> Iterator[_CsvRecord]:
    """Those after the line `rule`. Quotes mean nothing there, and a backslash keeps a bar."""
    for number, line in itertools.islice(enumerate(lines, 1), rule, None):
        if _filled(cells := [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)]):
            yield _CsvRecord(number, cells, [line])


def is_table(text: str, options: DataOptions) -> bool:
    """Whether a file that may be prose has a usable header, or short names above rows that are just as wide."""
    if options.messages_column or options.prompt_column or options.completion_column or _find_header(text, options):
        return True
    for delimiter in _DELIMITERS:
        rows = [record.cells for record in _first_records(text, delimiter)]
        is_even = len(rows) > 1 and len(rows[0]) > 1 and all(len(cells) == len(rows[0]) for cells in rows)
        if is_even and all(COLUMN_NAME.fullmatch(cell.strip()) for cell in rows[0]):
            return True
    return False


def _find_header(text: str, options: DataOptions) -> _Header | None:
    """The first row that names usable columns. Prose is full of commas, so `csv.Sniffer` guesses wrongly.

    Under rows as wide as itself, one word such as `text` may well be data, unless an empty row sets it apart.
    """
    usable = [
        (header, layout)
        for header in _candidates(text)
        if (layout := find_layout({column_key(cell) for cell in header.record.cells}, options))
    ]
    for header, _ in usable:
        if all(_filled(title.cells) < max(2, _filled(header.record.cells)) for title in header.above):
            return header
    return next((header for header, layout in usable if layout.prompt or layout.chosen or _follows_gap(header)), None)


def _follows_gap(header: _Header) -> bool:
    title = header.above[-1]
    return len(header.record.cells) > 1 and header.record.line > title.line + len(title.source)


def _candidates(text: str) -> list[_Header]:
    """From the top, and the widest first."""
    tables = {delimiter: _first_records(text, delimiter) for delimiter in _DELIMITERS}
    headers = [
        _Header(delimiter, records[:place], record)
        for delimiter, records in tables.items()
        for place, record in enumerate(records)
    ]
    return sorted(headers, key=lambda header: (len(header.above), -len(header.record.cells)))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _exact(record: _CsvRecord, delimiter: str) -> list[str]:
    """Its cells with the spaces that begin them, where those do not stand before a quote."""
    cells = next(csv.reader(record.source, delimiter=delimiter))
    if len(cells) != len(record.cells):
        return record.cells
    return [exact if exact.lstrip(" ") == cell else cell for exact, cell in zip(cells, record.cells, strict=True)]


def _first_records(text: str, delimiter: str) -> list[_CsvRecord]:
    return list(itertools.islice(_records(io.StringIO(text), "", delimiter, strict=False), _HEADER_WITHIN))


def _records(text: Iterable[str], name: str, delimiter: str, strict: bool = True) -> Iterator[_CsvRecord]:
    """Each row that is not blank."""
    csv.field_size_limit(2**31 - 1)
    lines, sources = itertools.tee(line.removeprefix("\ufeff") for line in text)
    reader = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            source = list(itertools.islice(sources, reader.line_num + 1 - line))
            if _filled(cells):
                yield _CsvRecord(line, cells, source)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{name}, line {line}: the row is not valid CSV ({error}); close its quotes, and write " in a cell as ""'
        ) from error
