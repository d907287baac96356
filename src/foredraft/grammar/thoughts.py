"""The constraint on a reply that thinks: a free thought, which a budget closes, and then an answer in the grammar."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from foredraft.chat.splitting import BLANKS, THINKING, UNDECIDED, Phase, Split, starts_special
from foredraft.grammar.matcher import Grammar, Matcher, Place
from foredraft.text.dialect import Dialect

_GAPS = ("", "\n", "\n\n")
"""The white space that may follow a tag, where the answer is held to a grammar."""


class ThoughtTokens:
    """Which of a model's tokens write its thoughts' tags. Sets of tokens are the bits of an integer."""

    def __init__(self, dialect: Dialect, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.splitter = dialect.byte_splitter
        self.spelling = dialect.spelling
        self._tokenizer = dialect.tokenizer
        self._open = dialect.thinking.tags.open
        self._overshooting: dict[str, int] = {}

    def closing(self, split: Split) -> int:
        """The next token of a thought that must end. The model may have begun the tag already."""
        tags, begun = self.splitter.tags, split.held.lstrip(BLANKS)
        needs_break = tags.before_close and split == Split(Phase.THOUGHT)
        rest = tags.before_close if needs_break else tags.close[len(begun) :]
        starts = (rest[:length] for length in range(len(rest), 0, -1))
        return next((1 << self._ids[start][-1] for start in starts if start in self._ids), 0)

    @cached_property
    def reopening(self) -> tuple[str, int]:
        """The token to forbid so that no new thought opens, and the text that comes before it in the opening tag.

        No token is forbidden if the tag is plain text, as an answer may begin in the same way.
        """
        tags, said = self.splitter.tags, ""
        for token in self._tokenizer.encode_inside(self._open):
            after = said + self.spelling(token)
            if not any(other.startswith(after) for other in (*tags.answer_opens, tags.resume)):
                return said, 1 << token if after == tags.open or starts_special(after) else 0
            said = after
        return "", 0

    def continuing(self, said: str, texts: Iterable[str]) -> int:
        """The tokens after which `said` still begins one of the texts."""
        rests = {text[len(said) :] for text in texts if text.startswith(said)}
        starts = {rest[:length] for rest in rests for length in range(1, len(rest) + 1)}
        return sum(1 << token for start in starts for token in self._ids.get(start, ()))

    def overshooting(self, held: str) -> int:
        """The tokens that would both close a thought and begin the answer, which the grammar would then miss."""
        held = held.lstrip(BLANKS)
        if held not in self._overshooting:
            after = ((self.splitter.step(Split(Phase.THOUGHT, held), text)[0], text) for text in self._straddling)
            wrong = (text for split, text in after if split.phase is not Phase.THOUGHT and split != Split(Phase.CLOSED))
            self._overshooting[held] = sum(1 << token for text in wrong for token in self._ids[text])
        return self._overshooting[held]

    def index(self) -> None:
        """Read the whole vocabulary now, which would otherwise hold up a step of the engine."""
        self.overshooting("")

    @cached_property
    def _ids(self) -> dict[str, list[int]]:
        ids = defaultdict(list)
        for token in range(self.vocab_size):
            ids[self.spelling(token)].append(token)
        return dict(ids)

    @cached_property
    def _straddling(self) -> list[str]:
        close = self.splitter.tags.close
        endings = tuple(close[start:] for start in range(1, len(close)))
        return [text for text in self._ids if text.startswith(endings) or close in text]


@dataclass(frozen=True)
class _ThoughtPlace(Place):
    """A place before the grammar has taken over. In a reply without a grammar, every place is one."""

    split: Split = Split(Phase.START)  # noqa: RUF009 - it is immutable
    spent: int = 0
    """The tokens of thought so far."""
    said: str = ""
    """The text since the reply began or its thought ended, while it is not known what that text begins."""
    answer: Place = Place()  # noqa: RUF009
    """The place in the grammar, should that text be the answer's."""


class ThoughtMatcher(Matcher):
    """A matcher whose grammar binds only the answer. What it allows still depends only on the tokens so far."""

    def __init__(
        self, grammar: Grammar | None, stop_ids: frozenset[int], tokens: ThoughtTokens, start: Phase, budget: int | None
    ) -> None:
        self._tokens = tokens
        self._phase = start
        self._budget = math.inf if budget is None else budget
        self._everything = (1 << tokens.vocab_size) - 1
        tags = tokens.splitter.tags
        wrappers = ("", *(tags.answer_opens if grammar and not grammar.has_calls else ()))
        self._openings = [lead + tags.open + gap for lead in {"", tags.before_open} for gap in _GAPS]
        self._preludes = {
            Phase.START: set(wrappers),
            Phase.CLOSED: {gap + resume + opens for gap in _GAPS for resume in ("", tags.resume) for opens in wrappers},
        }
        """What may come before the grammar's text."""
        super().__init__(grammar, stop_ids, tokens.vocab_size)

    def _first_place(self) -> Place:
        self._answer = super()._first_place() if self._grammar else Place()
        return self._allowing(_ThoughtPlace(split=Split(self._phase), answer=self._answer))

    def _next_place(self, before: Place, token: int, *, copy: bool) -> Place:
        if not isinstance(before, _ThoughtPlace):
            return super()._next_place(before, token, copy=copy or before is self._answer)
        text, was = self._tokens.spelling(token), before.split.phase
        split, _ = self._tokens.splitter.step(before.split, text)
        if was in THINKING:
            return self._allowing(_ThoughtPlace(split=split, spent=before.spent + 1, answer=self._answer))
        place = _ThoughtPlace(split=split, spent=before.spent)
        if self._grammar is None or split.phase in THINKING:
            return self._allowing(place)

        said = before.said + text
        if before.answer.allowed >> token & 1:
            answer = super()._next_place(before.answer, token, copy=True)
        else:
            answer = self._answer if said in self._preludes[was] else Place()
        return self._allowing(replace(place, said=said, answer=answer)) if split.phase in UNDECIDED else answer

    def _allowing(self, place: _ThoughtPlace) -> _ThoughtPlace:
        tokens, (phase, held), exhausted = self._tokens, place.split, place.spent >= self._budget
        if phase in THINKING and exhausted:
            return replace(place, allowed=tokens.closing(place.split))
        allowed = self._everything
        if self._grammar and phase in THINKING:
            needs_answer = self._stop_bits & ~self._answer.allowed
            allowed &= ~(needs_answer | tokens.overshooting(held))
        elif self._grammar:
            texts = [*self._preludes[phase], *(self._openings if phase is Phase.START else ())]
            allowed = place.answer.allowed | tokens.continuing(place.said, texts)
            place = replace(place, finished=place.answer.finished and bool(place.said))
        if exhausted and phase is Phase.CLOSED and held == tokens.reopening[0]:
            allowed &= ~tokens.reopening[1]
        return replace(place, allowed=allowed)
