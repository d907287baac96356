"""KV caches made of pages, for every executor: allocating pages, sharing them between forks, and giving them back."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.backends.executor import NO_PAGE, PAGE_SLOTS, PageMemory
from foredraft.backends.rows import Rows

_REWIND = 64
"""How far before a mark, or its own end, a cache can still be forked. Templates rewrite a prompt's last few tokens."""
_MOST_MARKS = 3
_LONGEST_FEED = 256 + 64
"""A prompt's chunk and a draft. A window holds these too until the pass is over."""


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


@dataclass(frozen=True, eq=False)
class Page:
    """A claim on a page, which goes back to its pool when no cache holds the claim any more."""

    number: int


_GIVEN_BACK = Page(NO_PAGE)


class PagePool:
    """Hands out the pages of one executor's memory. `windows` has an entry for each page group."""

    def __init__(self, memory: PageMemory, windows: Sequence[int | None]) -> None:
        self.memory = memory
        self.windows = windows
        self._page_bytes = [memory.page_bytes(group) for group in range(len(windows))]
        self._numbers: dict[weakref.ref[Page], int] = {}
        self._abandoned: deque[weakref.ref[Page]] = deque()
        self._free: list[int] = []
        self._count = 0

    def take(self, group: int) -> Page:
        self.reclaim()
        if not self._free:
            self._free, self._count = [self._count], self._count + 1
        page = Page(self._free.pop())
        self.memory.open(page.number, group)
        # The callback is not Python code, so it is safe in any thread, and no Ctrl-C can get lost in it.
        self._numbers[weakref.ref(page, self._abandoned.append)] = page.number
        return page

    def reclaim(self) -> None:
        """Free the pages that no cache holds."""
        while self._abandoned:
            number = self._numbers.pop(self._abandoned.popleft())
            self.memory.drop(number)
            self._free.append(number)

    def cache_bytes(self, tokens: int) -> int:
        """The most that a cache of this many rows holds."""
        total = 0
        for window, size in zip(self.windows, self._page_bytes, strict=True):
            most = tokens if window is None else (1 + _MOST_MARKS) * (window + _REWIND + 2 * PAGE_SLOTS) + _LONGEST_FEED
            total += size * pages_for(min(tokens, most))
        return total


class PagedCache(Rows):
    """Committed rows never change, so forks share their full pages.

    A sliding-window group keeps only the pages that are needed to go on from the cache's end and from its marks.
    """

    def __init__(self, pool: PagePool, committed: Sequence[int] = ()) -> None:
        super().__init__(committed)
        self.pool = pool
        self.tables: list[list[Page]] = [[] for _ in pool.windows]
        self._marks: list[int] = []
        self._slid_at = 0

    def make_room(self, rows: int) -> None:
        for group, table in enumerate(self.tables):
            while len(table) * PAGE_SLOTS < self.slots + rows:
                table.append(self.pool.take(group))

    def commit(self, path: Sequence[int]) -> None:
        moves = self.keep(path)
        for table in self.tables:
            if moves:
                sources, targets = ([_address(table, slot) for slot in slots] for slots in zip(*moves, strict=True))
                self.pool.memory.copy_slots(sources, targets)
            del table[pages_for(self.length) + 1 :]  # one spare, which the next draft would only allocate again
        self.slide()

    def slide(self) -> None:
        """Give back the pages that have left their window."""
        if self._slid_at != self.length // PAGE_SLOTS:
            self._slid_at = self.length // PAGE_SLOTS
            for window, table in zip(self.pool.windows, self.tables, strict=True):
                if window is not None:
                    marked = {page for mark in self._marks for page in _seen_from(mark, window + _REWIND)}
                    for page in range(_seen_from(self.length, window + _REWIND).start):
                        if page not in marked:
                            table[page] = _GIVEN_BACK
        self.pool.reclaim()

    def mark(self, length: int) -> None:
        if length > _REWIND:  # a shorter start is quickly read again
            self._marks = sorted({*self._marks, length})
            del self._marks[1 : 1 - _MOST_MARKS]  # the first is the likeliest to be shared, as a system prompt is

    def resumable(self, length: int) -> int:
        length = super().resumable(length)
        while missing := [
            page
            for window, table in zip(self.pool.windows, self.tables, strict=True)
            if window is not None
            for page in _seen_from(length, window)
            if table[page] is _GIVEN_BACK
        ]:
            length = min(missing) * PAGE_SLOTS
        return length

    def fork(self, length: int) -> PagedCache:
        length = self.resumable(length)
        fork, (full, rest) = PagedCache(self.pool, self.committed[:length]), divmod(length, PAGE_SLOTS)
        fork.tables = [table[:full] for table in self.tables]
        fork._marks = [mark for mark in self._marks if mark <= length + _REWIND]
        fork.make_room(0)
        if rest:
            for own, theirs in zip(self.tables, fork.tables, strict=True):
                self.pool.memory.copy_page(own[full].number, theirs[full].number)
        fork.slide()
        return fork

    def close(self) -> None:
        super().close()
        self.tables, self._marks = [[] for _ in self.tables], []
        self.pool.reclaim()


def _seen_from(length: int, window: int) -> range:
    """The pages that hold what a row after the first `length` attends to, and the page that it would go on filling."""
    return range(max(length + 1 - window, 0) // PAGE_SLOTS, pages_for(length))


def _address(table: Sequence[Page], slot: int) -> int:
    return table[slot // PAGE_SLOTS].number * PAGE_SLOTS + slot % PAGE_SLOTS
