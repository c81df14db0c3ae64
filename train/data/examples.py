"""Whole data files, checked and tokenised, so that a bad row is found before the model loads."""

import dataclasses
import datetime
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence

from ...common.errors import UserError
from ...models.hf.tokenizer import Tokenizer
from .files import read_rows
from .findings import Counted, DataFindings, Remark
from .first_reading import FirstEncoder, first_example, first_tokenizer
from .layouts import Chat, Text
from .masking import Encoder, Example
from .options import DataOptions
from .packing import pack
from .reading import RowReader
from .rows import listed

# A fingerprint begins with the way in which its rows were read. Those of the first release have no such part.
_READING = "2-"


@dataclasses.dataclass(frozen=True)
class Examples:
    """The examples of some files.

    Attributes:
      path: The files, as they were named.
      items: Each has at most `max_length` tokens, and at least one with loss.
      sequences: The items in each row of a batch, by number. An epoch takes each sequence once.
      lengths: The tokens in each good row's longest example, before any cut.
      remarks: The rows that are not trained in full.
      notes: The remarks, and all that was not read, as text.
      end_ids: The tokens that end its trained turns, whether or not the model stops at them.
      date: Today, as the chat template was told. Give it to `load_examples` again to resume a run exactly.
      checksum: Of the rows' content and the chat template; not of the file's name or format, or the date.
      fingerprint: The checksum, and the way in which rows were read. A run resumes only with the same.
    """

    path: str
    items: Sequence[Example]
    sequences: Sequence[Sequence[int]]
    lengths: Sequence[int]
    remarks: Mapping[Remark, Counted]
    notes: Sequence[str]
    end_ids: frozenset[int]
    date: datetime.date
    checksum: str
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
        return "; ".join([counts, *self.notes])


def is_first_reading(fingerprint: str | None) -> bool:
    """Whether it is that of a run which the first release began."""
    return fingerprint is not None and not fingerprint.startswith(_READING)


def load_examples(
    paths: str | Sequence[str],
    tokenizer: Tokenizer,
    options: DataOptions,
    date: datetime.date | None = None,
    on_row: Callable[[], object] = lambda: None,
    resumes: str | None = None,
) -> Examples:
    """`on_row` is called for each row, to show progress.

    To resume a run, give its `date`, and its fingerprint as `resumes`: rows are then read as they were when it began.
    """
    paths = [paths] if isinstance(paths, str) else list(paths)
    date, findings = date or datetime.date.today(), DataFindings()
    if is_first := is_first_reading(resumes):
        if options.context_columns is not None or options.message_keys:
            raise UserError("This run began without --context_columns and --message_keys; leave them out to resume it")
        findings.not_read("file", (f"{path}, which the run began without" for path in paths[:-1]))
        paths, tokenizer = paths[-1:], first_tokenizer(tokenizer)
        read, encoder = functools.partial(first_example, options=options), FirstEncoder(tokenizer, date, findings)
    else:
        read, encoder = RowReader(tokenizer, options, findings).read, Encoder(tokenizer, date, findings)
    gathered = _Gathered(tokenizer, encoder, options.max_length, findings)
    for row in (row for path in paths for row in read_rows(path, options, findings, is_first)):
        on_row()
        findings.where = row.where
        try:
            if row.problem:
                raise UserError(row.problem)
            gathered.add(read(row.value))
        except (UserError, RecursionError) as error:
            cause = "the row is nested too deeply; remove it" if isinstance(error, RecursionError) else str(error)
            if not options.skip_bad_rows:
                hint = " (--skip_bad_rows leaves such rows out)" if gathered.lengths else ""
                raise UserError(f"{row.where}: {cause}{hint}") from error
            findings.remark("bad", cause)
    path, checksum = ", ".join(paths), gathered.digest.hexdigest()[:16]
    if not gathered.items:
        raise _nothing_to_train(path, gathered.lengths, findings.remarks, options.max_length)
    if missing := [name for name in options.context_names or () if name not in findings.columns]:
        raise UserError(
            f"{path} has no {missing[0]!r} for --context_columns; the columns are {listed(sorted(findings.columns))}"
        )
    sizes = [len(item.ids) for item in gathered.items]
    notes = [*findings.sentences(path, options.text_column or "text")]
    return Examples(
        path=path,
        items=gathered.items,
        sequences=pack(sizes, options.max_length) if options.packing else [[index] for index in range(len(sizes))],
        lengths=gathered.lengths,
        remarks=findings.remarks,
        notes=[*notes, "read as the earlier release that began this run did"] if is_first else notes,
        end_ids=frozenset(gathered.end_ids),
        date=date,
        checksum=checksum,
        fingerprint=checksum if is_first else _READING + checksum,
    )


class _Gathered:
    """The examples of the rows so far, each within `limit` tokens."""

    def __init__(self, tokenizer: Tokenizer, encoder: Encoder, limit: int, findings: DataFindings) -> None:
        self._encoder, self._limit, self._findings = encoder, limit, findings
        self._can_stop = bool(tokenizer.stop_ids)
        self.items: list[Example] = []
        self.lengths: list[int] = []
        self.end_ids: set[int] = set()
        sources = tokenizer.template and tokenizer.template.sources
        self.digest = hashlib.sha256(json.dumps([tokenizer.size, sources]).encode())

    def add(self, example: Chat | Text | None) -> None:
        if example is None:
            return self._findings.remark("marked")
        wholes = self._encoder.encode(example)
        self.digest.update(json.dumps(example, sort_keys=True, default=str).encode())
        self.lengths.append(max(len(whole.ids) for whole in wholes))
        kept = [piece for whole in wholes for piece in _fit(example, whole, self._limit) if piece.trained.any()]
        self.items += kept
        ends = {end for whole in wholes if isinstance(example, Chat) for end in self._encoder.end_tokens(whole)}
        self.end_ids |= {end for end in ends if end is not None}
        if not kept:
            self._findings.remark("left_out")
        elif _has_prompt(example) and any(whole.trained[self._limit :].any() for whole in wholes):
            self._findings.remark("cut")
        elif self._can_stop and None in ends:
            self._findings.remark("endless")


def _has_prompt(example: Chat | Text) -> bool:
    return isinstance(example, Chat) or bool(example.prompt)


def _fit(example: Chat | Text, whole: Example, limit: int) -> Iterator[Example]:
    """An answer is no use without its prompt, so it is cut. Plain text goes on in pieces that overlap by a token."""
    for start in [0] if _has_prompt(example) else range(0, len(whole.ids), limit - 1):
        trained = whole.trained[start : start + limit].copy()
        trained[0] = False
        yield Example(whole.ids[start : start + limit].copy(), trained)


def _nothing_to_train(path: str, lengths: list[int], remarks: Mapping[Remark, Counted], limit: int) -> UserError:
    if lengths:
        return UserError(
            f"No token in {path} carries loss, because every prompt fills --max_length={limit}; "
            f"raise it (the longest row has {max(lengths):,} tokens)"
        )
    if "marked" in remarks:
        return UserError(f"Every good row of {path} is marked as not to be learnt; add some that are not")
    if "bad" in remarks:
        return UserError(f"Every row is bad. {remarks['bad'].first}")
    return UserError(f"{path} has no rows; give a file with at least one example")
