"""Reference-counted KV pages with a prefix cache. Plain Python: a page is a number."""

import array
import hashlib
from collections import OrderedDict
from collections.abc import Sequence


def chain_hash(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and all before them. A collision would serve another user's KV, hence SHA-256."""
    return hashlib.sha256(previous + array.array("i", tokens).tobytes()).digest()


class PagePool:
    """The pages of one kind of attention. A free page keeps its contents, and can be found, until it is taken."""

    def __init__(self, size: int, window: int | None = None) -> None:
        self.size = size
        self.window = window
        self._references = [0] * size
        self._free = OrderedDict.fromkeys(range(size))  # The next to be taken is first.
        self._page_of: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def is_free(self, page: int) -> bool:
        return page in self._free

    def is_named(self, page: int) -> bool:
        return page in self._name_of

    def resize(self, size: int) -> list[int]:
        """Renumbers the pages for a pool of `size`, which must hold those in use. Returns each kept page's old number.

        Of the free pages that can be found, it keeps the most recently used.
        """
        held = [page for page, references in enumerate(self._references) if references]
        assert len(held) <= size, f"{len(held)} pages are in use"
        cached = [page for page in self._free if page in self._name_of]
        kept = held + cached[max(len(held) + len(cached) - size, 0) :]
        self.size = size
        self._references = [self._references[page] for page in held] + [0] * (size - len(held))
        self._free = OrderedDict.fromkeys([*range(len(kept), size), *range(len(held), len(kept))])
        self._name_of = {new: self._name_of[old] for new, old in enumerate(kept) if old in self._name_of}
        self._page_of = {name: page for page, name in self._name_of.items()}
        return kept

    def kept(self, size: int) -> int:
        """How many pages `resize` would keep."""
        return min(self.size - self.free + sum(page in self._name_of for page in self._free), size)

    def forget(self) -> None:
        """No free page can be found any more."""
        for page in self._free.keys() & self._name_of.keys():
            del self._page_of[self._name_of.pop(page)]

    def take(self) -> int:
        return self.claim(next(iter(self._free)))

    def claim(self, page: int) -> int:
        """Takes this free page, to write to it."""
        del self._free[page]
        if page in self._name_of:
            del self._page_of[self._name_of.pop(page)]
        self._references[page] = 1
        return page

    def find(self, name: bytes) -> int | None:
        return self._page_of.get(name)

    def share(self, page: int) -> None:
        self._free.pop(page, None)
        self._references[page] += 1

    def publish(self, page: int, name: bytes) -> None:
        """Lets a page be found. If another has the same contents, that one stays the one to find."""
        if name not in self._page_of:
            self._page_of[name], self._name_of[page] = page, name

    def withdraw(self, name: bytes) -> None:
        """The page of that name, if it is free, can no longer be found, and is the next to be taken."""
        if (page := self._page_of.get(name)) is not None and self.is_free(page):
            del self._page_of[self._name_of.pop(page)]
            self._free.move_to_end(page, last=False)

    def release(self, page: int) -> None:
        assert self._references[page] > 0, f"page {page} is released twice"
        self._references[page] -= 1
        if self._references[page] == 0:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._name_of)  # Pages that nobody can find go first.


class BlockPool(PagePool):
    """The blocks of one kind of recurrence. A block is a whole state, and stands for every token before it."""
