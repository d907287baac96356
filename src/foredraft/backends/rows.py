"""The bookkeeping that every cache shares: which tokens it holds, and how its tentative ones form a tree."""

from __future__ import annotations

from collections.abc import Sequence

from foredraft.core import ROOT, Draft, Feed


class Rows:
    """A cache's tokens, apart from what it stores for them.

    Committed rows sit in the slot of their position. Tentative rows take the slots after them, in the order fed.
    """

    def __init__(self, committed: Sequence[int] = ()) -> None:
        self.committed = list(committed)
        self.tree = Draft()
        self.depths: list[int] = []
        """Of each tentative row. A child of ROOT has 0."""

    @property
    def length(self) -> int:
        return len(self.committed)

    @property
    def spare_bytes(self) -> int:
        return 0

    @property
    def states(self) -> dict[int, int]:
        return {}

    @property
    def slots(self) -> int:
        return len(self.committed) + len(self.depths)

    def positions(self, feed: Feed) -> list[int]:
        """Where in its text each of a feed's rows would be. A feed that does not fit this cache is a ValueError."""
        if (feed.known and self.depths) or len(feed.tokens) != len(feed.parents):
            raise ValueError("known tokens cannot follow tentative ones, and each tentative token needs a parent")
        depths, end = list(self.depths), self.length + len(feed.known)
        for parent in feed.parents:
            if not ROOT <= parent < len(depths):
                raise ValueError("a parent must come before its child")
            depths.append(0 if parent == ROOT else depths[parent] + 1)
        return [*range(self.length, end), *(end + depth for depth in depths[len(self.depths) :])]

    def add(self, feed: Feed, positions: Sequence[int] | None = None) -> None:
        """Record a feed's rows. A caller that has their `positions` already may pass them."""
        positions = self.positions(feed) if positions is None else positions
        self.committed += feed.known
        self.depths += [position - self.length for position in positions[len(feed.known) :]]
        for token, parent in zip(feed.tokens, feed.parents, strict=True):
            self.tree.add(token, parent)

    def keep(self, path: Sequence[int]) -> list[tuple[int, int]]:
        """Commit the rows on `path` and drop the others. Returns the slots that must move, as (from, to), in order."""
        if path and not (0 <= path[-1] < len(self.tree) and list(path) == self.tree.path_to(path[-1])):
            raise ValueError("the path does not run down from the root")
        moves = [(self.length + node, self.length + depth) for depth, node in enumerate(path) if node != depth]
        self.committed += [self.tree.tokens[node] for node in path]
        self.tree, self.depths = Draft(), []
        return moves

    def close(self) -> None:
        self.committed, self.tree, self.depths = [], Draft(), []

    def mark(self, length: int, *, turn: bool = False) -> None:  # a cache that never forgets a row needs no warning
        pass

    def resumable(self, length: int) -> int:
        if not 0 <= length <= self.length:
            raise ValueError("a fork holds committed rows only")
        return length
