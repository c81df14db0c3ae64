"""What every kind of file offers: its parameters by our names, as rows that are read when they are asked for."""

import abc
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...common.errors import UserError
from ...kernels.formats.coded import Encoded, Encoding
from ..architecture import Architecture, MatrixKey, MoeSpec, NgramSpec
from ..hf.tensor_files import TensorFiles

type Rows = Encoded | np.ndarray
type Shape = tuple[int, ...]

# Only a drafting layer has this matrix. Such a layer may be left unread, and has copies of the embedding and the head.
_PREDICTS_AHEAD = re.compile(r"(.*\b(?:layers|blk)\.\d+\.)(?:nextn\.)?eh_proj\.")


class Stored(NamedTuple):
    """A parameter. The rows of a stack of matrices are numbered through, and one read stays within one matrix."""

    name: str  # Of its tensor, or of the one with its codes.
    shape: Shape  # In weights, however they are packed.
    encoding: Encoding | None
    reader: Callable[[slice], Rows]  # Any thread may call it.
    first: int = 0  # The reader's number for the first row.

    def read(self, rows: slice = slice(None)) -> Rows:
        start, stop, _ = rows.indices(self.shape[0])
        return self.reader(slice(self.first + start, self.first + stop))

    def read_plain(self, rows: slice = slice(None)) -> np.ndarray:
        values = self.read(rows)
        assert isinstance(values, np.ndarray), f"{self.name} is quantised"
        return values

    def part(self, first: int, count: int) -> "Stored":
        return self._replace(shape=(count, *self.shape[1:][-1:]), first=self.first + first)

    def unstacked(self, parts: int = 1) -> list[list["Stored"]]:
        """Each matrix of a stack, cut into equal parts."""
        count, rows = self.shape[0], self.shape[1] // parts
        return [[self.part((index * parts + part) * rows, rows) for part in range(parts)] for index in range(count)]

    def taken(self, count: int, sources: Callable[[np.ndarray], np.ndarray]) -> "Stored":
        """`count` rows, of which those at some places are this one's rows `sources(places)`."""

        def read(rows: slice) -> Rows:
            order = sources(np.arange(rows.start, rows.stop))
            values, order = self.read(slice(order.min(), order.max() + 1)), order - order.min()
            if isinstance(values, Encoded):
                return Encoded(values.encoding, values.codes[order], tuple(each[order] for each in values.factors))
            return values[order]

        return Stored(self.name, (count, *self.shape[1:]), self.encoding, read)

    def with_inputs_from(self, places: np.ndarray, size: int) -> "Stored":
        """A matrix whose run i of `size` inputs is this one's run `places[i]`."""
        encoding = self.encoding and self.encoding.cut(size)

        def read(rows: slice) -> Rows:
            if isinstance(values := self.read(rows), np.ndarray):
                return values.reshape(len(values), -1, size)[:, places].reshape(values.shape)
            runs = [values.part(place * size, len(values.codes), size) for place in places.tolist()]
            factors = zip(*(run.factors for run in runs), strict=True)
            return Encoded(runs[0].encoding, np.hstack([run.codes for run in runs]), tuple(map(np.hstack, factors)))

        return Stored(self.name, self.shape, encoding, read)

    def viewed(self, shape: Shape, view: Callable[[np.ndarray], np.ndarray] = lambda values: values) -> "Stored":
        """`view` of all its values, which are not quantised any more. It is read whole for any of its rows."""
        return Stored(self.name, shape, None, lambda rows: view(values_of(self.read()))[rows])


def values_of(rows: Rows) -> np.ndarray:
    return rows.values() if isinstance(rows, Encoded) else rows


class Contents(abc.ABC):
    """Refuses a tensor that is missing or misshapen, and remembers which have been asked for."""

    advice: str  # For files that do not match their config.

    def __init__(self, files: TensorFiles) -> None:
        self.files = files
        self.used: set[str] = set()

    @abc.abstractmethod
    def has(self, architecture: Architecture, key: MatrixKey) -> bool: ...

    @abc.abstractmethod
    def parameter(self, architecture: Architecture, key: MatrixKey, shape: Shape) -> Stored: ...

    @abc.abstractmethod
    def experts(self, architecture: Architecture, layer: int, moe: MoeSpec) -> list[list[Stored]]:
        """The gate [F, H], up [F, H] and down [H, F] of each."""

    @abc.abstractmethod
    def ngram_table(self, layer: int, spec: NgramSpec) -> Callable[[np.ndarray], np.ndarray]: ...

    def surplus(self) -> list[str]:
        skipped = tuple(found[1] for found in map(_PREDICTS_AHEAD.match, self.files.tensors) if found)
        return [name for name in self.files.tensors if name not in self.used and not name.startswith(skipped)]

    def lacking(self, candidates: Sequence[str]) -> UserError:
        return UserError(f"{self.files.origin} lacks the tensor {candidates[0]}; {self.advice}")

    def misshapen(self, name: str, found: Shape, expected: Shape) -> UserError:
        return UserError(
            f"The tensor {name} in {self.files.tensors[name].file} has shape {list(found)}, but the config implies "
            f"{list(expected)}; {self.advice}"
        )


def expert_shapes(width: int, hidden: int) -> tuple[Shape, Shape, Shape]:
    return (width, hidden), (width, hidden), (hidden, width)
