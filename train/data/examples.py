"""Tokenised data, as training and evaluation read it."""

import dataclasses
import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .arrays import OnDisk, Ragged
from .findings import Counted, Remark
from .masking import Example


class Contents[T](NamedTuple):
    """What grows with the text: that of all rows, end to end."""

    ids: T
    trained: T
    rows: T  # JSON Lines, if the rows are kept.


CONTENT_TYPES = Contents(np.int32, np.bool_, np.uint8)


class Index(NamedTuple):
    """Where the examples of some rows are in the `Contents`."""

    spans: np.ndarray  # [examples, 2] their first token and their end.
    members: np.ndarray  # The examples of each sequence in turn.
    sequence_ends: np.ndarray  # In `members`.
    lengths: np.ndarray  # [rows] the tokens that it needs of a sequence, before any cut.
    row_spans: np.ndarray  # [rows, 2] in `Contents.rows`.
    answers: np.ndarray  # [rows] the example that ends with its whole last answer, or -1.


class Share(NamedTuple):
    """The sequences of a source, and the share of all steps that they fill."""

    name: str
    start: int
    stop: int
    weight: float


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """The examples of some sources.

    Attributes:
      path: The sources, as they were named.
      sides: The examples that belong together: 2 for preference pairs, with the chosen one first.
      shares: Empty unless the sources have weights.
      remarks: The rows that are not trained in full.
      notes: The remarks, and all that was not read, as text.
      end_ids: The tokens that end its trained turns, whether or not the model stops at them.
      date: Today, as the chat template was told. Give it to `load_examples` again to resume a run exactly.
      checksum: Of the rows' content and the chat template; not of the file's name or format, or the date.
      fingerprint: The checksum, and the way in which rows were read. A run resumes only with the same.
      held_out: The rows that were set aside for evaluation.
    """

    contents: Contents[np.ndarray | OnDisk]
    index: Index
    path: str
    sides: int
    tokens: int
    trained_tokens: int
    shares: Sequence[Share]
    remarks: Mapping[Remark, Counted]
    notes: Sequence[str]
    end_ids: frozenset[int]
    date: datetime.date
    checksum: str
    fingerprint: str
    held_out: "Examples | None" = None

    def __len__(self) -> int:
        return len(self.index.spans)

    @property
    def items(self) -> Sequence[Example]:
        """Each has at most `max_length` tokens, and at least one with loss."""
        return _Items(self)

    @property
    def sequences(self) -> Ragged:
        """The items in each row of a batch, by number. An epoch takes each sequence once."""
        return Ragged(self.index.members, self.index.sequence_ends)

    @property
    def lengths(self) -> np.ndarray:
        return self.index.lengths

    def line(self, row: int) -> bytes:
        """A row that was kept, as a line of JSON."""
        return self.contents.rows[slice(*self.index.row_spans[row])].tobytes()

    def row(self, row: int) -> Any:
        return json.loads(self.line(row))

    @property
    def summary(self) -> str:
        counts = (
            f"{self.path}: {len(self) // self.sides:,} {'pairs' if self.sides > 1 else 'examples'} in "
            f"{len(self.sequences):,} sequences, {self.tokens:,} tokens of which {self.trained_tokens:,} carry loss"
        )
        shares = [f"{x.weight:.1%} of the steps take the {x.stop - x.start:,} of {x.name}" for x in self.shares]
        return "; ".join([counts, *shares, *self.notes])


class _Items(Sequence[Example]):
    def __init__(self, examples: Examples) -> None:
        self._contents, self._spans = examples.contents, examples.index.spans

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: Any) -> Any:
        span = slice(*self._spans[index])
        return Example(self._contents.ids[span], self._contents.trained[span])

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))
