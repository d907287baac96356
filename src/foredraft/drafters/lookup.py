"""Prompt lookup and predicted outputs: guessing by finding the end of the text in an earlier text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from foredraft.drafters.automaton import NO_MATCH, Match, SuffixAutomaton
from foredraft.drafters.calibration import Prior
from foredraft.drafters.generation import Generation, Mode
from foredraft.drafters.source import Branch, DraftSource, Guess, Price

_LONG_MATCH = 64
"""Past this, a longer match is no surer."""
_PREDICTION_LEAD = 8
"""Tokens of the prompt's end that go before a prediction, so that the output starts aligned with it."""


@dataclass
class _Index:
    automaton: SuffixAutomaton
    seen: int = 0
    matches: dict[Branch, Match] = field(default_factory=lambda: {(): NO_MATCH})
    """The longest match after the first `seen` tokens, and after each branch that has been asked about since."""


class LookupSource(DraftSource):
    """Continues the longest ending of the text that occurs earlier in the prompt or the output."""

    def __init__(self) -> None:
        super().__init__()
        self._indexes: dict[Generation, _Index] = {}

    def prior(self, mode: Mode) -> Prior:
        return Prior(0.5, (-0.4, 0.9, -1.3))

    def open(self, generation: Generation) -> None:
        self._indexes[generation] = _Index(SuffixAutomaton())

    def close(self, generation: Generation, *, keep: bool) -> None:
        self._indexes.pop(generation, None)

    def price(self, generation: Generation, batch: int) -> Price | None:
        return Price() if generation in self._indexes else None

    def hint(self, generation: Generation, branch: Branch) -> Guess | None:
        index = self._indexes[generation]
        if index.seen < len(generation.tokens):
            index.matches = {(): self._read(index, generation.tokens[index.seen :])}
            index.seen = len(generation.tokens)
        match = self._match(index, branch)
        if (found := index.automaton.continuation(match)) is None:
            return None
        token, alternatives = found
        return Guess(token, (math.log(min(match.length, _LONG_MATCH)), math.log(alternatives)))

    def _read(self, index: _Index, tokens: Sequence[int]) -> Match:
        index.automaton.extend(tokens)
        return index.automaton.ending()

    def _match(self, index: _Index, branch: Branch) -> Match:
        if branch not in index.matches:
            index.matches[branch] = index.automaton.follow(self._match(index, branch[:-1]), branch[-1])
        return index.matches[branch]


class PredictionSource(LookupSource):
    """Continues the longest ending of the text that occurs in the prediction, so it realigns after a difference."""

    is_prediction = True

    def __init__(self) -> None:
        super().__init__()
        self._automata: WeakValueDictionary[tuple[int, ...], SuffixAutomaton] = WeakValueDictionary()
        """Keyed by their text. They never change, so the choices of one prompt share an automaton."""

    def prior(self, mode: Mode) -> Prior:
        return Prior(0.8, (0.4, 0.9, -1.3))

    def open(self, generation: Generation) -> None:
        if generation.prediction:
            start = max(generation.prompt_length - _PREDICTION_LEAD, 0)
            text = (*generation.tokens[start : generation.prompt_length], *generation.prediction)
            automaton = self._automata[text] = self._automata.get(text) or SuffixAutomaton(text)
            self._indexes[generation] = _Index(automaton, seen=start)

    def _read(self, index: _Index, tokens: Sequence[int]) -> Match:
        match = index.matches[()]
        for token in tokens:
            match = index.automaton.follow(match, token)
        return match
