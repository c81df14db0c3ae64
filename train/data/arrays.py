"""Arrays that stand in for millions of small Python objects."""

import dataclasses
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged(Sequence[list[int]]):
    """Lists of numbers, end to end."""

    values: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        return self.values[self.ends[index - 1] if index else 0 : self.ends[index]].tolist()


class OnDisk:
    """A file of numbers that is read a slice at a time. Unlike a mapped one, it never counts as the process's memory.

    It stays readable if the cache removes the file.
    """

    def __init__(self, path: Path, dtype: type) -> None:
        self._file, self._dtype = os.open(path, os.O_RDONLY), np.dtype(dtype)
        weakref.finalize(self, os.close, self._file)

    def __getitem__(self, part: slice) -> np.ndarray:
        size = self._dtype.itemsize
        return np.frombuffer(os.pread(self._file, (part.stop - part.start) * size, part.start * size), self._dtype)
