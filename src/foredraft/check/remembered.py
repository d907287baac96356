"""Memoising a model's logits by context, so that thousands of samples cost only a few passes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias, cast

from foredraft.core import ROOT, Array, Cache, Feed, Model
from foredraft.engine.prefixes import PrefixCache

Context: TypeAlias = tuple[int, ...]


class TokenCache:
    """A stand-in for a KV cache, which holds the tokens themselves."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self._committed = tuple(tokens)
        self._tentative: list[Context] = []

    @property
    def length(self) -> int:
        return len(self._committed)

    def read(self, feed: Feed) -> list[Context]:
        """Take in a feed, and return the context that each of its rows completes."""
        contexts = []
        for token in feed.known:
            self._committed += (token,)
            contexts.append(self._committed)
        for token, parent in zip(feed.tokens, feed.parents, strict=True):
            self._tentative.append((*(self._committed if parent == ROOT else self._tentative[parent]), token))
            contexts.append(self._tentative[-1])
        return contexts

    def commit(self, path: Sequence[int]) -> None:
        self._committed += tuple(self._tentative[row][-1] for row in path)
        self._tentative = []

    def mark(self, length: int) -> None:
        pass

    def resumable(self, length: int) -> int:
        return length

    def fork(self, length: int) -> TokenCache:
        return TokenCache(self._committed[:length])

    def close(self) -> None:
        pass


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
        wanted = []
        for feed in feeds:
            contexts = cast(TokenCache, feed.cache).read(feed)
            wanted.append([contexts[index] for index in feed.want])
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
