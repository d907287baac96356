"""Drafting with a head, which reads the target's hidden rows from the target's own cache."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from foredraft.core import ROOT, SHORTLIST_RUN, Array, Feed, Model
from foredraft.drafters.calibration import Prior
from foredraft.drafters.confidence import PRIORS, chance_of_guessing
from foredraft.drafters.generation import Generation, Mode
from foredraft.drafters.model import SelfSource
from foredraft.drafters.source import Branch, Guess, Price, Question
from foredraft.drafters.target import TargetState
from foredraft.drafters.vocabulary import Vocabulary

_COMMON_RUNS, _RECENT_RUNS = 24_576 // SHORTLIST_RUN, 256
LONGEST_SHORTLIST = (_COMMON_RUNS + _RECENT_RUNS) * SHORTLIST_RUN
_RECENT_TOKENS = 8192
_MOST_SKIPPED = 2
"""A row needs its parent's, so each token that lookup drafted costs a step too. No longer run of those is followed."""
_LEAST_PROBES, _MOST_PROBES = 4, 8


class Shortlist:
    """The tokens worth scoring for one text: the commonest, which have the lowest ids, and those near recent ones."""

    def __init__(self) -> None:
        self._recent: dict[int, None] = {}
        self._read = 0
        self._runs: list[int] = []

    def runs(self, tokens: Sequence[int]) -> list[int]:
        if self._read < len(tokens):
            for token in tokens[max(self._read, len(tokens) - _RECENT_TOKENS) :]:
                if (run := token // SHORTLIST_RUN) >= _COMMON_RUNS:
                    self._recent.pop(run, None)
                    self._recent[run] = None
            self._recent = dict.fromkeys(list(self._recent)[-_RECENT_RUNS:])
            self._runs, self._read = [*range(_COMMON_RUNS), *sorted(self._recent)], len(tokens)
        return self._runs


class HeadSource(SelfSource):
    """A head that takes a step for each level of the tree. If `trimmed`, it scores only a shortlist of tokens."""

    def __init__(self, step: Model, vocabulary: Vocabulary, target: TargetState, *, trimmed: bool) -> None:
        super().__init__(step, target, vocabulary)
        self.trimmed = trimmed
        self._shortlists: dict[Generation, Shortlist] = {}
        self._probed: dict[Generation, tuple[int, Array]] = {}
        """The position and logits of a probe whose token has yet to come."""
        self._scores: deque[float] = deque(maxlen=_MOST_PROBES)

    def again(self, target: TargetState) -> HeadSource:
        """The same head for another session, with nothing learnt."""
        return HeadSource(self.model, self.vocabulary, target, trimmed=self.trimmed)

    def prior(self, mode: Mode) -> Prior:
        return PRIORS[mode]

    def cache_bytes(self, tokens: int) -> int:
        return 0

    def close(self, generation: Generation, *, keep: bool) -> None:
        super().close(generation, keep=keep)
        self._shortlists.pop(generation, None)
        self._probed.pop(generation, None)

    def price(self, generation: Generation, batch: int) -> Price | None:
        self._judge_probe(generation)
        # The last hidden row of a cached prompt may have been given back, or never kept.
        price = super().price(generation, batch) if generation.generated else None
        return price and replace(price, probe=price.per_step * batch)

    def rank(self, questions: Sequence[Question]) -> list[list[list[Guess]]]:
        return self._guesses(questions, self._own_logits(questions))

    def logits(self, questions: Sequence[Question]) -> list[dict[Branch, Array]]:
        """Over the target's vocabulary, for those of each question's branches that the head can reach."""
        to_target = self.vocabulary.to_target
        return [{branch: to_target(row) for branch, row in rows.items()} for rows in self._own_logits(questions)]

    def _own_logits(self, questions: Sequence[Question]) -> list[dict[Branch, Array]]:
        contexts = [self._context(question.generation) for question in questions]
        left = [
            [branch for branch in question.branches if len(branch) - len(context.first_unfed(branch)) <= _MOST_SKIPPED]
            for question, context in zip(questions, contexts, strict=True)
        ]
        found: list[dict[Branch, Array]] = [{} for _ in questions]
        while any(left):
            feeds, asked = [], []
            for question, context, branches in zip(questions, contexts, left, strict=True):
                level = list(dict.fromkeys(map(context.first_unfed, branches)))
                feed = context.feed_for(level)
                wanted = {row: branch for row, branch in zip(feed.want, level, strict=True) if branch in branches}
                feeds.append(replace(feed, want=list(wanted), shortlist=self._shortlist(question.generation)))
                asked.append(wanted.values())
            for rows, answered, logits in zip(found, asked, self._forward(feeds), strict=True):
                rows.update(zip(answered, logits, strict=True))
            left = [[b for b in branches if b not in rows] for branches, rows in zip(left, found, strict=True)]
        return found

    def probe(self, generation: Generation) -> None:
        """A head cannot guess at earlier tokens, whose rows are gone. So it guesses the next, and is judged later."""
        self._probed[generation] = len(generation.tokens), self.logits([Question(generation, [()], 1)])[0][()]
        self.end_drafting(generation)

    def _judge_probe(self, generation: Generation) -> None:
        position, logits = self._probed.pop(generation, (len(generation.tokens), None))
        if position < len(generation.tokens):
            self._scores.append(chance_of_guessing(logits, generation, position))
            if len(self._scores) >= _LEAST_PROBES:
                self.calibration(generation.mode).reconsider(sum(self._scores) / len(self._scores))

    def _shortlist(self, generation: Generation) -> Sequence[int]:
        return self._shortlists.setdefault(generation, Shortlist()).runs(generation.tokens) if self.trimmed else ()

    def _forward(self, feeds: Sequence[Feed]) -> list[Array]:
        with self._timed(feeds):
            return self.model.forward(feeds)


class BlockHeadSource(HeadSource):
    """A head that fills in a whole `block` of masks in one pass. Its guess at a depth is the same for any branch."""

    def __init__(
        self, step: Model, vocabulary: Vocabulary, target: TargetState, block: Sequence[int], *, trimmed: bool
    ) -> None:
        super().__init__(step, vocabulary, target, trimmed=trimmed)
        self._block = block
        self._filled: dict[Generation, Array] = {}
        self._drawn: dict[Generation, list[list[Guess]]] = {}

    def again(self, target: TargetState) -> HeadSource:
        return BlockHeadSource(self.model, self.vocabulary, target, self._block, trimmed=self.trimmed)

    def close(self, generation: Generation, *, keep: bool) -> None:
        super().close(generation, keep=keep)
        self._filled.pop(generation, None)
        self._drawn.pop(generation, None)

    def price(self, generation: Generation, batch: int) -> Price | None:
        if super().price(generation, batch) is None:
            return None
        (seconds,) = self._seconds([batch * (1 + len(self._block))], batch * len(generation.tokens))
        return Price(per_round=seconds / batch, probe=seconds / batch)

    def rank(self, questions: Sequence[Question]) -> list[list[list[Guess]]]:
        """Guesses that an accelerator draws do not depend on the branch, so it draws every depth's at once."""
        unseen = [each for each in questions if self._draws_unseen(each.generation)]
        depths = [(0,) * depth for depth in range(len(self._block))]
        asked = [each for each in questions if each not in unseen]
        asked += [replace(each, branches=depths) for each in unseen if each.generation not in self._drawn]
        answers = dict(zip((each.generation for each in asked), super().rank(asked), strict=True))
        for each in unseen:
            drawn = self._drawn[each.generation] = answers.get(each.generation) or self._drawn[each.generation]
            answers[each.generation] = [drawn[len(b)] if len(b) < len(drawn) else [] for b in each.branches]
        return [answers[each.generation] for each in questions]

    def _own_logits(self, questions: Sequence[Question]) -> list[dict[Branch, Array]]:
        count, new = len(self._block), [q.generation for q in questions if q.generation not in self._filled]
        parents, want = range(ROOT, count), range(1, count + 1)
        feeds = [Feed(g.cache, (), [g.tokens[-1], *self._block], parents, want, self._shortlist(g)) for g in new]
        self._filled.update(zip(new, self._forward(feeds) if feeds else (), strict=True))
        return [{b: self._filled[q.generation][len(b)] for b in q.branches if len(b) < count} for q in questions]

    def end_drafting(self, generation: Generation) -> None:
        super().end_drafting(generation)
        self._filled.pop(generation, None)
        self._drawn.pop(generation, None)
