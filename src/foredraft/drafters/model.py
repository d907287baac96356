"""Drafting with a smaller model, or with a quantised copy of the target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial

from foredraft.core import TYPICAL_GROWTH, Accelerator, Array, Feed, Growth, Model, PickRule
from foredraft.drafters.calibration import Prior
from foredraft.drafters.confidence import PRIORS, chance_of_guessing, guesses_from, unseen_guesses
from foredraft.drafters.context import DraftContext
from foredraft.drafters.generation import Generation, Mode, pick_rule
from foredraft.drafters.source import Branch, DraftSource, Guess, Price, Question
from foredraft.drafters.target import TargetState, timed
from foredraft.drafters.vocabulary import ReducedVocabulary, SameVocabulary, Vocabulary
from foredraft.engine.costs import PassCosts

_CHUNK_ROWS = 128
_PROBE_CONTEXT, _PROBE_GUESSES = 24, 8
_SMALL_SHARE = 0.1
"""A draft with under this share of the target's parameters reads a prompt alongside it, unless the batch is full."""


class ModelSource(DraftSource):
    """A draft model with a cache of its own for each generation."""

    is_ranker = True

    def __init__(
        self,
        model: Model,
        vocabulary: Vocabulary,
        target: TargetState,
        growth: Growth = TYPICAL_GROWTH,
        accelerator: Accelerator | None = None,
    ) -> None:
        """If the model runs on the target's `accelerator`, its steps feed each other there."""
        super().__init__()
        self.model = model
        self.vocabulary = vocabulary
        self._target_costs = target.costs
        self._prefixes = target.prefixes
        self._clock = target.clock
        self._accelerator = accelerator
        self._picks_there = accelerator is target.accelerator and isinstance(vocabulary, SameVocabulary)
        self._ids = (
            accelerator.place(vocabulary.ids) if accelerator and isinstance(vocabulary, ReducedVocabulary) else None
        )
        self._width = min(model.vocab_size, target.model.vocab_size)
        self._bytes_share = model.weight_bytes / target.model.weight_bytes
        self._parameter_share = model.parameters / target.model.parameters
        self.reads_prompts = self._parameter_share < _SMALL_SHARE
        self._costs = PassCosts(growth)
        self._contexts: dict[Generation, DraftContext] = {}

    def prior(self, mode: Mode) -> Prior:
        return PRIORS[mode]

    def cache_bytes(self, tokens: int) -> int:
        return self.model.cache_bytes(self._room(tokens)) + self._probe_bytes()

    def open(self, generation: Generation) -> None:
        shared = self.vocabulary.to_draft(generation.tokens)[:-1] if generation.use_cache else []
        running = [(context.ids, context.cache) for other, context in self._contexts.items() if other.use_cache]
        self._contexts[generation] = DraftContext(self._prefixes.open(self.model, shared, running), self.vocabulary)

    def close(self, generation: Generation, *, keep: bool) -> None:
        context = self._contexts.pop(generation, None)
        if context and keep:
            context.follow(generation.tokens)
            self._prefixes.keep(self.model, context.ids, context.cache)
        elif context:
            context.cache.close()

    def price(self, generation: Generation, batch: int) -> Price | None:
        context = self._context(generation)
        if len(context.ids) > self._room(len(generation.tokens)):
            return None
        rows = [batch, 3 * batch, batch + context.lag, _PROBE_CONTEXT + _PROBE_GUESSES]
        step, wide, lagging, probe = self._seconds(rows, batch * len(context.ids))
        return Price(max(lagging - step, 0), 0, step / batch, (wide - step) / (2 * batch), probe)

    def read_prompt(self, generation: Generation, rows: int) -> None:
        context = self._context(generation)
        if len(context.ids) <= self._room(len(generation.tokens)):
            self._catch_up(context, behind=generation.pending - rows)

    def rank(self, questions: Sequence[Question]) -> list[list[list[Guess]]]:
        """All the questions share one pass."""
        feeds, asked = [], []
        for question in questions:
            context = self._context(question.generation)
            self._catch_up(context, behind=_CHUNK_ROWS)
            asked.append(self._fitting(context, question.branches))
            feeds.append(context.feed_for(asked[-1]))
        with self._timed(feeds):
            passed = zip(asked, self.model.forward(feeds), strict=True)
            return self._guesses(questions, [dict(zip(branches, rows, strict=True)) for branches, rows in passed])

    def reveal(self, generation: Generation, drawn: Sequence[int]) -> None:
        self._contexts[generation].reveal(drawn)

    def probe(self, generation: Generation) -> None:
        """Estimate acceptance on the last few tokens, from a short excerpt so that there is no catching up to do."""
        count = min(_PROBE_GUESSES, generation.generated)
        first = len(generation.tokens) - count
        with closing(self.model.new_cache()) as cache:
            context = DraftContext(cache, self.vocabulary)
            context.follow(generation.tokens[max(first - _PROBE_CONTEXT, 0) : first])
            branches = self._fitting(context, [tuple(generation.tokens[first : first + n]) for n in range(count)])
            if not branches:
                return
            with self._timed(feeds := [context.feed_for(branches)]):
                rows = map(self.vocabulary.to_target, self.model.forward(feeds)[0])
                right = sum(chance_of_guessing(row, generation, position) for position, row in enumerate(rows, first))
        self.calibration(generation.mode).reconsider(right / len(branches))

    def _seconds(self, rows: list[int], cached: int) -> list[float]:
        if self._costs.known:
            return list(self._costs.seconds(rows, cached).tolist())
        # Until it has run, it is a scaled target: bound by memory for one row, and by arithmetic for many.
        one_row, *times = self._target_costs.seconds([1, *rows], cached).tolist()
        return [max(one_row * self._bytes_share, (time - one_row) * self._parameter_share) for time in times]

    def _room(self, target_tokens: int) -> int:
        return min(target_tokens * self.vocabulary.stretch, self.model.max_context)

    def _probe_bytes(self) -> int:
        return self.model.cache_bytes(self._room(_PROBE_CONTEXT + _PROBE_GUESSES))

    def _fitting(self, context: DraftContext, branches: Sequence[Branch]) -> list[Branch]:
        return [branch for branch in branches if context.length_with(branch) <= self.model.max_context]

    def _context(self, generation: Generation) -> DraftContext:
        context = self._contexts[generation]
        context.follow(generation.tokens)
        return context

    def _catch_up(self, context: DraftContext, behind: int) -> None:
        while context.lag > behind:
            with self._timed(feeds := [context.catch_up_feed(min(context.lag - behind, _CHUNK_ROWS))]):
                self.model.forward(feeds)

    def _timed(self, feeds: Sequence[Feed]) -> AbstractContextManager[None]:
        rows, cached = sum(feed.rows for feed in feeds), sum(feed.cache.length + len(feed.known) for feed in feeds)
        return (
            timed(self._clock, self._accelerator, partial(self._costs.observe, rows, cached)) if rows else nullcontext()
        )

    def _draws_unseen(self, generation: Generation) -> PickRule | None:
        """The rule by which the accelerator draws this generation's guesses, if it does."""
        return pick_rule(generation) if self._accelerator and self._picks_there else None

    def _guesses(
        self, questions: Sequence[Question], logits: Sequence[Mapping[Branch, Array]]
    ) -> list[list[list[Guess]]]:
        """The answers, from the model's own rows for those of each question's branches that it could reach."""
        found: dict[tuple[int, Branch], list[Guess]] = {}
        unseen, rows, rules = [], [], []
        for index, (question, own) in enumerate(zip(questions, logits, strict=True)):
            generation, rule = question.generation, self._draws_unseen(question.generation)
            for branch, row in own.items():
                if rule:
                    unseen.append((index, branch))
                    rows.append(row[: self._width])
                    rules.append((rule, generation.noise.at(len(generation.tokens)).coupling_key(len(branch))))
                else:
                    found[index, branch] = guesses_from(
                        self.vocabulary.to_target(row), generation, branch, question.count
                    )
        if self._accelerator and unseen:
            stand_ins = self._accelerator.pick(rows, rules, max(question.count for question in questions), self._ids)
            found.update(zip(unseen, map(unseen_guesses, stand_ins), strict=True))
        return [
            [found.get((index, branch), [])[: each.count] for branch in each.branches]
            for index, each in enumerate(questions)
        ]


class SelfSource(ModelSource):
    """A quantised copy of the target, which reads the target's own cache and so never prefills.

    The rows that it adds there stay tentative, and are dropped before the target's pass.
    """

    def __init__(self, model: Model, target: TargetState, vocabulary: Vocabulary | None = None) -> None:
        super().__init__(model, vocabulary or SameVocabulary(model.vocab_size), target, accelerator=target.accelerator)

    def prior(self, mode: Mode) -> Prior:
        bias, *weights = PRIORS[mode].weights
        return Prior(0.85, (bias + 1, *weights))

    def cache_bytes(self, tokens: int) -> int:
        return self._probe_bytes()

    def open(self, generation: Generation) -> None:
        self._contexts[generation] = DraftContext(generation.cache, self.vocabulary)

    def close(self, generation: Generation, *, keep: bool) -> None:
        self._contexts.pop(generation, None)

    def price(self, generation: Generation, batch: int) -> Price | None:
        return super().price(generation, batch) if generation.pending == 1 else None

    def read_prompt(self, generation: Generation, rows: int) -> None:
        pass

    def end_drafting(self, generation: Generation) -> None:
        self._contexts[generation].commit(())
