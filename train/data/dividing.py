"""Which gathered rows are held out, and the sequences of each part."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from ...common.errors import UserError
from .arrays import Ragged
from .examples import Index
from .gathering import Gathered
from .options import DataOptions
from .packing import pack


@dataclasses.dataclass(frozen=True)
class Part:
    index: Index
    tokens: int
    trained_tokens: int
    group_ends: list[int]  # The sequences up to the end of each group of rows.


def held_out_rows(gathered: Gathered, fraction: float) -> np.ndarray:
    """A mask of those with the lowest hashes. It depends on no seed or order, and equal prompts stay together."""
    keys, usable = np.asarray(gathered.keys), np.asarray(gathered.counts) > 0
    count = max(round(fraction * usable.sum()), 1)
    held = usable & (keys <= np.partition(keys[usable], count - 1)[count - 1])
    if held.sum() == usable.sum():
        raise UserError(
            f"--eval_fraction={fraction:g} leaves none of the {usable.sum():,} row(s) to train on, as rows with the "
            "same prompt stay together; lower it, or give --eval_data"
        )
    return held


def part_of(gathered: Gathered, rows: np.ndarray, groups: Sequence[int], sides: int, options: DataOptions) -> Part:
    """Of the rows in a mask. `groups` has the row at which each ends; no sequence holds examples of two."""
    counts, sizes, answers = map(np.asarray, (gathered.counts, gathered.sizes, gathered.answers))
    own = np.repeat(rows, counts)
    units = sizes[own].reshape(-1, sides).sum(1)
    edges = [int(counts[:end][rows[:end]].sum()) // sides for end in (0, *groups)]
    members, ends = [], []
    for start, stop in itertools.pairwise(edges):
        alone = Ragged(np.arange(stop - start), np.arange(stop - start) + 1)
        packed = pack(units[start:stop], options.max_length) if options.packing else alone
        members.append(((start + packed.values)[:, None] * sides + np.arange(sides)).ravel())
        ends.append((start + packed.ends) * sides)
    row_sizes = np.asarray(gathered.row_sizes)
    index = Index(
        spans=_spans(sizes, own),
        members=np.concatenate(members),
        sequence_ends=np.concatenate(ends),
        lengths=np.asarray(gathered.lengths)[rows],
        row_spans=_spans(row_sizes, rows[: len(row_sizes)]),
        answers=np.where(answers[rows] < 0, -1, np.cumsum(own)[answers[rows]] - 1),
    )
    tokens, targets = (int(values[own].sum(dtype=np.int64)) for values in (sizes, np.asarray(gathered.targets)))
    return Part(index, tokens, targets, np.cumsum([len(each) for each in ends]).tolist())


def _spans(sizes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    ends = np.cumsum(sizes, dtype=np.int64)[wanted]
    return np.stack([ends - sizes[wanted], ends], 1)
