"""What each sequence holds in the pools of all the mixers, and the prefix cache across them. Plain Python."""

import dataclasses
from collections.abc import Container, Sequence

from .pages import PagePool, chain_hash
from .tables import PageTable, Table, new_table

_LONGEST_OPENING = 32  # Tokens that a chat template puts between a prompt's last message and the answer.


@dataclasses.dataclass
class Holding:
    tables: list[Table]
    root: bytes = b""  # Begins the names of its pages. Only sequences with the same root share pages.
    names: list[bytes] = dataclasses.field(default_factory=list)  # Of its full pages, as far as they were needed.
    published: int = 0  # Pages offered to the prefix cache.


class KvManager:
    def __init__(
        self, pools: Sequence[PagePool], page_size: int, prefix_caching: bool = True, turn_ends: Container[int] = ()
    ) -> None:
        """`turn_ends` are the tokens that end a message."""
        self.pools = pools
        self.page_size = page_size
        self.prefix_caching = prefix_caching
        self._turn_ends = turn_ends

    @property
    def usage(self) -> float:
        """The share of pages held, in the fullest pool."""
        return max(1 - pool.free / pool.size for pool in self.pools)

    def new_holding(self, root: bytes = b"") -> Holding:
        return Holding([new_table(pool, self.page_size) for pool in self.pools], root)

    def cached_length(self, holding: Holding, tokens: Sequence[int]) -> int:
        """That of the full pages which `admit` would find."""
        return self._match(holding, holding.tables, tokens)

    def admit(self, holding: Holding, tokens: Sequence[int], chunk: int, reuse: bool) -> int | None:
        """Gives an empty holding the longest cached prefix of `tokens`, and returns its length.

        Returns None, and gives nothing, if the rest could not be computed `chunk` tokens at a time in the free pages.
        """
        found = self.cached_length(holding, tokens) if reuse else 0
        names = holding.names[: found // self.page_size]
        for table in holding.tables:
            pool, own = table.pool, names[table.first_needed(found) :]
            if (
                table.most_new(found, len(tokens), chunk) + sum(pool.is_free(pool.find(x) or 0) for x in own)
                > pool.free
            ):
                return None
        marks = self._marks(holding, tokens)
        for table in holding.tables:
            table.adopt(names, marks)
        holding.published = len(names)
        return found + (self._resume(holding, tokens) if reuse else 0)

    def settle(self, holding: Holding, start: int, drafts: int) -> int:
        """Frees what a step from `start` does not need. Returns how many of so many drafts that step may have."""
        for table in holding.tables:
            table.settle(start, holding.names)
            drafts = drafts and table.most_drafts(drafts)
        return drafts

    def reserve(self, holding: Holding, start: int, end: int, drafts: int) -> bool:
        """After `settle`, readies the pages to compute positions `start` to `end`. False if too few are free."""
        if not all(table.can_grow(end) for table in holding.tables):
            return False
        for table in holding.tables:
            table.grow(start, end, drafts, holding.names)
        return True

    def hold_ahead(self, holding: Holding, end: int, wanted: int) -> int:
        """After `reserve`, takes free pages for up to so many positions past `end`. Returns how many they hold."""
        tables = _paged(holding)
        while wanted and not all(table.can_grow(end + wanted) for table in tables):
            wanted -= 1
        for table in tables:
            table.grow(end, end + wanted, 0, holding.names)
        return wanted

    def publish(self, holding: Holding, tokens: Sequence[int], computed: int) -> None:
        """Offers the full pages among the first `computed` positions to the prefix cache."""
        full = min(computed, len(tokens)) // self.page_size if self.prefix_caching else 0
        if full > holding.published:
            self._name_pages(holding, tokens, full)
            for table in holding.tables:
                table.publish(holding.names, holding.published, full)
            holding.published = full

    def leave(self, holding: Holding, tokens: Sequence[int], computed: int) -> None:
        """Offers an ending sequence's last page, though it is not full, to one that goes on from there.

        A first page is not offered: any prompt that began with the same few tokens would take it.
        """
        self.publish(holding, tokens, computed)
        index, length = divmod(min(computed, len(tokens)), self.page_size)
        for table in self._resumable(holding) if length and 0 < index == holding.published else ():
            table.pool.publish(table.row[index], self._page_name(holding, tokens, index, length))

    def release(self, holding: Holding) -> None:
        for table in holding.tables:
            table.release(holding.names)
        holding.tables, holding.published = self.new_holding().tables, 0

    def could_shrink_to(self, sizes: Sequence[int]) -> bool:
        return all(pool.size - pool.free <= size for pool, size in zip(self.pools, sizes, strict=True))

    def resize(self, sizes: Sequence[int], holdings: Sequence[Holding]) -> list[list[int]]:
        """`PagePool.resize` for each pool, given all who hold pages."""
        kept = [pool.resize(size) for pool, size in zip(self.pools, sizes, strict=True)]
        for index, old_numbers in enumerate(kept):
            numbers = {old: new for new, old in enumerate(old_numbers)}
            for holding in holdings:
                holding.tables[index].renumber(numbers)
        return kept

    def page_names(self, holding: Holding, tokens: Sequence[int]) -> list[bytes]:
        """Of all the full pages of `tokens`."""
        self._name_pages(holding, tokens, len(tokens) // self.page_size)
        return holding.names

    def _match(self, holding: Holding, tables: Sequence[Table], tokens: Sequence[int]) -> int:
        """The last position at which the pools of these tables have all that the next token needs.

        The last token is always computed, since its logits are needed.
        """
        limit = (len(tokens) - 1) // self.page_size if self.prefix_caching else 0
        self._name_pages(holding, tokens, limit)
        best, after_gap = 0, [0] * len(tables)
        for count, name in enumerate(holding.names[:limit], 1):
            after_gap = [count if x.pool.find(name) is None else gap for x, gap in zip(tables, after_gap, strict=True)]
            if all(gap <= x.first_needed(count * self.page_size) for x, gap in zip(tables, after_gap, strict=True)):
                best = count
        return best * self.page_size

    def _resume(self, holding: Holding, tokens: Sequence[int]) -> int:
        """Takes over the next page if a sequence has left it, and returns its tokens. It is never shared."""
        index, tables = holding.published, self._resumable(holding)
        for length in range(min(len(tokens) - index * self.page_size, self.page_size) - 1, 0, -1) if tables else ():
            name = self._page_name(holding, tokens, index, length)
            if len(pages := [page for table in tables if (page := table.pool.find(name)) is not None]) == len(tables):
                for table, page in zip(tables, pages, strict=True):
                    table.row.append(table.pool.claim(page))
                return length
        return 0

    def _resumable(self, holding: Holding) -> list[PageTable]:
        """All its tables, or none: a recurrence's state is kept only at the end of a page."""
        paged = _paged(holding)
        return paged if self.prefix_caching and len(paged) == len(holding.tables) else []

    def _marks(self, holding: Holding, tokens: Sequence[int]) -> set[int]:
        """The ends of pages where a later prompt is likely to part from this one, if a recurrence needs to know.

        A new chat parts after the first message, an edit before the last, and the next turn after the last, as
        templates drop the thinking. The fourth is where this prompt parted from those before it.
        """
        paged = _paged(holding)
        if len(paged) == len(holding.tables) or not self.prefix_caching:
            return set()
        ends = [position for position, token in enumerate(tokens, 1) if token in self._turn_ends]
        last = ends.pop() if ends and len(tokens) - ends[-1] <= _LONGEST_OPENING else len(tokens)
        places = *ends[:1], *ends[-1:], min(last, len(tokens) - 1), self._match(holding, paged, tokens)
        return {place // self.page_size * self.page_size for place in places} - {0}

    def _page_name(self, holding: Holding, tokens: Sequence[int], index: int, length: int) -> bytes:
        start = index * self.page_size
        return chain_hash(holding.names[index - 1] if index else holding.root, tokens[start : start + length])

    def _name_pages(self, holding: Holding, tokens: Sequence[int], count: int) -> None:
        for index in range(len(holding.names), count):
            holding.names.append(self._page_name(holding, tokens, index, self.page_size))


def _paged(holding: Holding) -> list[PageTable]:
    return [table for table in holding.tables if isinstance(table, PageTable)]
