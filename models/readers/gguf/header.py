"""The metadata and the list of tensors at the start of one GGUF file."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from ....common.errors import UserError

_ARRAY, _STRING = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING
_TYPE_NAMES = {int(kind): kind.name for kind in gguf.GGMLQuantizationType}
_LENGTH = struct.Struct("<Q")


class FileHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[tuple[str, str, list[int], int]]  # A name, a type, a shape in NumPy's order, and a place in the file.


def read_header(path: Path, origin: object) -> FileHeader:
    """`path` need only hold the start of the file. If the header goes on beyond it, this raises `EOFError`."""
    try:
        reader = _HeaderReader(path)
        metadata = {name: _value(field) for name, field in reader.fields.items()}
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise UserError(
            f"{origin} is not a GGUF file of version 2 or 3, or is damaged ({error}); download it again"
        ) from error
    return FileHeader(metadata, reader.listed)


def _value(field: gguf.ReaderField) -> Any:
    """A float is given as the shortest decimal that rounds to it, which is what the model's config said."""
    return float(str(field.parts[-1][0])) if field.types == [gguf.GGUFValueType.FLOAT32] else field.contents()


class _HeaderReader(gguf.GGUFReader):
    """The library's reader wants the whole file, and makes two arrays for each token, which takes many seconds."""

    def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> np.ndarray:
        if self.byte_order == "S":
            raise ValueError("it is big-endian")
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != _ARRAY or (kind := gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])) == _ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == _STRING:
            items, end = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [_ARRAY]

    def _strings(self, offset: int, count: int) -> tuple[np.ndarray, int]:
        data, strings = self.data.data, []
        for _ in range(count):
            start = offset + 8
            if start > len(data) or (offset := start + _LENGTH.unpack_from(data, offset)[0]) > len(data):
                raise EOFError
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return np.array(strings, object), offset

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.listed = []
        for field in fields:
            shape, (kind,), (offset,) = (part.tolist() for part in field.parts[3:])
            self.listed.append(
                (field.name, _TYPE_NAMES.get(kind, f"type {kind}"), shape[::-1], int(start_offs) + offset)
            )
