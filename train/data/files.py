"""Finds data files, and reads their rows whatever their format and encoding."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator

from etils import epath

from ...common.errors import UserError
from ...common.files import text_of
from .csv_rows import csv_rows, is_table
from .findings import DataFindings
from .json_rows import json_rows
from .options import DataOptions
from .rows import Row

_FORMATS = "JSON Lines, JSON, CSV, Parquet or text"
_TEXT_SUFFIXES = ("txt", "text", "md", "markdown", "rst")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[\[{])')  # Prose may begin with a bracket too.
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)  # Data that was copied from a chat model's answer.


def read_rows(
    path: str, options: DataOptions, findings: DataFindings | None = None, is_first_reading: bool = False
) -> Iterator[Row]:
    """`path` is a file, a URL, or a pattern with `*`, whose files are read in order of name."""
    for name, content in _contents(path):
        yield from _parse(content, name, options, findings or DataFindings(), is_first_reading)


def _contents(name: str) -> Iterator[tuple[str, bytes]]:
    path = epath.Path(os.path.expanduser(name))
    try:
        if path.is_dir():
            raise UserError(f"{name} is a folder; give a file, or a quoted pattern such as '{path / 'train*'}'")
        files = [path] if path.exists() else sorted(path.parent.glob(path.name)) if "*" in path.name else []
        if not files:
            raise UserError(f"There is no file {name}; give a {_FORMATS} file, in a folder or a bucket")
        for file in files:
            yield str(file), file.read_bytes()
    except UserError:
        raise
    except Exception as error:  # Each file system has its own types.
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"Cannot read {name} ({cause}); check the path and your access to it") from error


def _parse(content: bytes, name: str, options: DataOptions, findings: DataFindings, is_first: bool) -> Iterator[Row]:
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{name} is truncated or damaged ({error}); copy it again") from error
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    if content.startswith(b"PAR1"):
        from .parquet_rows import parquet_rows  # pyarrow is slow to import.

        return parquet_rows(content, name, reads_json=not is_first)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{name} is a workbook or a zip archive; save its data as {_FORMATS}")
    if content.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer; fetch the data with `git lfs pull`")
    if suffix in ("parquet", "arrow"):
        raise UserError(f"{name} is not a Parquet file; save its data as {_FORMATS}")
    whole = _decode(content, name, options.data_encoding)
    text = fenced[1] if (fenced := _FENCED.fullmatch(whole)) else whole
    if suffix in _TEXT_SUFFIXES and text.strip() and not _JSON_START.match(text) and not is_table(text, options):
        return iter([Row(name, {options.text_column or "text": whole})])
    if suffix in ("json", "jsonl", "ndjson") or text.lstrip()[:1] in ("{", "["):
        return json_rows(text, name, options, findings)
    return csv_rows(text, name, options, findings, keeps_indentation=not is_first)


def _decode(content: bytes, name: str, encoding: str | None) -> str:
    """With every line end as a line feed, inside quoted cells too."""
    try:
        text = text_of(content, encoding)
    except UnicodeDecodeError as error:
        tried = encoding if encoding and not error.encoding.startswith("utf") else error.encoding
        line = error.object[: error.start].decode(tried, "replace").count("\n") + 1
        raise UserError(
            f"{name}, line {line}: the text is not {tried.upper()}; save it as UTF-8, "
            "or name its encoding, such as --data_encoding=cp1252 for a CSV file from Excel"
        ) from error
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
