"""The books on one sequence's recurrent state, for every executor: its snapshots, and the steps of each pass.

A pass never changes the state for a tentative row. It saves that row's inputs in a page instead, and if the row is
committed, the next pass replays them while it has the state in cache anyway. So a commit reads no weights and no state.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from foredraft.backends.executor import EARLIER_ROW, NO_PAGE, Step, scratch_level
from foredraft.backends.pages import SNAPSHOT_SPACING, Page, PagePool
from foredraft.core import ROOT

_SPARSE_SPACING = 1024
_MOST_MARKS = 8
_RECENT = 2
_TRIMMED = 8
"""How many tokens a template or a stop string may cut from the end of a reply."""


@dataclass(frozen=True)
class Advance:
    """What one pass does to a state. It takes effect only once the pass has run."""

    steps: list[Step]
    state: Page | None
    snapshots: dict[int, Page]
    nodes: list[Page]
    is_recent: bool


class RecurrentState:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._state: Page | None = None
        """After all the committed rows but the pending ones. None is the state before any row."""
        self._shared = False
        """Whether a fork or a snapshot holds it too, so that it must not be written."""
        self._pending: list[Page] = []
        self._nodes: list[Page] = []
        """The inputs of each tentative row."""
        self._snapshots: dict[int, Page] = {}
        """Earlier states, by their length."""
        self._recent: dict[int, Page] = {}
        """Two more that follow the end, so that a text which differs only in its last few tokens can resume."""
        self._marks: list[int] = []

    @property
    def states(self) -> dict[int, int]:
        """The bytes of each state, by its page's number."""
        pages = self._state, *self._snapshots.values(), *self._recent.values()
        return {page.number: self._pool.state_bytes for page in pages if page}

    @property
    def held_bytes(self) -> int:
        return sum(self.states.values()) + len(self._pending + self._nodes) * self._pool.row_bytes

    def mark(self, at: int, length: int) -> None:
        """Keep a snapshot at or shortly before `at`, if it is not too late. The cache holds `length` rows."""
        known = [*self._snapshots, *(mark for mark in self._marks if mark >= length)]
        at = max((near for near in known if 0 <= at - near <= SNAPSHOT_SPACING), default=at)
        if at > SNAPSHOT_SPACING and (at >= length or at in self._snapshots):
            self._marks = [*(mark for mark in self._marks if mark != at), at][-_MOST_MARKS:]

    def resumable(self, wanted: int, length: int) -> int:
        kept = (length, *self._snapshots, *self._recent)
        return max((at for at in kept if at <= wanted), default=0)

    def fork(self, at: int, length: int) -> RecurrentState:
        """`at` is a length that is resumable."""
        fork = RecurrentState(self._pool)
        fork._snapshots = {where: page for where, page in self._snapshots.items() if where <= at}
        fork._recent = dict([item for item in self._recent.items() if item[0] <= at - _TRIMMED][-1:])
        fork._shared = True
        if at == length:
            fork._state, fork._pending, self._shared = self._state, list(self._pending), True
        else:
            fork._state = (self._snapshots | self._recent).get(at)
        return fork

    def commit(self, path: Sequence[int]) -> None:
        self._pending += [self._nodes[node] for node in path]
        self._nodes = []

    def plan(self, length: int, first_row: int, known: int, parents: Sequence[int]) -> Advance:
        """For a pass whose rows from `first_row` on are `known` ones, and then the new nodes of a tree of `parents`."""
        new_nodes = len(parents) - len(self._nodes)
        if not known and not new_nodes:
            return Advance([], self._state, {}, self._nodes, False)
        end, start = length + known, length - len(self._pending)
        sparse = range(length + -length % _SPARSE_SPACING, end + 1, _SPARSE_SPACING)
        stops = {at for at in (*self._marks, *sparse) if length <= at <= end and at and at not in self._snapshots}
        stops = stops if self._pool.most_snapshots else set()

        pages = {at: self._pool.take_state() for at in stops if at > start}
        if end not in pages and end > start:
            pages[end] = (
                self._state if self._state and not self._shared and start not in stops else self._pool.take_state()
            )
        inputs = [(EARLIER_ROW, page.number) for page in self._pending]
        inputs += [(row, NO_PAGE) for row in range(first_row, first_row + known)]
        steps, place = [], self._state.number if self._state else NO_PAGE
        for at, (row, record) in enumerate(inputs, start + 1):
            steps.append((row, record, place, place := pages[at].number if at in pages else scratch_level(0)))

        nodes = self._nodes + [self._pool.take_row() for _ in range(new_nodes)]
        steps += _walk(parents, nodes, len(self._nodes), first_row + known, place)
        if self._state:
            pages.setdefault(start, self._state)
        is_recent = self._pool.keeps_recent and end >= max([0, *self._recent]) + SNAPSHOT_SPACING
        return Advance(steps, pages.get(end), {at: pages[at] for at in stops}, nodes, is_recent)

    def advance(self, advance: Advance, length: int) -> None:
        """The pass has run, and the cache now holds `length` rows."""
        if not advance.steps:
            return
        self._shared = length in advance.snapshots or (self._shared and advance.state is self._state)
        self._state, self._pending, self._nodes = advance.state, [], advance.nodes
        self._snapshots |= advance.snapshots
        if advance.is_recent and self._state:
            self._recent, self._shared = dict([*self._recent.items(), (length, self._state)][-_RECENT:]), True
        while len(self._snapshots) > self._pool.most_snapshots:
            gaps = [(at in self._marks, at - before, at) for before, at in pairwise([0, *sorted(self._snapshots)])]
            del self._snapshots[dropped := min(gaps)[2]]  # the one that saves the least reading, unless it is marked
            self._marks = [mark for mark in self._marks if mark != dropped]


def _walk(parents: Sequence[int], nodes: Sequence[Page], old: int, first_row: int, root: int) -> list[Step]:
    """The steps for a tree's new nodes and their ancestors, depth first. A last child overwrites its parent's state."""
    children: dict[int, list[int]] = {}
    for node in reversed(range(len(parents))):
        if node >= old or node in children:
            children.setdefault(parents[node], []).append(node)
    steps = []
    stack = [(child, root, 0) for child in children.get(ROOT, ())]
    while stack:
        node, source, level = stack.pop()
        steps.append(
            (first_row + node - old if node >= old else EARLIER_ROW, nodes[node].number, source, scratch_level(level))
        )
        stack += [
            (child, scratch_level(level), level + bool(rank)) for rank, child in enumerate(children.get(node, ()))
        ]
    return steps
