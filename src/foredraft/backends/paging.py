"""Caches made of pages, for every executor: sharing pages between forks, and giving them back."""

from __future__ import annotations

from collections.abc import Sequence

from foredraft.backends.executor import NO_PAGE, PAGE_SLOTS
from foredraft.backends.pages import MOST_MARKS, REWIND, Page, PagePool, pages_for
from foredraft.backends.recurrent import RecurrentState
from foredraft.backends.rows import Rows

_GIVEN_BACK = Page(NO_PAGE)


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
        self.carried = RecurrentState(pool) if pool.recurrent else None

    @property
    def spare_bytes(self) -> int:
        return self.pool.carried_bytes(self.length) - self.carried.held_bytes if self.carried else 0

    @property
    def states(self) -> dict[int, int]:
        return self.carried.states if self.carried else {}

    def make_room(self, rows: int) -> None:
        for group, table in enumerate(self.tables):
            while len(table) * PAGE_SLOTS < self.slots + rows:
                table.append(self.pool.take(group))

    def commit(self, path: Sequence[int]) -> None:
        moves = self.keep(path)
        if self.carried:
            self.carried.commit(path)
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
                    marked = {page for mark in self._marks for page in _seen_from(mark, window + REWIND)}
                    for page in range(_seen_from(self.length, window + REWIND).start):
                        if page not in marked:
                            table[page] = _GIVEN_BACK
        self.pool.reclaim()

    def mark(self, length: int, *, turn: bool = False) -> None:
        if self.carried:
            self.carried.mark(length, self.length)
        if length > REWIND and not turn:  # a shorter start is quickly read again
            self._marks = sorted({*self._marks, length})
            del self._marks[1 : 1 - MOST_MARKS]  # the first is the likeliest to be shared, as a system prompt is

    def resumable(self, length: int) -> int:
        length = self._carried_to(super().resumable(length))
        while missing := [
            page
            for window, table, expendable in zip(self.pool.windows, self.tables, self.pool.expendable, strict=True)
            if window is not None and not expendable
            for page in _seen_from(length, window)
            if table[page] is _GIVEN_BACK
        ]:
            length = self._carried_to(min(missing) * PAGE_SLOTS)
        return length

    def fork(self, length: int) -> PagedCache:
        length = self.resumable(length)
        fork, (full, rest) = PagedCache(self.pool, self.committed[:length]), divmod(length, PAGE_SLOTS)
        fork.tables = [table[:full] for table in self.tables]
        fork._marks = [mark for mark in self._marks if mark <= length + REWIND]
        fork.carried = self.carried and self.carried.fork(length, self.length)
        fork.make_room(0)
        for group, (window, own, theirs) in enumerate(zip(self.pool.windows, self.tables, fork.tables, strict=True)):
            for page in _seen_from(length, window) if window and self.pool.expendable[group] else ():
                if theirs[page] is _GIVEN_BACK:
                    theirs[page] = self.pool.take(group)
            if rest and own[full] is not _GIVEN_BACK:
                self.pool.memory.copy_page(own[full].number, theirs[full].number)
        fork.slide()
        return fork

    def close(self) -> None:
        super().close()
        self.tables, self._marks = [[] for _ in self.tables], []
        self.carried = self.carried and RecurrentState(self.pool)
        self.pool.reclaim()

    def _carried_to(self, length: int) -> int:
        return self.carried.resumable(length, self.length) if self.carried else length


def _seen_from(length: int, window: int) -> range:
    """The pages that hold what a row after the first `length` attends to, and the page that it would go on filling."""
    return range(max(length + 1 - window, 0) // PAGE_SLOTS, pages_for(length))


def _address(table: Sequence[Page], slot: int) -> int:
    return table[slot // PAGE_SLOTS].number * PAGE_SLOTS + slot % PAGE_SLOTS
