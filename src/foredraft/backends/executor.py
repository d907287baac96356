"""What runs a graph, and what it is given for one pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foredraft.core import SHORTLIST_RUN, Array
from foredraft.sampling import arrays

PAGE_SLOTS = 32
NO_PAGE = -1
EARLIER_ROW = -1

Integers: TypeAlias = NDArray[np.int64]
Step: TypeAlias = tuple[int, int, int, int]


def scratch_level(level: int) -> int:
    """How a step names a place for a state that lasts only for the pass."""
    return -2 - level


@dataclass(frozen=True)
class Batch:
    """The rows of one pass, as flat arrays. Sequence s has items `x_starts[s]` to `x_starts[s + 1]` of each kind.

    A sequence's first `lengths[s]` slots are one unbranched text, and a tree takes the slots after them. The pass
    fills its last slots. A row attends to its own slot and its ancestors', within the state's window.
    """

    tokens: Integers
    positions: Integers
    slots: Integers
    row_starts: Integers
    want: Integers
    """The rows whose logits are returned, rising."""
    lengths: Integers
    parents: Integers
    """Of each node of each tree, old and new, counted from that tree's first. ROOT is the end of the text."""
    parent_starts: Integers
    page_tables: Integers
    """A row for each of the graph's page groups. Slot i is in entry i // PAGE_SLOTS, or NO_PAGE if no row sees it."""
    page_starts: Integers
    steps: Integers = field(default_factory=lambda: np.empty((0, 4), np.int64))
    """What recurrent layers do, in order. Each is a row, a row page, the state before the row, and the state after it.

    The row's inputs are saved in the page, if there is one. For EARLIER_ROW they are read from it, and there is no
    output. A state is in a state page or at a `scratch_level`, and NO_PAGE is the state before any row.
    """
    step_starts: Integers = field(default_factory=lambda: np.empty(0, np.int64))
    shortlist: Integers = field(default_factory=lambda: np.empty(0, np.int64))
    """If any, the only runs of SHORTLIST_RUN tokens to score, rising. Other tokens get minus infinity."""


def rule_out_unlisted(logits: Array, shortlist: Sequence[int] | Integers) -> None:
    if len(shortlist):
        unlisted = np.ones(-(-logits.shape[1] // SHORTLIST_RUN), bool)
        unlisted[shortlist] = False
        arrays.rule_out(logits, unlisted.repeat(SHORTLIST_RUN)[: logits.shape[1]])


class PageMemory(Protocol):
    """The storage behind numbered pages. One holds PAGE_SLOTS slots of every state in its group.

    With recurrent layers, two more groups follow the graph's own: state pages, and then row pages.
    """

    def page_bytes(self, group: int, /) -> int: ...

    def open(self, page: int, group: int, /) -> None: ...

    def drop(self, page: int, /) -> None: ...

    def copy_page(self, source: int, target: int, /) -> None: ...

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], /) -> None:
        """In order, within one group. Each is a page's number times PAGE_SLOTS, plus a place in that page."""


class Executor(Protocol):
    """A graph, compiled with its weights. It does arithmetic only, and knows nothing of caches or requests."""

    @property
    def memory(self) -> PageMemory: ...

    @property
    def weight_bytes(self) -> int:
        """The bytes that one pass reads."""

    def run(self, batch: Batch) -> Array:
        """Store the rows' keys and values, and return the wanted rows' float32 logits."""
