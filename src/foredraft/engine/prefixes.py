"""The prefix cache: a prompt reuses the KV cache of any sequence, finished or running, that starts as it does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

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
        matches = self._matches(model, tokens)
        offers = [(shared, entry.cache) for shared, entry in matches]
        for text, other in running:
            offers.append((shared := shared_length(text, tokens), other))
            if shared > other.length:  # the caller may come back for it, once it has been read
                other.mark(shared)
        lengths = [other.resumable(min(shared, other.length)) for shared, other in offers]
        if length := max(lengths, default=0):
            best = lengths.index(length)
            cache = offers[best][1].fork(length)
            if best < len(matches):
                self._entries.remove(entry := matches[best][1])
                self._entries.append(entry)
        else:
            cache = model.new_cache()
        # Later prompts are likeliest to part from this one where it parts from earlier ones, or at its end.
        cache.mark(max((shared for shared, _ in offers), default=0))
        cache.mark(len(tokens))
        return cache

    def generated_on(self, model: Model, tokens: Sequence[int]) -> float:
        """The tokens that earlier requests generated on this text, scaled by how much of it they share."""
        length, entry = max(self._matches(model, tokens), key=lambda match: match[0], default=(0, None))
        return entry.generated * length / max(len(entry.tokens), len(tokens)) if entry and length else 0.0

    def keep(self, model: Model, tokens: Sequence[int], cache: Cache, generated: float = 0.0) -> None:
        """Take over a cache whose committed rows are the start of `tokens`."""
        with closing(cache):  # the fork leaves tentative rows and spare room behind
            length = cache.length
            new = _Entry(model, np.asarray(tokens[:length]), cache.fork(length), generated, model.cache_bytes(length))
        for shared, entry in self._matches(model, new.tokens):
            if shared == len(entry.tokens) == new.cache.resumable(shared):
                self._drop(entry)
            elif shared == len(new.tokens) == entry.cache.resumable(shared):
                new.cache.close()
                return
        self._entries.append(new)

    def shrink(self, budget: int) -> None:
        while self._entries and (len(self._entries) > _MAX_ENTRIES or self.bytes > budget):
            self._drop(self._entries[0])

    def _matches(self, model: Model, tokens: ArrayLike) -> list[tuple[int, _Entry]]:
        """What each entry shares. Newest first, or a start that all share would keep the stalest entry alive."""
        wanted = np.asarray(tokens)
        return [(entry.shared_with(wanted), entry) for entry in reversed(self._entries) if entry.model is model]

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        entry.cache.close()
