"""Rows from Parquet."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from ...common.errors import UserError
from .rows import Row


def parquet_rows(stream: IO[bytes], name: str, reads_json: bool) -> Iterator[Row]:
    """With `reads_json`, a value of Parquet's JSON type inside a list or an object is what it holds, not its text."""
    numbers = itertools.count(1)
    try:
        for batch in pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(1024):
            for cells in zip(*map(_values, batch.columns), strict=True):
                row = {
                    field.name: cell if isinstance(cell, str) else _plain(cell, field.type, reads_json)
                    for field, cell in zip(batch.schema, cells, strict=True)
                    if cell is not None
                }
                yield Row(f"{name}, row {next(numbers)}", row)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{name} is truncated or damaged ({error}); copy it again") from error


def _values(column: pyarrow.Array) -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):  # Python's times hold neither nanoseconds nor years past 9999.
        return column.cast(_times_as_text(column.type)).to_pylist()


def _times_as_text(kind: pyarrow.DataType) -> pyarrow.DataType:
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_times_as_text(field.type)) for field in kind])
    if pyarrow.types.is_map(kind):
        return pyarrow.map_(_times_as_text(kind.key_type), _times_as_text(kind.item_type))
    if pyarrow.types.is_nested(kind):
        return pyarrow.large_list(_times_as_text(kind.value_type))
    return pyarrow.string() if pyarrow.types.is_temporal(kind) else kind


def _plain(value: Any, kind: pyarrow.DataType, reads_json: bool) -> Any:
    """Parquet gives each object the keys of all the others, so one tool's call would get another's arguments."""
    if isinstance(value, dict):
        fields = {field.name: field.type for field in getattr(kind, "storage_type", kind)}
        return {key: _plain(item, fields[key], reads_json) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type, reads_json) for item in value]
    if reads_json and isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
