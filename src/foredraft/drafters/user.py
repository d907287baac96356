"""Drafting with a user's own object, whose `propose` method is checked and timed."""

from __future__ import annotations

import operator
import statistics
import textwrap
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Protocol, runtime_checkable

from foredraft.drafters.calibration import Prior
from foredraft.drafters.generation import Generation, Mode
from foredraft.drafters.source import Branch, DraftSource, Guess, Price
from foredraft.drafters.target import TargetState
from foredraft.errors import GenerationError, shown

_AUTO_TOKENS = 16


@runtime_checkable
class UserDrafter(Protocol):
    def propose(self, token_ids: Sequence[int], max_tokens: int, /) -> Sequence[int]:
        """Guess up to `max_tokens` ids that follow `token_ids`, which are the prompt and the output so far."""


class UserSource(DraftSource):
    """Gives hints from a user's drafter, which it calls at most once a round."""

    def __init__(self, drafter: UserDrafter, target: TargetState) -> None:
        super().__init__()
        self._drafter = drafter
        self._vocab_size = target.model.vocab_size
        self._clock = target.clock
        self._seconds = deque([0.0], maxlen=3)
        """How long the last calls took. Their median overlooks a slow first call."""
        self._proposals: dict[Generation, tuple[int, Branch]] = {}
        """The text's length when the drafter was last asked, and its answer."""

    def prior(self, mode: Mode) -> Prior:
        return Prior(0.7, (1.0, 0.0))

    def open(self, generation: Generation) -> None:
        self._proposals[generation] = (0, ())

    def close(self, generation: Generation, *, keep: bool) -> None:
        self._proposals.pop(generation, None)

    def price(self, generation: Generation, batch: int) -> Price:
        seconds = statistics.median_low(self._seconds)
        return Price(per_round=seconds, probe=seconds)

    def hint(self, generation: Generation, branch: Branch) -> Guess | None:
        if self._proposals[generation][0] != len(generation.tokens):
            start = self._clock()
            self._proposals[generation] = (len(generation.tokens), self._ask(generation))
            self._seconds.append(self._clock() - start)
        _, tokens = self._proposals[generation]
        if len(branch) >= len(tokens) or tokens[: len(branch)] != branch:
            return None
        return Guess(tokens[len(branch)], (float(not branch),))

    def _ask(self, generation: Generation) -> Branch:
        name = f"{type(self._drafter).__name__}.propose"
        count = min(generation.lookahead or _AUTO_TOKENS, generation.remaining - 1)
        try:
            proposed = self._drafter.propose(list(generation.tokens), count)
            tokens = tuple(map(operator.index, islice(proposed, count)))
        except Exception as error:
            details = (detail if isinstance(detail, str) else shown(detail) for detail in error.args)
            reason = textwrap.shorten(f"{type(error).__name__}: {', '.join(details)}", 160)
            raise GenerationError(f"{name} must return a sequence of token ids, but failed with {reason}") from error
        for token in tokens:
            if not 0 <= token < self._vocab_size:
                raise GenerationError(f"{name} gave {shown(token)}; ids run from 0 to {self._vocab_size - 1}")
        return tokens
