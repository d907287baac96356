"""Guessing with a smaller model, or with a coarser copy of the target."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

from foredraft.core import TYPICAL_GROWTH, Feed, Growth, Model
from foredraft.drafters.calibration import Prior
from foredraft.drafters.confidence import PRIORS, chance_of_guessing, guesses_from
from foredraft.drafters.generation import Generation, Mode
from foredraft.drafters.reader import Reader
from foredraft.drafters.source import Branch, Guess, Price, Question, Source
from foredraft.drafters.target import Target
from foredraft.drafters.vocabulary import SameVocabulary, Vocabulary
from foredraft.engine.costs import PassCosts

_CHUNK_ROWS = 128
_PROBE_CONTEXT, _PROBE_GUESSES = 24, 8
_SMALL_SHARE = 0.1
"""A draft with under this share of the target's parameters reads a prompt alongside it, unless the batch is full."""


class ModelSource(Source):
    def __init__(self, model: Model, vocabulary: Vocabulary, target: Target, growth: Growth = TYPICAL_GROWTH) -> None:
        super().__init__()
        self.model = model
        self.vocabulary = vocabulary
        self._target_costs = target.costs
        self._prefixes = target.prefixes
        self._clock = target.clock
        self._bytes_share = model.weight_bytes / target.model.weight_bytes
        self._parameter_share = model.parameters / target.model.parameters
        self._costs = PassCosts(growth)
        self._readers: dict[Generation, Reader] = {}

    @property
    def is_small(self) -> bool:
        return self._parameter_share < _SMALL_SHARE

    def prior(self, mode: Mode) -> Prior:
        return PRIORS[mode]

    def cache_bytes(self, tokens: int) -> int:
        return self.model.cache_bytes(self._room(tokens)) + self._probe_bytes()

    def open(self, generation: Generation) -> None:
        shared = self.vocabulary.to_draft(generation.tokens)[:-1] if generation.use_cache else []
        running = [(reader.ids, reader.cache) for other, reader in self._readers.items() if other.use_cache]
        self._readers[generation] = Reader(self._prefixes.open(self.model, shared, running), self.vocabulary)

    def close(self, generation: Generation, *, keep: bool) -> None:
        reader = self._readers.pop(generation, None)
        if reader and keep:
            reader.follow(generation.tokens)
            self._prefixes.keep(self.model, reader.ids, reader.cache)
        elif reader:
            reader.cache.close()

    def price(self, generation: Generation, batch: int) -> Price | None:
        reader = self._reader(generation)
        if len(reader.ids) > self._room(len(generation.tokens)):
            return None
        rows = [batch, 3 * batch, batch + reader.lag, _PROBE_CONTEXT + _PROBE_GUESSES]
        step, wide, lagging, probe = self._seconds(rows, batch * len(reader.ids))
        return Price(max(lagging - step, 0), 0, step / batch, (wide - step) / (2 * batch), probe)

    def read_prompt(self, generation: Generation, rows: int) -> None:
        """Keep up with the target, which is about to read `rows` more of the prompt."""
        reader = self._reader(generation)
        if len(reader.ids) <= self._room(len(generation.tokens)):
            self._catch_up(reader, behind=generation.pending - rows)

    def guess(self, questions: Sequence[Question]) -> list[list[list[Guess]]]:
        """For each branch of each question, its guesses. All of them take one pass."""
        feeds, asked = [], []
        for question in questions:
            reader = self._reader(question.generation)
            self._catch_up(reader, behind=_CHUNK_ROWS)
            asked.append(self._fitting(reader, question.branches))
            feeds.append(reader.asking(asked[-1]))
        start = self._clock()
        answers = []
        for question, branches, logits in zip(questions, asked, self.model.forward(feeds), strict=True):
            found = {
                branch: guesses_from(self.vocabulary.to_target(row), question.generation, branch, question.count)
                for branch, row in zip(branches, logits, strict=True)
            }
            answers.append([found.get(branch, []) for branch in question.branches])
        self._observe(feeds, start)
        return answers

    def probe(self, generation: Generation) -> None:
        """Learn how often the last few tokens would have been guessed. A short context spares the catching up."""
        count = min(_PROBE_GUESSES, generation.generated)
        first = len(generation.tokens) - count
        with closing(self.model.new_cache()) as cache:
            reader = Reader(cache, self.vocabulary)
            reader.follow(generation.tokens[max(first - _PROBE_CONTEXT, 0) : first])
            branches = self._fitting(reader, [tuple(generation.tokens[first : first + n]) for n in range(count)])
            if not branches:
                return
            feeds, start = [reader.asking(branches)], self._clock()
            rows = map(self.vocabulary.to_target, self.model.forward(feeds)[0])
            right = sum(chance_of_guessing(row, generation, position) for position, row in enumerate(rows, first))
            self._observe(feeds, start)
        self.calibration(generation.mode).reconsider(right / len(branches))

    def end_drafting(self, generation: Generation) -> None:
        """Called before the target's pass."""

    def _seconds(self, rows: list[int], context: int) -> list[float]:
        if self._costs.known:
            return list(self._costs.seconds(rows, context).tolist())
        # Until it has run, it is a scaled target: bound by memory for one row, and by arithmetic for many.
        one_row, *times = self._target_costs.seconds([1, *rows], context).tolist()
        return [max(one_row * self._bytes_share, (time - one_row) * self._parameter_share) for time in times]

    def _room(self, target_tokens: int) -> int:
        return min(target_tokens * self.vocabulary.stretch, self.model.max_context)

    def _probe_bytes(self) -> int:
        return self.model.cache_bytes(self._room(_PROBE_CONTEXT + _PROBE_GUESSES))

    def _fitting(self, reader: Reader, branches: Sequence[Branch]) -> list[Branch]:
        return [branch for branch in branches if reader.length_with(branch) <= self.model.max_context]

    def _reader(self, generation: Generation) -> Reader:
        reader = self._readers[generation]
        reader.follow(generation.tokens)
        return reader

    def _catch_up(self, reader: Reader, behind: int) -> None:
        while reader.lag > behind:
            feeds, start = [reader.catching_up(min(reader.lag - behind, _CHUNK_ROWS))], self._clock()
            self.model.forward(feeds)
            self._observe(feeds, start)

    def _observe(self, feeds: Sequence[Feed], start: float) -> None:
        if rows := sum(feed.rows for feed in feeds):
            self._costs.observe(rows, sum(feed.cache.length for feed in feeds), self._clock() - start)


class SelfSource(ModelSource):
    """Reads the target's own cache, so it never prefills. Its rows stay tentative, and go before the target's pass."""

    def __init__(self, copy: Model, target: Target) -> None:
        super().__init__(copy, SameVocabulary(copy.vocab_size), target)

    def prior(self, mode: Mode) -> Prior:
        bias, *weights = PRIORS[mode].weights
        return Prior(0.85, (bias + 1, *weights))

    def cache_bytes(self, tokens: int) -> int:
        return self._probe_bytes()

    def open(self, generation: Generation) -> None:
        self._readers[generation] = Reader(generation.cache, self.vocabulary)

    def close(self, generation: Generation, *, keep: bool) -> None:
        self._readers.pop(generation, None)

    def price(self, generation: Generation, batch: int) -> Price | None:
        return super().price(generation, batch) if generation.pending == 1 else None

    def read_prompt(self, generation: Generation, rows: int) -> None:
        pass

    def end_drafting(self, generation: Generation) -> None:
        self._readers[generation].commit(())
