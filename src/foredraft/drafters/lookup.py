"""Prompt lookup and predicted outputs: guessing by finding the end of the text in an earlier text.

A text is held as a string with one character for each token, and searched with `str.rfind`. So there is no index to
build or store for each request, and a search is one scan, which is nothing beside a pass's attention to the same text.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from foredraft.drafters.calibration import Prior
from foredraft.drafters.generation import Generation, Mode
from foredraft.drafters.source import Branch, DraftSource, Guess, Price

_LONGEST_SEARCH = 128
_LONG_MATCH = 64
"""Past this, a longer match is no surer."""
_MOST_PLACES = 32
_PREDICTION_LEAD = 8
"""Tokens of the prompt's end that go before a prediction, so that the output starts aligned with it."""

_Text = TypeVar("_Text", str, bytearray)


class Match(NamedTuple):
    length: int
    places: list[int]
    """The position of the token that follows each of the last few occurrences, latest first."""


def as_string(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def longest_match(text: _Text, query: _Text) -> Match:
    """The longest ending of `query` that occurs in `text` with something after it."""
    length, end = 0, len(text) - 1
    # A longer ending cannot end later than a shorter one, so each search goes on from where the last one stopped.
    while length < len(query) and (start := text.rfind(query[-length - 1 :], 0, end)) >= 0:
        length, end = length + 1, start + length + 1
    places = [end] if length else []
    while 0 < len(places) < _MOST_PLACES and (start := text.rfind(query[-length:], 0, places[-1] - 1)) >= 0:
        places.append(start + length)
    return Match(length, places)


@dataclass
class _Search:
    """One generation's search in `text`."""

    text: str = ""
    seen: int = 0
    """The generation's length when it last asked."""
    ending: str = ""
    """Its last tokens then."""
    matches: dict[Branch, Match] = field(default_factory=dict)
    """For each branch that it has asked about at that length."""

    def match(self, branch: Branch) -> Match:
        length, places = self.matches.get(branch[:-1], (0, [])) if branch else (0, [])
        places = places if len(places) < _MOST_PLACES else []  # a full list may have left some out
        if going_on := [at + 1 for at in places if at + 1 < len(self.text) and ord(self.text[at]) == branch[-1]]:
            self.matches[branch] = Match(length + 1, going_on)
        else:
            self.matches[branch] = longest_match(self.text, self.ending + as_string(branch))
        return self.matches[branch]


class LookupSource(DraftSource):
    """Continues the longest ending of the text that occurs earlier in the prompt or the output."""

    def __init__(self) -> None:
        super().__init__()
        self._searches: dict[Generation, _Search] = {}

    def prior(self, mode: Mode) -> Prior:
        return Prior(0.5, (-0.4, 0.9, -1.3))

    def open(self, generation: Generation) -> None:
        self._searches[generation] = _Search(as_string(generation.tokens))

    def close(self, generation: Generation, *, keep: bool) -> None:
        self._searches.pop(generation, None)

    def price(self, generation: Generation, batch: int) -> Price | None:
        return Price() if generation in self._searches else None

    def hint(self, generation: Generation, branch: Branch) -> Guess | None:
        search, tokens = self._searches[generation], generation.tokens
        if search.seen < len(tokens):
            if not self.is_prediction:
                search.text += as_string(tokens[len(search.text) :])
            search.seen, search.ending, search.matches = len(tokens), as_string(tokens[-_LONGEST_SEARCH:]), {}
        length, places = search.match(branch)
        if not places:
            return None
        alternatives = len({search.text[at] for at in places})
        return Guess(ord(search.text[places[0]]), (math.log(min(length, _LONG_MATCH)), math.log(alternatives)))


class PredictionSource(LookupSource):
    """Continues the longest ending of the text that occurs in the prediction, so it realigns after a difference."""

    is_prediction = True

    def prior(self, mode: Mode) -> Prior:
        return Prior(0.8, (0.4, 0.9, -1.3))

    def open(self, generation: Generation) -> None:
        if generation.prediction:
            lead = generation.tokens[max(generation.prompt_length - _PREDICTION_LEAD, 0) : generation.prompt_length]
            self._searches[generation] = _Search(as_string(lead) + as_string(generation.prediction))
