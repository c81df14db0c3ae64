"""One sequence's share of one pool: the pages of its tokens, or the blocks of its recurrent state. Plain Python.

`names` are those of the sequence's full pages, in order. A block is named as the last page before its position.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from .pages import BlockPool, PagePool


class Table(Protocol):
    pool: PagePool

    @property
    def row(self) -> Sequence[int]:
        """Of the page table of the step that was last reserved."""
        ...

    @property
    def held(self) -> Sequence[int]: ...

    def first_needed(self, position: int) -> int:
        """The index of the first name that must be in the pool for a sequence to go on from `position`."""
        ...

    def most_new(self, position: int, length: int, chunk: int) -> int:
        """What it takes from the pool to get from `position` to `length`, so many tokens at a time."""
        ...

    def adopt(self, names: Sequence[bytes], marks: Collection[int]) -> None:
        """Starts from a cached prefix. Later prompts are likely to part from this one at the positions `marks`."""
        ...

    def settle(self, position: int, names: Sequence[bytes]) -> None:
        """Gives up what a step from `position` does not need."""
        ...

    def most_drafts(self, wanted: int) -> int: ...

    def can_grow(self, end: int) -> bool: ...

    def grow(self, start: int, end: int, drafts: int, names: Sequence[bytes]) -> None: ...

    def publish(self, names: Sequence[bytes], first: int, end: int) -> None:
        """The pages from `first` to `end` have been scheduled whole."""
        ...

    def release(self, names: Sequence[bytes]) -> None: ...

    def renumber(self, numbers: Mapping[int, int]) -> None: ...


def new_table(pool: PagePool, page_size: int) -> Table:
    return (BlockTable if isinstance(pool, BlockPool) else PageTable)(pool, page_size)


class PageTable:
    """It no longer holds the pages before `first`, which left its window."""

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self.pool, self._size = pool, page_size
        self.row: list[int] = []
        self.first = 0

    @property
    def held(self) -> list[int]:
        return self.row[self.first :]

    def first_needed(self, position: int) -> int:
        return 0 if self.pool.window is None else max(position - self.pool.window + 1, 0) // self._size

    def most_new(self, position: int, length: int, chunk: int) -> int:
        rest = self._pages(length) - position // self._size
        return rest if self.pool.window is None else min(rest, self._pages(self.pool.window - 1 + chunk) + 1)

    def adopt(self, names: Sequence[bytes], marks: Collection[int]) -> None:
        self.row, self.first = [self.pool.find(name) or 0 for name in names], self.first_needed(len(names) * self._size)
        for page in self.held:
            self.pool.share(page)

    def settle(self, position: int, names: Sequence[bytes]) -> None:
        while self.first < self.first_needed(position):
            self.pool.release(self.row[self.first])
            self.first += 1

    def most_drafts(self, wanted: int) -> int:
        return wanted

    def can_grow(self, end: int) -> bool:
        return self._pages(end) - len(self.row) <= self.pool.free

    def grow(self, start: int, end: int, drafts: int, names: Sequence[bytes]) -> None:
        self.row.extend([self.pool.take() for _ in range(self._pages(end) - len(self.row))])

    def publish(self, names: Sequence[bytes], first: int, end: int) -> None:
        """They can be found at once: steps run in order, and write all their KV before they read any."""
        for index in range(max(first, self.first), end):
            self.pool.publish(self.row[index], names[index])

    def release(self, names: Sequence[bytes]) -> None:
        for page in reversed(self.held):  # A prefix outlives its tail.
            self.pool.release(page)

    def renumber(self, numbers: Mapping[int, int]) -> None:
        self.row = [0] * self.first + [numbers[page] for page in self.held]

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._size)


class BlockTable:
    """A step writes the state after its last token, after each mark on the way, and before each draft.

    It overwrites the block that it goes on from, unless the prefix cache keeps that. The cache gets the states at the
    marks, and the latest one at the end of any other page. A block can be found only once its step has been launched,
    as another sequence of that step might read it too soon.
    """

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self.pool, self._size = pool, page_size
        self.row: list[int] = []
        self._blocks: dict[int, int] = {}  # By position, ascending.
        self._marks: Collection[int] = ()
        self._valid = 0  # The names up to here are of tokens that the blocks have seen, and not of drafts' places.
        self._latest = b""

    @property
    def held(self) -> list[int]:
        return list(self._blocks.values())

    def first_needed(self, position: int) -> int:
        return max(position // self._size - 1, 0)

    def most_new(self, position: int, length: int, chunk: int) -> int:
        return 1

    def adopt(self, names: Sequence[bytes], marks: Collection[int]) -> None:
        self._marks, self._valid, position = sorted(marks), len(names), len(names) * self._size
        # Taking the first mark's for a moment keeps the system prompt's state from ageing.
        for mark in sorted({*self._marks[:1], position}):
            if 0 < mark <= position and (block := self.pool.find(names[mark // self._size - 1])) is not None:
                self.pool.share(block)
                self._blocks[mark] = block
        self.settle(position, names)

    def settle(self, position: int, names: Sequence[bytes]) -> None:
        for other in [other for other in self._blocks if other != position]:
            self._keep(other, names)
            self.pool.release(self._blocks.pop(other))

    def most_drafts(self, wanted: int) -> int:
        return min(wanted, max(self.pool.free - self._needs_block, 0))

    def can_grow(self, end: int) -> bool:
        return self._needs_block <= self.pool.free

    def grow(self, start: int, end: int, drafts: int, names: Sequence[bytes]) -> None:
        if self._blocks and self.pool.free > drafts:
            self._keep(start, names)
        in_place, spare = not self._needs_block, self.pool.free - drafts - self._needs_block
        marks = [mark for mark in self._marks if start < mark < end - drafts]
        self.row = [self._blocks.get(start, 0)]
        for position in (*marks[max(len(marks) - spare, 0) :], *range(end - drafts, end + 1)):
            self._blocks[position] = self._blocks.pop(start) if in_place and position == end else self.pool.take()
            self.row += [position, self._blocks[position]]

    def publish(self, names: Sequence[bytes], first: int, end: int) -> None:
        self._valid = max(self._valid, end)

    def release(self, names: Sequence[bytes]) -> None:
        self.settle(-1, names)

    def renumber(self, numbers: Mapping[int, int]) -> None:
        self._blocks = {position: numbers[block] for position, block in self._blocks.items()}

    @property
    def _needs_block(self) -> bool:
        """Once it has settled: whether it has none that a step may overwrite."""
        return all(map(self.pool.is_named, self._blocks.values()))

    def _keep(self, position: int, names: Sequence[bytes]) -> None:
        pages, rest = divmod(position, self._size)
        if rest or pages > self._valid or self.pool.find(name := names[pages - 1]) is not None:
            return
        self.pool.publish(self._blocks[position], name)
        if position not in self._marks:
            self.pool.withdraw(self._latest)
            self._latest = name
