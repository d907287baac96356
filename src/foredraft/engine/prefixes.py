"""The prefix cache: a prompt reuses the KV cache of any sequence, finished or running, that starts as it does."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from hashlib import sha256
from weakref import WeakKeyDictionary

import numpy as np

from foredraft.core import Cache, Model

_MAX_ENTRIES = 128
_BLOCK = 128
_RETOKENISED = 8
"""How many of a raw prompt's last tokens may come out otherwise once more text follows."""


class HashedText:
    """A growing text with a hash of its first block, of its first two, and so on.

    Two texts find where they part by bisecting their hashes, so a text is read once however often it is compared.
    """

    def __init__(self) -> None:
        self._tokens = array("i")
        self._hashes = [b""]

    def __len__(self) -> int:
        return len(self._tokens)

    def grow_to(self, tokens: Sequence[int]) -> HashedText:
        """Add whatever `tokens` has beyond this text, which it must agree with."""
        self._tokens.fromlist(list(tokens[len(self) :]))
        for index in range(len(self._hashes) - 1, len(self) // _BLOCK):
            self._hashes.append(sha256(self._hashes[-1] + self._block(index).tobytes()).digest())
        return self

    def shared_with(self, other: HashedText) -> int:
        """The length of the start that the two have in common."""
        ours, theirs = self._hashes, other._hashes
        whole = bisect_left(range(1, min(len(ours), len(theirs))), True, key=lambda n: ours[n] != theirs[n])
        a, b = self._block(whole), other._block(whole)
        return whole * _BLOCK + bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda n: a[:n] != b[:n])

    def turns(self, end_tokens: Collection[int]) -> list[int]:
        """The lengths at which its first turn and its last two end. A text that ends in none gives its own end too."""
        ends = (np.flatnonzero(np.isin(np.array(self._tokens[1:]), list(end_tokens))) + 2).tolist()  # BOS may be one
        unfinished = not ends or len(self) - ends[-1] > 2 * _RETOKENISED
        return [*ends[:1], *ends[-2:], *[len(self) - _RETOKENISED] * unfinished]

    def _block(self, index: int) -> array[int]:
        return self._tokens[index * _BLOCK : (index + 1) * _BLOCK]


@dataclass(eq=False)
class _Entry:
    model: Model
    text: HashedText
    """It may go on past the rows that the cache holds."""
    cache: Cache
    generated: float
    bytes: int
    """Without its recurrent states."""
    states: dict[int, int]


class PrefixCache:
    """The caches of finished sequences, of the target and its drafts alike. The least recently used goes first."""

    def __init__(self) -> None:
        self.end_tokens: Collection[int] = ()
        """Those that end a turn."""
        self._entries: list[_Entry] = []
        self._texts: WeakKeyDictionary[Cache, HashedText] = WeakKeyDictionary()
        """The text of each cache that is in use, as far as it has been seen."""

    @property
    def bytes(self) -> int:
        """An upper bound: rows that entries share are counted twice, though states are not. Any thread may ask."""
        entries = list(self._entries)
        states = {(id(entry.model), number): size for entry in entries for number, size in entry.states.items()}
        return sum(entry.bytes for entry in entries) + sum(states.values())

    def open(self, model: Model, tokens: Sequence[int], running: Iterable[tuple[Sequence[int], Cache]] = ()) -> Cache:
        """A cache of the caller's own that holds as much of the start of `tokens` as is known.

        `running` lists caches that are in use, each with the text whose start it holds.
        """
        text = HashedText().grow_to(tokens)
        matches = self._matches(model, text)
        offers = [(shared, entry.cache) for shared, entry in matches]
        for other_tokens, other in running:
            offers.append((shared := text.shared_with(self._text_of(other).grow_to(other_tokens)), other))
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
        for end in text.turns(self.end_tokens):
            cache.mark(end, turn=True)
        cache.mark(max((shared for shared, _ in offers), default=0))
        cache.mark(len(tokens))
        self._texts[cache] = text
        return cache

    def shared_by(self, first: Cache, second: Cache) -> int:
        """The tokens that two open caches' texts have in common, whether or not they have been read."""
        return self._text_of(first).shared_with(self._text_of(second))

    def generated_on(self, model: Model, cache: Cache) -> float:
        """The tokens that earlier requests generated on an open cache's text, scaled by how much of it they share."""
        text = self._text_of(cache)
        length, entry = max(self._matches(model, text), key=lambda match: match[0], default=(0, None))
        return entry.generated * length / max(entry.cache.length, len(text)) if entry and length else 0.0

    def keep(self, model: Model, tokens: Sequence[int], cache: Cache, generated: float = 0.0) -> None:
        """Take over a cache whose committed rows are the start of `tokens`."""
        with closing(cache):  # the fork leaves tentative rows and spare room behind
            length, text = cache.length, self._text_of(cache).grow_to(tokens)
            fork = cache.fork(length)
            size = model.cache_bytes(length) - fork.spare_bytes - sum(fork.states.values())
            new = _Entry(model, text, fork, generated, size, fork.states)
        for shared, entry in self._matches(model, text):
            shared = min(shared, new.cache.length)
            if shared == entry.cache.length == new.cache.resumable(shared):
                self._drop(entry)
            elif shared == new.cache.length == entry.cache.resumable(shared):
                new.cache.close()
                return
        self._entries.append(new)

    def shrink(self, budget: int) -> None:
        while self._entries and (len(self._entries) > _MAX_ENTRIES or self.bytes > budget):
            self._drop(self._entries[0])

    def _text_of(self, cache: Cache) -> HashedText:
        return self._texts.setdefault(cache, HashedText())

    def _matches(self, model: Model, text: HashedText) -> list[tuple[int, _Entry]]:
        """What each entry shares. Newest first, or a start that all share would keep the stalest entry alive."""
        entries = (entry for entry in reversed(self._entries) if entry.model is model)
        return [(min(text.shared_with(entry.text), entry.cache.length), entry) for entry in entries]

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        entry.cache.close()
