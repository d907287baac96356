"""Memoising a model's logits by context, so that thousands of samples cost only a few passes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias, cast

from foredraft.backends.rows import Rows
from foredraft.core import ROOT, Array, Cache, Feed, Model
from foredraft.engine.prefixes import PrefixCache

Context: TypeAlias = tuple[int, ...]


class TokenCache(Rows):
    """A stand-in for a KV cache, which holds only the tokens themselves."""

    def read(self, feed: Feed) -> list[Context]:
        """Take in a feed, and return the context that each of its wanted rows completes."""
        slots = [self.slots + row for row in feed.want]
        self.add(feed)
        branches = ([] if slot < self.length else self.tree.branch(slot - self.length) for slot in slots)
        return [(*self.committed[: slot + 1], *branch) for slot, branch in zip(slots, branches, strict=True)]

    def commit(self, path: Sequence[int]) -> None:
        self.keep(path)

    def fork(self, length: int) -> TokenCache:
        return TokenCache(self.committed[:length])


class EveryPrefix(PrefixCache):
    """A prefix cache that always hits, so that every sample starts drafting in its first round."""

    def open(self, model: Model, tokens: Sequence[int], running: object = ()) -> Cache:
        return TokenCache(tokens)

    def keep(self, model: Model, tokens: Sequence[int], cache: Cache, generated: float = 0.0) -> None:
        cache.close()


class Remembered:
    """A memoised model for texts that begin with `prompt`. What follows is one growing tree in a real cache."""

    def __init__(self, model: Model, prompt: Sequence[int]) -> None:
        self.vocab_size = model.vocab_size
        self.max_context = model.max_context
        self.parameters = model.parameters
        self.weight_bytes = model.weight_bytes
        self._model = model
        self._cache = model.new_cache()
        self._start = tuple(prompt[:-1])
        self._rows: dict[Context, int] = {self._start: ROOT}
        self._logits: list[Array] = []

    def cache_bytes(self, tokens: int) -> int:
        return 0

    def new_cache(self) -> TokenCache:
        return TokenCache()

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        """Each feed's logits come as a list of rows, as stacking them would cost more than the rest of a round."""
        wanted = [cast(TokenCache, feed.cache).read(feed) for feed in feeds]
        self._work_out(context for contexts in wanted for context in contexts)
        return [[self._logits[self._rows[context]] for context in contexts] for contexts in wanted]

    def _work_out(self, contexts: Iterable[Context]) -> None:
        tokens, parents = [], []
        for context in contexts:
            for end in range(len(self._start) + 1, len(context) + 1):
                if context[:end] not in self._rows:
                    tokens.append(context[end - 1])
                    parents.append(self._rows[context[: end - 1]])
                    self._rows[context[:end]] = len(self._rows) - 1
        if tokens:
            known = self._start[self._cache.length :]
            feed = Feed(self._cache, known, tokens, parents, range(len(known), len(known) + len(tokens)))
            self._logits.extend(self._model.forward([feed])[0])
