"""Any other model, such as a recurrent one: a branch at a time, on a copy of the model's own state.

A recurrent state cannot be cut back. So the state from before a draft is kept, and after a rejection the accepted
tokens are read again, in the same pass as the next draft.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import cast

import torch
from torch import Tensor

from foredraft.backends.rows import Rows
from foredraft.backends.transformers import library
from foredraft.backends.transformers.library import Network, State
from foredraft.backends.transformers.model import TorchModel
from foredraft.core import Feed

_MOST_REPLAYED = 8
"""With more tokens than this to read again, they get a pass of their own, which moves the kept state on."""
_MOST_STEPS = 32
"""A model that resumes by single tokens reads a longer stretch from the start instead."""


class Resumes(Enum):
    """How a model can go on from its state."""

    FREELY = auto()
    BY_SINGLE_TOKENS = auto()
    NEVER = auto()


@dataclass
class Reading:
    """A state, and the text that led to it."""

    text: list[int] = field(default_factory=list)
    state: State = None

    def copy(self) -> Reading:
        return Reading(self.text, library.copy_of(self.state))

    def cut_to(self, text: Sequence[int]) -> Reading | None:
        """A reading of as much of this text as `text` shares, if the state can go back that far."""
        differences = (index for index, (a, b) in enumerate(zip(self.text, text, strict=False)) if a != b)
        length = next(differences, min(len(self.text), len(text)))
        if length == len(self.text):
            return self
        state = library.rewound(self.state, length) if length else None
        return None if state is None else Reading(self.text[:length], state)


class ReplayCache(Rows):
    def __init__(self, committed: Sequence[int] = (), base: Reading | None = None) -> None:
        super().__init__(committed)
        self.base = base or Reading()
        """Of committed rows only, though it may lag behind them."""
        self.tip: Reading | None = None
        """Of the branch that was read last."""

    def commit(self, path: Sequence[int]) -> None:
        self.keep(path)
        if self.tip:
            self.base = self.tip.cut_to(self.committed) or self.base
        self.tip = None

    def resumable(self, length: int) -> int:
        return length if len(self.base.text) <= super().resumable(length) or library.rewinds(self.base.state) else 0

    def fork(self, length: int) -> ReplayCache:
        text = self.committed[: self.resumable(length)]
        base = self.base.cut_to(text)
        return ReplayCache(text, base.copy()) if base else ReplayCache()

    def close(self) -> None:
        super().close()
        self.base, self.tip = Reading(), None


class ReplayModel(TorchModel):
    def __init__(self, network: Network, resumes: Resumes, state_bytes: int = 0, token_bytes: int = 0) -> None:
        super().__init__(network)
        self.resumes = resumes
        self._state_bytes = state_bytes
        self._token_bytes = token_bytes

    def cache_bytes(self, tokens: int) -> int:
        return 2 * (self._state_bytes + tokens * self._token_bytes)  # the base and the tip

    def new_cache(self) -> ReplayCache:
        return ReplayCache()

    def logits(self, feeds: Sequence[Feed]) -> Tensor:
        rows = [row for feed in feeds for row in self._rows(feed)]
        return torch.stack(rows) if rows else self.no_logits()

    def _rows(self, feed: Feed) -> list[Tensor]:
        cache, known = cast(ReplayCache, feed.cache), len(feed.known)
        positions = [cache.length + row for row in feed.want if row < known]
        nodes = [len(cache.tree) + row - known for row in feed.want if row >= known]
        cache.add(feed)

        known_rows: list[Tensor] = []
        lagging = self.resumes is not Resumes.NEVER and cache.length - len(cache.base.text) > _MOST_REPLAYED
        if lagging or not nodes:
            known_rows, positions = self._read(cache.base, list(cache.committed), positions), []
        found: dict[int, Tensor] = {}
        for leaf in reversed(nodes):
            if leaf in found:
                continue
            path = enumerate(cache.tree.path_to(leaf), cache.length)
            missing = {position: node for position, node in path if node in nodes and node not in found}
            text, want = cache.committed + cache.tree.branch(leaf), [*positions, *missing]
            cache.tip = (cache.tip and cache.tip.cut_to(text[: want[0]])) or cache.base.copy()
            rows = self._read(cache.tip, text, want)
            found.update(zip(missing.values(), rows[len(positions) :], strict=True))
            known_rows, positions = known_rows + rows[: len(positions)], []
        return known_rows + [found[node] for node in nodes]

    def _read(self, reading: Reading, text: list[int], want: Sequence[int]) -> list[Tensor]:
        """Bring a reading of the start of `text` to its end, and return the logits at the wanted positions."""
        start = len(reading.text)
        if start == len(text) or not (want or self.resumes is Resumes.FREELY):
            return []  # a prompt's chunks wait, to be read together
        stops: Sequence[int] = [len(text)]
        if self.resumes is Resumes.BY_SINGLE_TOKENS and start:
            if len(text) - start > _MOST_STEPS:
                start, reading.state = 0, None
            else:
                stops = range(start + 1, len(text) + 1)
        rows: list[Tensor] = []
        keep = self.resumes is not Resumes.NEVER
        for stop in stops:
            wanted = [position - start for position in want if start <= position < stop]
            logits, reading.state = self.network.read(text[start:stop], wanted, start, reading.state, keep=keep)
            rows += logits.unbind()
            start = stop
        reading.text = text if keep else []
        return rows
