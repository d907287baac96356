"""A sequence's keys and values, in pages that are allocated as it grows and shared between forks."""

from __future__ import annotations

from collections.abc import Sequence

from foredraft.backends.cpu import _kernels
from foredraft.backends.cpu._kernels import PAGE_SLOTS
from foredraft.core import ROOT, Feed


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


class NativeCache:
    """Committed rows sit in the slot of their position and never change. Tentative rows follow, in the order fed."""

    def __init__(self, program: _kernels.Program) -> None:
        self._program = program
        self._pages: list[_kernels.KvPage] = []
        self._parents: list[int] = []
        self.length = 0

    def place(self, feed: Feed) -> _kernels.Segment:
        """Make room for a feed's rows, and say where they go. `advance` records them once the pass has run."""
        if (feed.known and self._parents) or len(feed.tokens) != len(feed.parents):
            raise ValueError("known tokens cannot follow tentative ones, and each tentative token needs a parent")
        chain, parents = self.length + len(feed.known), [*self._parents, *feed.parents]
        while len(self._pages) < pages_for(chain + len(parents)):
            self._pages.append(self._program.new_page())
        return _kernels.Segment(self._pages, [*feed.known, *feed.tokens], chain, parents, feed.want)

    def advance(self, feed: Feed) -> None:
        self.length += len(feed.known)
        self._parents.extend(feed.parents)

    def commit(self, path: Sequence[int]) -> None:
        for parent, node in zip([ROOT, *path], path, strict=False):
            if not 0 <= node < len(self._parents) or self._parents[node] != parent:
                raise ValueError("the path does not run down from the root")
        for depth, node in enumerate(path):
            if node != depth:
                page, slot = divmod(self.length + depth, PAGE_SLOTS)
                source_page, source_slot = divmod(self.length + node, PAGE_SLOTS)
                self._pages[page].copy_slot(slot, self._pages[source_page], source_slot)
        self.length += len(path)
        self._parents = []
        del self._pages[pages_for(self.length) + 1 :]  # one spare, which the next draft would only allocate again

    def fork(self, length: int) -> NativeCache:
        if not 0 <= length <= self.length:
            raise ValueError("a fork holds committed rows only")
        fork = NativeCache(self._program)
        full, rest = divmod(length, PAGE_SLOTS)
        fork._pages = self._pages[:full] + ([self._pages[full].clone()] if rest else [])
        fork.length = length
        return fork

    def close(self) -> None:
        self._pages, self._parents, self.length = [], [], 0
