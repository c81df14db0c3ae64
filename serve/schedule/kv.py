"""Which KV pages each sequence holds, across every kind of attention. Plain Python."""

import dataclasses
from collections.abc import Sequence

from .pages import PagePool, chain_hash


@dataclasses.dataclass
class PageTable:
    """One sequence's pages of one kind. It no longer holds those before `first`, which left its window."""

    pages: list[int] = dataclasses.field(default_factory=list)
    first: int = 0


@dataclasses.dataclass
class Holding:
    tables: list[PageTable]
    root: bytes = b""  # Begins the names of its pages. Only sequences with the same root share pages.
    names: list[bytes] = dataclasses.field(default_factory=list)  # Of its full pages, as far as they were needed.
    published: int = 0  # Pages offered to the prefix cache.


class KvManager:
    def __init__(self, pools: Sequence[PagePool], page_size: int, prefix_caching: bool = True) -> None:
        self.pools = pools
        self.page_size = page_size
        self.prefix_caching = prefix_caching

    @property
    def usage(self) -> float:
        """The share of pages held, in the fullest pool."""
        return max(1 - pool.free / pool.size for pool in self.pools)

    def new_holding(self, root: bytes = b"") -> Holding:
        return Holding([PageTable() for _ in self.pools], root)

    def cached_length(self, holding: Holding, tokens: Sequence[int]) -> int:
        """That of the full pages which `admit` would find."""
        return self._match(holding, tokens, (len(tokens) - 1) // self.page_size) * self.page_size

    def admit(self, holding: Holding, tokens: Sequence[int], chunk: int, reuse: bool) -> int | None:
        """Gives an empty holding the longest cached prefix of `tokens`, and returns its length.

        Returns None, and gives nothing, if the rest could not be computed `chunk` tokens at a time in the free pages.
        """
        # The last token is always computed, since its logits are needed.
        found = self._match(holding, tokens, (len(tokens) - 1) // self.page_size if reuse else 0)
        tables = []
        for pool in self.pools:
            first = self._first_visible(pool, found * self.page_size)
            table = PageTable([pool.find(name) or 0 for name in holding.names[:found]], first)
            needed = self._pages(len(tokens)) - found
            if pool.window is not None:
                needed = min(needed, self._pages(pool.window - 1 + chunk) + 1)
            if needed + sum(map(pool.is_free, table.pages[first:])) > pool.free:
                return None
            tables.append(table)
        for pool, table in zip(self.pools, tables, strict=True):
            for page in table.pages[table.first :]:
                pool.share(page)
        holding.tables, holding.published = tables, found
        return found * self.page_size + (self._resume(holding, tokens) if reuse and self.prefix_caching else 0)

    def reserve(self, holding: Holding, start: int, end: int) -> bool:
        """Readies the pages to compute positions `start` to `end`, or returns False if too few are free."""
        pairs = list(zip(self.pools, holding.tables, strict=True))
        for pool, table in pairs:
            while table.first < self._first_visible(pool, start):
                pool.release(table.pages[table.first])
                table.first += 1
        if any(self._pages(end) - len(table.pages) > pool.free for pool, table in pairs):
            return False
        for pool, table in pairs:
            table.pages.extend([pool.take() for _ in range(self._pages(end) - len(table.pages))])
        return True

    def publish(self, holding: Holding, tokens: Sequence[int], computed: int) -> None:
        """Offers the full pages among the first `computed` positions to the prefix cache.

        They may be offered as soon as their step is scheduled: steps run in order, and write KV before they read it.
        """
        full = min(computed, len(tokens)) // self.page_size if self.prefix_caching else 0
        self._name_pages(holding, tokens, full)
        for pool, table in zip(self.pools, holding.tables, strict=True):
            for index in range(max(holding.published, table.first), full):
                pool.publish(table.pages[index], holding.names[index])
        holding.published = max(holding.published, full)

    def leave(self, holding: Holding, tokens: Sequence[int], computed: int) -> None:
        """Offers an ending sequence's last page, though it is not full, to one that goes on from there.

        A first page is not offered: any prompt that began with the same few tokens would take it.
        """
        self.publish(holding, tokens, computed)
        index, length = divmod(min(computed, len(tokens)), self.page_size)
        if self.prefix_caching and length and 0 < index == holding.published:
            for pool, table in zip(self.pools, holding.tables, strict=True):
                pool.publish(table.pages[index], self._page_name(holding, tokens, index, length))

    def release(self, holding: Holding) -> None:
        for pool, table in zip(self.pools, holding.tables, strict=True):
            for page in reversed(table.pages[table.first :]):  # A prefix outlives its tail.
                pool.release(page)
        holding.tables, holding.published = [PageTable() for _ in self.pools], 0

    def could_shrink_to(self, sizes: Sequence[int]) -> bool:
        return all(pool.size - pool.free <= size for pool, size in zip(self.pools, sizes, strict=True))

    def resize(self, sizes: Sequence[int], holdings: Sequence[Holding]) -> list[list[int]]:
        """`PagePool.resize` for each pool, given all who hold pages."""
        kept = [pool.resize(size) for pool, size in zip(self.pools, sizes, strict=True)]
        for index, old_numbers in enumerate(kept):
            numbers = {old: new for new, old in enumerate(old_numbers)}
            for table in (holding.tables[index] for holding in holdings):
                table.pages = [0] * table.first + [numbers[page] for page in table.pages[table.first :]]
        return kept

    def page_names(self, holding: Holding, tokens: Sequence[int]) -> list[bytes]:
        """Of all the full pages of `tokens`."""
        self._name_pages(holding, tokens, len(tokens) // self.page_size)
        return holding.names

    def _match(self, holding: Holding, tokens: Sequence[int], limit: int) -> int:
        """The most pages, up to `limit`, after which every pool still has all that the next token sees."""
        if not self.prefix_caching:
            return 0
        self._name_pages(holding, tokens, limit)
        best, after_gap = 0, [0] * len(self.pools)
        for count, name in enumerate(holding.names[:limit], 1):
            after_gap = [
                count if pool.find(name) is None else gap for pool, gap in zip(self.pools, after_gap, strict=True)
            ]
            visible = (self._first_visible(pool, count * self.page_size) for pool in self.pools)
            if all(gap <= first for gap, first in zip(after_gap, visible, strict=True)):
                best = count
        return best

    def _resume(self, holding: Holding, tokens: Sequence[int]) -> int:
        """Takes over the next page if a sequence has left it, and returns its tokens. It is never shared."""
        index = holding.published
        for length in range(min(len(tokens) - index * self.page_size, self.page_size) - 1, 0, -1):
            name = self._page_name(holding, tokens, index, length)
            if len(pages := [page for pool in self.pools if (page := pool.find(name)) is not None]) == len(self.pools):
                for pool, table, page in zip(self.pools, holding.tables, pages, strict=True):
                    table.pages.append(pool.claim(page))
                return length
        return 0

    def _page_name(self, holding: Holding, tokens: Sequence[int], index: int, length: int) -> bytes:
        start = index * self.page_size
        return chain_hash(holding.names[index - 1] if index else holding.root, tokens[start : start + length])

    def _name_pages(self, holding: Holding, tokens: Sequence[int], count: int) -> None:
        for index in range(len(holding.names), count):
            holding.names.append(self._page_name(holding, tokens, index, self.page_size))

    def _first_visible(self, pool: PagePool, position: int) -> int:
        return 0 if pool.window is None else max(position - pool.window + 1, 0) // self.page_size

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
