"""The interface between the drafter and each way of guessing tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from foredraft.core import Array, Distribution, Draft
from foredraft.drafters.calibration import Calibration, Prior
from foredraft.drafters.generation import Generation, Mode

Branch: TypeAlias = tuple[int, ...]
"""Guessed tokens that follow a generation's own."""


@dataclass(frozen=True)
class Guess:
    """A token that a source expects next."""

    token: int
    """Negative if it is a stand-in: see `drawn_token`."""
    evidence: tuple[float, ...]
    """Features of the source's confidence, which its calibration turns into a chance of acceptance."""
    proposal: Distribution | None = None
    """The distribution that the token was drawn from, or None if it was chosen deterministically."""


@dataclass(frozen=True)
class Question:
    """Asks a source for up to `count` guesses at the token that follows each of the branches."""

    generation: Generation
    branches: Sequence[Branch]
    count: int


@dataclass(frozen=True)
class Price:
    """The seconds that using a source would add."""

    catch_up: float = 0.0
    """Once, to read the text that it has not seen."""
    per_round: float = 0.0
    per_step: float = 0.0
    """For each call of `rank`."""
    per_extra_row: float = 0.0
    """For each branch after the first in such a call."""
    probe: float = 0.0
    """To find out, while it is idle, how well it would do."""


class DraftSource(ABC):
    """One way of guessing tokens, such as a draft model or prompt lookup. The planner knows only this interface.

    A source plays one of two roles. A *hinter* gives one quick guess for a branch, through `hint`, and a round uses
    every hinter that pays. A *ranker* gives several guesses for each of many branches at once, through `rank`,
    typically with a model's pass, and a round uses only the ranker that pays best.

    A source keeps its own state for each generation, between `open` and `close`.
    """

    is_ranker = False
    is_prediction = False
    """Whether its hints count as the request's prediction in `Stats`."""
    reads_prompts = False
    """Whether a ranker is cheap enough to read a prompt alongside the target, before it is known to pay."""

    def __init__(self) -> None:
        self._calibrations: dict[Mode, Calibration] = {}

    def calibration(self, mode: Mode) -> Calibration:
        if mode not in self._calibrations:
            self._calibrations[mode] = Calibration(self.prior(mode))
        return self._calibrations[mode]

    @abstractmethod
    def prior(self, mode: Mode) -> Prior:
        """Where calibration starts. A ranker's has three more weights at its end, for agreement with the hint."""

    @abstractmethod
    def open(self, generation: Generation) -> None: ...

    @abstractmethod
    def close(self, generation: Generation, *, keep: bool) -> None:
        """With `keep`, whatever may speed up a later request with the same prefix is kept."""

    @abstractmethod
    def price(self, generation: Generation, batch: int) -> Price | None:
        """This generation's share of the cost among `batch` of them, or None if the source cannot serve it now."""

    def cache_bytes(self, tokens: int) -> int:
        """The memory that it needs for a generation of this many tokens."""
        return 0

    def hint(self, generation: Generation, branch: Branch) -> Guess | None:
        """A hinter's guess at the token after `branch`, if it has one."""
        raise NotImplementedError

    def rank(self, questions: Sequence[Question]) -> list[list[list[Guess]]]:
        """A ranker's guesses, best first, for each branch of each question."""
        raise NotImplementedError

    def read_prompt(self, generation: Generation, rows: int) -> None:
        """Tells a ranker that the target is about to read `rows` more tokens of the prompt."""

    def end_drafting(self, generation: Generation) -> None:
        """Tells the round's ranker that the draft is complete, and that the target's pass comes next."""

    def reveal(self, generation: Generation, drawn: Sequence[int]) -> None:
        """Tells the round's ranker which tokens an accelerator drew for the stand-ins that it guessed."""

    def study(self, generation: Generation, draft: Draft, logits: Array) -> None:
        """Shows any source the target's logits before they are verified: a row for ROOT, then one for each node."""

    def forget(self) -> None:
        """Drop what it has kept of earlier texts."""

    def probe(self, generation: Generation) -> None:
        """Update the calibration of an idle source. A hinter need not: it is tried for the round instead."""
