"""Whole sources, checked and tokenised, so that a bad row is found before the model loads."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...common import checksums
from ...common.errors import UserError
from ...models import hf
from ...models.hf.tokenizer import Tokenizer
from . import cache
from .dividing import Part, held_out_rows, part_of
from .examples import Contents, Examples, Share
from .findings import DataFindings
from .first_reading import FirstEncoder, first_example, first_tokenizer
from .gathering import Gathered
from .masking import Encoder
from .options import DataOptions
from .pairs import PairReader
from .reading import RowReader
from .rows import listed
from .sources import Data, Source, open_sources

# A fingerprint begins with the way in which its rows were read. Those of the first release have no such part.
_READING = "2-"


@dataclasses.dataclass(frozen=True)
class Purpose:
    """What rows are read for."""

    sides: int = 1  # 2 for preference pairs.
    eval_fraction: float = 0.0  # The share of them to hold out.
    evaluated: bool = False  # All are held out.


def is_first_reading(fingerprint: str | None) -> bool:
    """Whether it is that of a run which the first release began."""
    return fingerprint is not None and not fingerprint.startswith(_READING)


def load_examples(
    data: Data,
    tokenizer: Tokenizer,
    options: DataOptions,
    date: datetime.date | None = None,
    on_row: Callable[[], object] = lambda: None,
    resumes: str | None = None,
    purpose: Purpose | None = None,
) -> Examples:
    """Into memory. `on_row` is called for each row, to show progress.

    To resume a run, give its `date`, and its fingerprint as `resumes`: rows are then read as they were when it began.
    """
    reading = Reading(tokenizer, options, date or datetime.date.today(), on_row, is_first_reading(resumes))
    return cache.in_memory(functools.partial(reading.examples, open_sources(data), purpose or Purpose()))


@dataclasses.dataclass(frozen=True)
class Reading:
    """A way to turn rows into examples. With `is_first`, it is that of the first release."""

    tokenizer: Tokenizer
    options: DataOptions
    date: datetime.date = dataclasses.field(default_factory=datetime.date.today)
    on_row: Callable[[], object] = lambda: None
    is_first: bool = False

    def cached(self, sources: Sequence[Source], purpose: Purpose) -> Examples:
        """Files that have not changed since they were read in this way are not opened."""
        make = functools.partial(self.examples, sources, purpose)
        versions = [source.versions() for source in (sources[-1:] if self.is_first else sources)]
        if None in versions:
            return cache.in_memory(make)
        tokenizer, template = self.tokenizer, self.tokenizer.template
        key = {
            "sources": [[(source.name, source.weight) for source in sources], versions],
            "options": [dataclasses.asdict(self.options), dataclasses.asdict(purpose), self.is_first],
            "tokenizer": [tokenizer.definition.to_str(), dict(tokenizer.special_tokens), sorted(tokenizer.stop_ids)],
            "switches": tokenizer.files and [*map(tokenizer.files.switch, ("add_bos_token", "split_special_tokens"))],
            "template": template and [dict(template.sources), template.mentions("strftime_now") and str(self.date)],
            "code": checksums.of_source(Path(__file__).parent, *hf.__path__),
        }
        return dataclasses.replace(cache.cached(key, make), date=self.date)

    def examples(self, sources: Sequence[Source], purpose: Purpose, files: Contents[Any]) -> Examples:
        """A `cache.Make`, once it has its first two arguments."""
        findings, options, weighted = DataFindings(), self.options, any(source.weight for source in sources)
        if self.is_first:
            if options.context_columns is not None or options.message_keys:
                raise UserError(
                    "This run began without --context_columns and --message_keys; leave them out to resume it"
                )
            findings.not_read("file", (f"{source.name}, which the run began without" for source in sources[:-1]))
            sources = sources[-1:]
        if weighted and purpose.evaluated:
            raise UserError("Every held-out row counts once; leave weight= out of the data for evaluation")
        path, (gathered, ends) = ", ".join(x.name for x in sources), self._gather(sources, purpose, findings, files)
        if not gathered.sizes:
            raise _nothing_to_train(path, gathered.lengths, findings, options.max_length)
        if missing := [name for name in options.context_names or () if name not in findings.columns]:
            columns = listed(sorted(findings.columns))
            raise UserError(f"{path} has no {missing[0]!r} for --context_columns; the columns are {columns}")
        held = np.zeros(ends[-1], bool)
        if purpose.eval_fraction:
            held = held_out_rows(gathered, purpose.eval_fraction)
            gathered.digest.update(f"held out {held.sum()}".encode())
        trained = part_of(gathered, ~held, ends if weighted else ends[-1:], purpose.sides, options)
        if shares := _shares(sources, trained) if weighted else []:
            gathered.digest.update(str([share[1:] for share in shares]).encode())
        notes = [*findings.sentences(path, options.text_column or "text")]
        notes += ["read as the earlier release that began this run did"] * self.is_first
        checksum = gathered.digest.hexdigest()[:16]
        fingerprint, end_ids = checksum if self.is_first else _READING + checksum, frozenset(gathered.end_ids)

        def examples(part: Part, **own: Any) -> Examples:
            counts = {"sides": purpose.sides, "tokens": part.tokens, "trained_tokens": part.trained_tokens}
            shared = {"end_ids": end_ids, "date": self.date, "checksum": checksum, "fingerprint": fingerprint}
            return Examples(files, part.index, **counts, **shared, **own)

        held_out = None
        if held.any():
            part = part_of(gathered, held, ends[-1:], purpose.sides, options)
            held_out = examples(part, path=f"{held.sum():,} rows of {path}", shares=[], remarks={}, notes=[])
        return examples(trained, path=path, shares=shares, remarks=findings.remarks, notes=notes, held_out=held_out)

    def _gather(
        self, sources: Sequence[Source], purpose: Purpose, findings: DataFindings, files: Contents[Any]
    ) -> tuple[Gathered, list[int]]:
        """Also the count of good rows at the end of each source."""
        tokenizer, options = first_tokenizer(self.tokenizer) if self.is_first else self.tokenizer, self.options
        if self.is_first:
            read = functools.partial(first_example, options=options)
        else:
            read = (PairReader if purpose.sides > 1 else RowReader)(tokenizer, options, findings).read
        encoder = (FirstEncoder if self.is_first else Encoder)(tokenizer, self.date, findings)
        keeps_rows = purpose.evaluated or purpose.eval_fraction > 0
        gathered, ends = Gathered(tokenizer, encoder, options.max_length, findings, files, keeps_rows), []
        for source in sources:
            for row in source.rows(options, findings, self.is_first):
                self.on_row()
                findings.where = row.where
                try:
                    if row.problem:
                        raise UserError(row.problem)
                    gathered.add(read(row.value), row.value)
                except (UserError, RecursionError) as error:
                    cause = str(error) if isinstance(error, UserError) else "the row is nested too deeply; remove it"
                    if not options.skip_bad_rows:
                        hint = " (--skip_bad_rows leaves such rows out)" if gathered.lengths else ""
                        raise UserError(f"{row.where}: {cause}{hint}") from error
                    findings.remark("bad", cause)
            ends.append(len(gathered.lengths))
        return gathered, ends


def _shares(sources: Sequence[Source], part: Part) -> list[Share]:
    total, spans = (
        sum(source.weight or 1 for source in sources),
        zip([0, *part.group_ends], part.group_ends, strict=False),
    )
    shares = [Share(one.name, *span, (one.weight or 1) / total) for one, span in zip(sources, spans, strict=True)]
    if empty := next((share for share in shares if share.start == share.stop), None):
        raise UserError(f"{empty.name} has no row left to fill its share of the steps; leave it out")
    return shares


def _nothing_to_train(path: str, lengths: Sequence[int], findings: DataFindings, limit: int) -> UserError:
    remarks = findings.remarks
    if "alike" in remarks and "left_out" not in remarks:
        return UserError(f"In every pair of {path}, both answers are the same as far as --max_length={limit}")
    if lengths:
        return UserError(
            f"No token in {path} carries loss, because every prompt fills --max_length={limit}; "
            f"raise it (the longest row has {max(lengths):,} tokens)"
        )
    if "marked" in remarks:
        return UserError(f"Every good row of {path} is marked as not to be learnt; add others, or --norow_marks")
    if "bad" in remarks:
        return UserError(f"Every row is bad. {remarks['bad'].first}")
    return UserError(f"{path} has no rows; give a file with at least one example")
