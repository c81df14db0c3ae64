"""A whole data file, checked and tokenised, so that a bad row is found before the model loads."""

import collections
import dataclasses
import datetime
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from ...models.tokenizer import Tokenizer
from ...paging.errors import UserError
from .files import read_rows
from .layouts import Chat, Text, read_example
from .masking import Encoder, Example
from .options import DataOptions
from .packing import pack

type Remark = Literal["bad", "left_out", "cut", "endless"]

_REMARKS: Mapping[Remark, str] = {
    "bad": "skipped as bad",
    "left_out": "left out because the prompt fills --max_length",
    "cut": "cut at --max_length",
    "endless": "with no stop token to learn",
}


class Counted(NamedTuple):
    rows: int
    first: str  # Where the first of them is.


@dataclasses.dataclass(frozen=True)
class Examples:
    """The examples of one file.

    Attributes:
      items: Each has at most `max_length` tokens, and at least one with loss.
      sequences: The items in each row of a batch, by number. An epoch takes each sequence once.
      lengths: The tokens in each good row of the file, before any cut.
      remarks: The rows that are not trained in full.
      date: Today, as the chat template was told. Give it to `load_examples` again to resume a run exactly.
      fingerprint: Of the examples' content and the chat template; not of the file's name or format, or the date.
    """

    path: str
    items: Sequence[Example]
    sequences: Sequence[Sequence[int]]
    lengths: Sequence[int]
    remarks: Mapping[Remark, Counted]
    date: datetime.date
    fingerprint: str

    def __len__(self) -> int:
        return len(self.items)

    @property
    def tokens(self) -> int:
        return sum(len(item.ids) for item in self.items)

    @property
    def trained_tokens(self) -> int:
        return sum(int(item.trained.sum()) for item in self.items)

    @property
    def summary(self) -> str:
        counts = (
            f"{self.path}: {len(self):,} examples in {len(self.sequences):,} sequences, "
            f"{self.tokens:,} tokens of which {self.trained_tokens:,} carry loss"
        )
        remarks = (
            f"{rows:,} row{'s' * (rows > 1)} {_REMARKS[kind]} (first: {first.removeprefix(f'{self.path}, ')})"
            for kind, (rows, first) in self.remarks.items()
        )
        return "; ".join([counts, *remarks])


def load_examples(
    path: str,
    tokenizer: Tokenizer,
    options: DataOptions,
    date: datetime.date | None = None,
    on_row: Callable[[], object] = lambda: None,
) -> Examples:
    """`date` is as in `Examples`, by default today. `on_row` is called for each row, to show progress."""
    date = date or datetime.date.today()
    encoder, limit = Encoder(tokenizer, date), options.max_length
    digest = hashlib.sha256(json.dumps([tokenizer.size, tokenizer.template and tokenizer.template.sources]).encode())
    items: list[Example] = []
    lengths: list[int] = []
    places: dict[Remark, list[str]] = collections.defaultdict(list)
    for row in read_rows(path, options):
        on_row()
        try:
            if row.problem:
                raise UserError(row.problem)
            example = read_example(row.value, options)
            whole = encoder.encode(example)
        except UserError as error:
            if not options.skip_bad_rows:
                hint = " (--skip_bad_rows leaves such rows out)" if lengths else ""
                raise UserError(f"{row.where}: {error}{hint}") from error
            places["bad"].append(f"{row.where}: {error}")
            continue
        digest.update(json.dumps(example, sort_keys=True, default=str).encode())
        lengths.append(len(whole.ids))
        kept = [piece for piece in _fit(example, whole, limit) if piece.trained.any()]
        items += kept
        if not kept:
            places["left_out"].append(row.where)
        elif _has_prompt(example) and whole.trained[limit:].any():
            places["cut"].append(row.where)
        elif tokenizer.stop_ids and tokenizer.stop_ids.isdisjoint(whole.ids[whole.trained].tolist()):
            places["endless"].append(row.where)
    if not items:
        raise _nothing_to_train(path, lengths, places, limit)
    sizes = [len(item.ids) for item in items]
    sequences = pack(sizes, limit) if options.packing else [[index] for index in range(len(items))]
    remarks: dict[Remark, Counted] = {kind: Counted(len(found), found[0]) for kind, found in places.items()}
    return Examples(path, items, sequences, lengths, remarks, date, digest.hexdigest()[:16])


def _has_prompt(example: Chat | Text) -> bool:
    return isinstance(example, Chat) or bool(example.prompt)


def _fit(example: Chat | Text, whole: Example, limit: int) -> Iterator[Example]:
    """An answer is no use without its prompt, so it is cut. Plain text goes on in pieces that overlap by a token."""
    for start in [0] if _has_prompt(example) else range(0, len(whole.ids), limit - 1):
        trained = whole.trained[start : start + limit].copy()
        trained[0] = False
        yield Example(whole.ids[start : start + limit].copy(), trained)


def _nothing_to_train(path: str, lengths: list[int], places: Mapping[Remark, list[str]], limit: int) -> UserError:
    if lengths:
        return UserError(
            f"No token in {path} carries loss, because every prompt fills --max_length={limit}; "
            f"raise it (the longest row has {max(lengths):,} tokens)"
        )
    if "bad" in places:
        return UserError(f"Every row is bad. {places['bad'][0]}")
    return UserError(f"{path} has no rows; give a file with at least one example")
