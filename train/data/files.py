"""Finds data files, and reads their rows whatever their format and encoding."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import IO

from etils import epath

from ...common.errors import UserError
from ...common.places import path_or_url
from ...common.storage import cause_of
from .csv_rows import csv_rows, is_table
from .findings import DataFindings
from .json_rows import json_rows
from .options import DataOptions
from .rows import Row
from .text import TextFile, decoded

_FORMATS = "JSON Lines, JSON, CSV, Parquet or text"
TEXT_SUFFIXES = ("txt", "text", "md", "markdown", "rst")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[\[{])')  # Prose may begin with a bracket too.
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)  # Data that was copied from a chat model's answer.


def read_rows(
    path: str, options: DataOptions, findings: DataFindings | None = None, is_first_reading: bool = False
) -> Iterator[Row]:
    """Those of each of `find_files`."""
    for file in find_files(path):
        yield from file_rows(file, str(file), options, findings or DataFindings(), is_first_reading)


def find_files(name: str) -> list[epath.Path]:
    """`name` is a file, a URL, or a pattern with `*`, whose files come in order of name."""
    path = path_or_url(name)
    with reading(name):
        if path.is_dir():
            raise UserError(f"{name} is a folder; give a file, or a quoted pattern such as '{path / 'train*'}'")
        files = [path] if path.exists() else sorted(path.parent.glob(path.name)) if "*" in path.name else []
    if not files:
        raise UserError(
            f"There is no file {name}; give a {_FORMATS} file, in a folder or a bucket, or a hub dataset's owner/name"
        )
    return files


def file_rows(
    file: epath.Path, name: str, options: DataOptions, findings: DataFindings, is_first_reading: bool
) -> Iterator[Row]:
    with unzipped(file, name) as stream:
        yield from parse_rows(stream, name, options, findings, is_first_reading)


@contextlib.contextmanager
def unzipped(file: epath.Path, name: str) -> Iterator[IO[bytes]]:
    with reading(name), file.open("rb") as opened:
        stream = opened if opened.seekable() else io.BytesIO(opened.read())  # A pipe.
        is_zipped = _start(stream).startswith(b"\x1f\x8b")
        yield gzip.GzipFile(fileobj=stream, mode="rb") if is_zipped else stream  # pyright: ignore[reportReturnType]


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{name} is truncated or damaged ({error}); copy it again") from error
    except Exception as error:  # Each file system has its own types.
        raise UserError(f"Cannot read {name} ({cause_of(error)}); check the path and your access to it") from error


def _start(stream: IO[bytes]) -> bytes:
    start = stream.read(32)
    stream.seek(0)
    return start


def parse_rows(
    stream: IO[bytes], name: str, options: DataOptions, findings: DataFindings, is_first: bool = False
) -> Iterator[Row]:
    start, suffix = _start(stream), name.lower().removesuffix(".gz").rpartition(".")[2]
    if start.startswith(b"PAR1"):
        from .parquet_rows import parquet_rows  # pyarrow is slow to import.

        return parquet_rows(stream, name, reads_json=not is_first)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{name} is a workbook or a zip archive; save its data as {_FORMATS}")
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer; fetch the data with `git lfs pull`")
    if suffix in ("parquet", "arrow"):
        raise UserError(f"{name} is not a Parquet file; save its data as {_FORMATS}")
    text = as_written = TextFile(decoded(stream, name, options.data_encoding))
    if text.head.startswith("```"):
        whole = "".join(text.pieces())
        as_written, text = TextFile([whole]), TextFile([fenced[1] if (fenced := _FENCED.fullmatch(whole)) else whole])
    head = text.head
    if suffix in TEXT_SUFFIXES and head.strip() and not _JSON_START.match(head) and not is_table(head, options):
        return iter([Row(name, {options.text_column or "text": "".join(as_written.pieces())})])
    if suffix in ("json", "jsonl", "ndjson") or head.lstrip()[:1] in ("{", "["):
        return json_rows(text.pieces(), name, options, findings)
    return csv_rows(text, name, options, findings, is_first)
