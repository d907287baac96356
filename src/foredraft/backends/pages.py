"""Allocating the pages of an executor's memory, and how many of them a cache may hold."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass

from foredraft.backends.executor import PAGE_SLOTS, PageMemory
from foredraft.models import Graph

REWIND = 64
"""How far before a mark, or its own end, a cache can still be forked. Templates rewrite a prompt's last few tokens."""
MOST_MARKS = 3
_LONGEST_FEED = 256 + 64
"""A prompt's chunk and a draft. A window holds these too until the pass is over."""

SNAPSHOT_SPACING = 16
"""Snapshots of a recurrent state are no closer together than this."""
_MOST_SNAPSHOTS, _OTHER_STATES = 5, 4
"""Besides snapshots, a cache holds its state, the next while a pass writes it, and two recent ones."""
_SAVED_ROWS = 48
"""Tentative and newly committed rows together. The planner's trees stay below this."""


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


@dataclass(frozen=True, eq=False)
class Page:
    """A claim on a page, which goes back to its pool when no cache holds the claim any more."""

    number: int


class PagePool:
    """Hands out the pages of one executor's memory. `windows` and `expendable` have an entry for each page group."""

    def __init__(self, memory: PageMemory, graph: Graph) -> None:
        windows, recurrent = graph.windows, bool(graph.recurrent)
        self.memory = memory
        self.windows = windows
        self.expendable = [all(s.expendable for s in graph.states if s.window == window) for window in windows]
        self._page_bytes = [memory.page_bytes(group) for group in range(len(windows))]
        self.recurrent = recurrent
        self.state_bytes, self.row_bytes = (memory.page_bytes(len(windows) + i) if recurrent else 0 for i in (0, 1))
        self.most_snapshots, self.keeps_recent = _MOST_SNAPSHOTS, True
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

    def take_state(self) -> Page:
        return self.take(len(self.windows))

    def take_row(self) -> Page:
        return self.take(len(self.windows) + 1)

    def fit_snapshots(self, budget: int) -> None:
        """Keep fewer snapshots if one cache's would take over half of the memory for all caches."""
        states = budget // 2 // max(self.state_bytes, 1)
        self.keeps_recent = states >= _MOST_SNAPSHOTS + _OTHER_STATES
        self.most_snapshots = min(max(states - 2, 0), _MOST_SNAPSHOTS)

    def carried_bytes(self, tokens: int) -> int:
        """The most that the recurrent layers hold for a cache of this many rows."""
        earlier = min(tokens // SNAPSHOT_SPACING, self.most_snapshots) + 2 * (
            self.keeps_recent and tokens >= SNAPSHOT_SPACING
        )
        return (2 + earlier) * self.state_bytes + min(tokens, _SAVED_ROWS) * self.row_bytes

    def reclaim(self) -> None:
        """Free the pages that no cache holds."""
        while self._abandoned:
            number = self._numbers.pop(self._abandoned.popleft())
            self.memory.drop(number)
            self._free.append(number)

    def cache_bytes(self, tokens: int) -> int:
        """The most that a cache of this many rows holds."""
        total = self.carried_bytes(tokens)
        for window, size in zip(self.windows, self._page_bytes, strict=True):
            most = tokens if window is None else (1 + MOST_MARKS) * (window + REWIND + 2 * PAGE_SLOTS) + _LONGEST_FEED
            total += size * pages_for(min(tokens, most))
        return total
