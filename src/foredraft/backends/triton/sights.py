"""Working out which keys each row sees, and dealing that work out as items for the attention kernel.

An item is a few rows of one sequence, and a range of positions that is the same slots for all of them. Its result is
one *part* of each of those rows. A text's rows share their items. The rows of a tree share the text, and have their own
items for the span that holds their branches.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from foredraft.backends.executor import Batch
from foredraft.core import ROOT
from foredraft.models.graph import Attend, Sight

QUERIES = 64
"""The most in an item: its rows, times the query heads that share a head of keys."""
SPAN = 256
ITEM_FIELDS = 8
"""The first row, the number of rows, and the part. The first position, the one after the last, and the first that is
not in the slot of its own number. Where the sequence's page table starts, and where those later positions' slots do."""
ROW_FIELDS = 4
"""The first position that the row sees, and the one after the last. Where its parts start, and how many it has."""

_TREE_SPANS = 2
FEWEST_PARTS = 1 + _TREE_SPANS
"""For each row, there must be room for this many."""
_ENOUGH_TASKS = 256
"""With this many, the device is busy without a part for each span."""


@dataclass(frozen=True)
class View:
    """All that an attention op's items depend on. Most layers of a model share one."""

    window: int | None
    start: int
    sight: Sight
    key_heads: int
    group: int

    @classmethod
    def of(cls, op: Attend) -> View:
        state = op.state
        return cls(state.window, state.start, op.sight, state.heads, op.queries.width // (state.heads * state.head_dim))


class Sights:
    """For one batch. `branches` holds the slots of each tree row's ancestors, and its own."""

    def __init__(self, batch: Batch) -> None:
        self._row_starts, self._page_starts = batch.row_starts.tolist(), batch.page_starts.tolist()
        self._lengths, self._positions, self._slots = (
            a.tolist() for a in (batch.lengths, batch.positions, batch.slots)
        )
        self.branches: list[int] = []
        self._branch_starts: dict[int, int] = {}
        """For the rows whose slot is not their position."""
        parents, parent_starts = batch.parents.tolist(), batch.parent_starts.tolist()
        for sequence, length in enumerate(self._lengths):
            for row in reversed(range(self._row_starts[sequence], self._row_starts[sequence + 1])):
                if self._slots[row] == self._positions[row]:  # as are all the rows before it
                    break
                node, branch = self._slots[row] - length, []
                while node != ROOT:
                    branch.append(length + node)
                    node = parents[parent_starts[sequence] + node]
                self._branch_starts[row] = len(self.branches)
                self.branches += reversed(branch)

    def work(self, view: View, room: int) -> tuple[list[int], list[int]]:
        """The items and the rows' sights, flat. There is `room` for so many parts."""
        size = QUERIES // view.group
        tiles = [
            (sequence, rows, [self._seen(view, sequence, row) for row in rows])
            for sequence, stop in enumerate(self._row_starts[1:])
            for first in range(self._row_starts[sequence], stop, size)
            for rows in [range(first, min(first + size, stop))]
        ]
        bounds = [(min(first for first, _ in seen), max(stop for _, stop in seen)) for _, _, seen in tiles]
        spans = sum(
            len(rows) * ((stop - first) // SPAN + 2) for (_, rows, _), (first, stop) in zip(tiles, bounds, strict=True)
        )
        by_span = spans <= room and len(tiles) * view.key_heads < _ENOUGH_TASKS

        items: list[int] = []
        sights: list[int] = []
        parts = 0
        for (sequence, rows, seen), (first, stop) in zip(tiles, bounds, strict=True):
            pages, length = self._page_starts[sequence], self._lengths[sequence]
            has_branches = view.sight in ("causal", "earlier") and rows[-1] in self._branch_starts
            shared = length if has_branches else stop
            cuts = _cuts(first, stop, shared, by_span=by_span)
            for part, (start, end) in enumerate(pairwise(cuts)):
                if end <= shared:
                    items += rows[0], len(rows), part, start, end, end, pages, 0
                    continue
                for row, (own_first, own_stop) in zip(rows, seen, strict=True):
                    branch = (
                        (length, pages, self._branch_starts[row]) if row in self._branch_starts else (end, pages, 0)
                    )
                    items += row, 1, part, max(start, own_first), min(end, own_stop), *branch
            for own_first, own_stop in seen:
                sights += own_first, own_stop, parts, len(cuts) - 1
                parts += len(cuts) - 1
        return items, sights

    def _seen(self, view: View, sequence: int, row: int) -> tuple[int, int]:
        if view.sight == "block":
            last = self._slots[self._row_starts[sequence + 1] - 1]
        else:
            last = self._lengths[sequence] if view.sight == "text" else self._positions[row]
        first = max(view.start, last + 1 - view.window) if view.window else view.start
        return first, max(last + (view.sight in ("causal", "block")), first)


def _cuts(first: int, stop: int, shared: int, *, by_span: bool) -> list[int]:
    """Where a tile's parts begin and end. Only the first part may hold several spans, as folding goes from the left."""
    inner = range(first // SPAN * SPAN + SPAN, stop, SPAN)
    if not by_span:  # one part, unless that would keep a tree's rows from sharing the text
        inner = inner[max(shared // SPAN - first // SPAN - 1, 0) :] if shared < stop else inner[:0]
        inner = inner if len(inner) <= _TREE_SPANS else inner[:0]
    return [first, *inner, stop]
