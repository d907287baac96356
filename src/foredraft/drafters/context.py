"""Keeping a draft model's cache in step with the text that is being generated."""

from __future__ import annotations

from collections.abc import Sequence

from foredraft.core import ROOT, Cache, Feed, revealed
from foredraft.drafters.source import Branch
from foredraft.drafters.vocabulary import Vocabulary


class DraftContext:
    """One generation's text as a draft model sees it: its token ids, its cache, and the guesses in that cache.

    The text's last token is always fed as a tentative row, so the logits after it can be asked for at any time.
    """

    def __init__(self, cache: Cache, vocabulary: Vocabulary) -> None:
        self.cache = cache
        self.ids: list[int] = []
        """The text in the draft's vocabulary."""
        self._vocabulary = vocabulary
        self._read = 0
        self._rows: dict[tuple[int, int], int] = {}
        """Tentative rows by parent and token."""
        self._row_count = 0

    @property
    def lag(self) -> int:
        """The number of tokens, before the last, that the cache does not hold yet."""
        return len(self.ids) - 1 - self.cache.length

    def follow(self, tokens: Sequence[int]) -> None:
        """Move on to a longer text, keeping the tentative rows that turned out right."""
        if len(tokens) == self._read:
            return
        self.ids += self._vocabulary.to_draft(tokens[self._read :])
        self._read = len(tokens)
        if self._row_count:
            path: list[int] = []
            for token in self.ids[self.cache.length : -1]:
                if (row := self._rows.get((path[-1] if path else ROOT, token))) is None:
                    break
                path.append(row)
            self.commit(path)

    def reveal(self, drawn: Sequence[int]) -> None:
        """Learn which tokens the stand-ins among the tentative rows were, so that the right ones can be kept."""
        tokens = revealed((token for _, token in self._rows), drawn)
        self._rows = {
            (parent, token): row for ((parent, _), row), token in zip(self._rows.items(), tokens, strict=True)
        }

    def commit(self, path: Sequence[int]) -> None:
        self.cache.commit(path)
        self._rows, self._row_count = {}, 0

    def catch_up_feed(self, rows: int) -> Feed:
        """The feed that reads up to `rows` of the tokens that the cache lacks."""
        return Feed(self.cache, self.ids[self.cache.length : self.cache.length + min(rows, self.lag)])

    def length_with(self, branch: Branch) -> int:
        return len(self.ids) + len(self._vocabulary.to_draft(branch))

    def first_unfed(self, branch: Branch) -> Branch:
        """The shortest start of a branch whose last row has not been fed, or else all of it. Ids are the target's."""
        row = ROOT
        for depth, token in enumerate([self.ids[-1], *branch]):
            if (row, token) not in self._rows:
                return branch[:depth]
            row = self._rows[row, token]
        return branch

    def feed_for(self, branches: Sequence[Branch]) -> Feed:
        """The feed whose logits follow each branch in turn."""
        known = self.ids[self.cache.length : -1]
        tokens: list[int] = []
        parents: list[int] = []
        want = []
        for branch in branches:
            ids = [self.ids[-1], *self._vocabulary.to_draft(branch)]
            row = ROOT
            for depth, token in enumerate(ids, 1):
                # A row that was fed without its logits has to be fed again for them.
                if depth == len(ids) or (row, token) not in self._rows:
                    tokens.append(token)
                    parents.append(row)
                    self._rows.setdefault((row, token), self._row_count)
                    self._row_count += 1
                row = self._rows[row, token]
            want.append(len(known) + len(tokens) - 1)
        return Feed(self.cache, known, tokens, parents, want)
