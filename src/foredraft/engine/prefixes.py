"""Sparing a prompt the start that it shares with another sequence, whether that has finished or is still running."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.core import Cache, Model

_MAX_ENTRIES = 128


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the start that two texts have in common."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@dataclass(eq=False)
class _Entry:
    model: Model
    tokens: NDArray[Any]
    cache: Cache
    generated: float
    bytes: int

    def shared_with(self, tokens: NDArray[Any]) -> int:
        length = min(len(self.tokens), len(tokens))
        differences = np.flatnonzero(self.tokens[:length] != tokens[:length])
        return int(differences[0]) if len(differences) else length


class PrefixCache:
    """One store for the target and its drafts, least recently used first."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    @property
    def bytes(self) -> int:
        """An upper bound: what two entries share is counted twice. Any thread may ask."""
        return sum(entry.bytes for entry in list(self._entries))

    def open(self, model: Model, tokens: Sequence[int], running: Iterable[tuple[Sequence[int], Cache]] = ()) -> Cache:
        """A cache of the caller's own that holds as much of the start of `tokens` as is known.

        `running` lists caches that are in use, each with the text whose start it holds.
        """
        length, entry = self._best_match(model, tokens)
        offers = [(min(shared_length(text, tokens), cache.length), cache) for text, cache in running]
        offered, cache = max(offers, key=lambda offer: offer[0], default=(0, None))
        if cache is not None and offered > length:
            if (fork := cache.fork(offered)).length:
                return fork
            fork.close()  # a recurrent state cannot go back
        if entry is None or length == 0:
            return model.new_cache()
        self._entries.remove(entry)
        self._entries.append(entry)
        return entry.cache.fork(length)

    def generated_on(self, model: Model, tokens: Sequence[int]) -> float:
        """The tokens that earlier requests generated on this text, scaled by how much of it they share."""
        length, entry = self._best_match(model, tokens)
        return entry.generated * length / max(len(entry.tokens), len(tokens)) if entry and length else 0.0

    def keep(self, model: Model, tokens: Sequence[int], cache: Cache, generated: float = 0.0) -> None:
        """Take over a cache whose committed rows are the start of `tokens`."""
        with closing(cache):  # the fork leaves tentative rows and spare room behind
            length = cache.length
            new = _Entry(model, np.asarray(tokens[:length]), cache.fork(length), generated, model.cache_bytes(length))
        for entry in [entry for entry in self._entries if entry.model is model]:
            shared = entry.shared_with(new.tokens)
            if shared == len(entry.tokens):
                self._drop(entry)
            elif shared == len(new.tokens):
                new.cache.close()
                return
        self._entries.append(new)

    def shrink(self, budget: int) -> None:
        while self._entries and (len(self._entries) > _MAX_ENTRIES or self.bytes > budget):
            self._drop(self._entries[0])

    def _best_match(self, model: Model, tokens: Sequence[int]) -> tuple[int, _Entry | None]:
        wanted = np.asarray(tokens)
        matches = [(entry.shared_with(wanted), entry) for entry in self._entries if entry.model is model]
        # Among equals the newest, or a start that all share would keep the stalest entry alive.
        return max(reversed(matches), key=lambda match: match[0], default=(0, None))

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        entry.cache.close()
