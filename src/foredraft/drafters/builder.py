"""Building one round's draft, and calibrating the sources once it has been verified."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from foredraft.core import ROOT, Distribution, Draft, revealed
from foredraft.drafters.calibration import Calibration
from foredraft.drafters.generation import Generation
from foredraft.drafters.planner import RoundBudget
from foredraft.drafters.source import Branch, Guess, Question


@dataclass(frozen=True)
class Forecast:
    """A guess with its estimated chance of acceptance."""

    guess: Guess
    chance: float
    calibration: Calibration | None = None
    """None for a token that the grammar forces, which teaches nothing."""
    evidence: Sequence[float] = ()
    first: bool = True


@dataclass(eq=False)
class Node:
    """A drafted token, named by the branch that ends with it. The root's branch is empty."""

    branch: Branch
    parent: Node | None = None
    chance: float = 1.0
    """The chance that the token is right if its parent is."""
    reach: float = 1.0
    """The chance that the whole branch is right."""
    proposal: Distribution | None = None
    hint: Forecast | None = None
    """The hinters' best guess at the next token."""
    forecasts: list[Forecast] = field(default_factory=list)
    """Every guess at the next token, whether or not it is drafted."""


class DraftBuilder(ABC):
    """Grows one generation's draft for one round, within its budget.

    The drafter calls `question` and `hear` in turn until there is no question, then `draft`. So the questions of a
    whole batch can share the ranker's passes.
    """

    def __init__(self, generation: Generation, budget: RoundBudget) -> None:
        self.generation = generation
        self.budget = budget
        self._nodes: dict[Branch, Node] = {(): Node(())}
        self.predicted: set[Branch] = set()
        """The branches whose last token the request's prediction suggested."""

    @abstractmethod
    def question(self) -> Question | None:
        """Add the hinters' guesses, and say what the ranker should be asked next."""

    @abstractmethod
    def hear(self, branch: Branch, guesses: Sequence[Guess]) -> None:
        """Take the ranker's answer for one branch."""

    @abstractmethod
    def draft(self) -> Draft: ...

    def reveal(self, drawn: Sequence[int]) -> None:
        """Put tokens in place of stand-ins. Nodes that turn out to be the same pool their forecasts."""
        if not drawn:
            return
        nodes: dict[Branch, Node] = {}
        for branch, node in self._nodes.items():
            tokens = revealed((forecast.guess.token for forecast in node.forecasts), drawn)
            forecasts = [
                replace(each, guess=Guess(token, ())) for each, token in zip(node.forecasts, tokens, strict=True)
            ]
            nodes.setdefault(branch := tuple(revealed(branch, drawn)), Node(branch)).forecasts += forecasts
        self._nodes = nodes

    def learn(self, tokens: Sequence[int]) -> None:
        """Calibrate the sources against the tokens that the round gave."""
        for depth, token in enumerate(tokens):
            if (node := self._nodes.get(tuple(tokens[:depth]))) is None:
                return
            for forecast in node.forecasts:
                if forecast.calibration:
                    forecast.calibration.learn(forecast.evidence, forecast.guess.token == token, first=forecast.first)

    def _can_grow(self, node: Node) -> bool:
        return len(node.branch) < self.budget.depth and not self.generation.stops_after(node.branch)

    def _acceptance(self) -> float:
        return self.budget.ranker.calibration(self.generation.mode).acceptance if self.budget.ranker else 0.0

    def _gather_hints(self, node: Node) -> None:
        if min(node.branch, default=0) < 0:  # nobody knows yet what the branch says
            return
        matcher = self.generation.matcher
        forced = matcher.forced(node.branch) if matcher else None
        if forced is not None:  # no ranker is asked about a position whose hint is certain
            node.forecasts.append(Forecast(Guess(forced, ()), 1.0))
        for source in self.budget.hinters:
            guess = source.hint(self.generation, node.branch)
            if guess is None or (matcher and not matcher.allows(node.branch, guess.token)):
                continue
            if source.is_prediction:
                self.predicted.add((*node.branch, guess.token))
            if forced is None:
                calibration = source.calibration(self.generation.mode)
                node.forecasts.append(Forecast(guess, calibration.chance(guess.evidence), calibration, guess.evidence))
        node.hint = max(node.forecasts, key=lambda forecast: forecast.chance, default=None)

    def _weigh(self, node: Node, guesses: Sequence[Guess]) -> list[Forecast]:
        """Forecasts for the ranker's guesses. Whether each agrees with the hint is part of its evidence."""
        assert self.budget.ranker is not None
        calibration, hint = self.budget.ranker.calibration(self.generation.mode), node.hint
        forecasts = []
        for rank, guess in enumerate(guesses):
            agrees, strength = (guess.token == hint.guess.token, hint.chance) if hint else (False, 0.0)
            evidence = (*guess.evidence, float(agrees), strength * agrees, strength * (not agrees))
            forecasts.append(Forecast(guess, calibration.chance(evidence), calibration, evidence, rank == 0))
        node.forecasts += forecasts
        return forecasts

    def _add(self, parent: Node, forecast: Forecast) -> Node:
        branch = (*parent.branch, forecast.guess.token)
        node = Node(branch, parent, forecast.chance, parent.reach * forecast.chance, forecast.guess.proposal)
        self._nodes[branch] = node
        return node


def draft_of(nodes: Iterable[Node]) -> Draft:
    """The draft that holds these nodes. They come parents first, without the root."""
    draft = Draft()
    indices: dict[Branch, int] = {(): ROOT}
    for node in nodes:
        indices[node.branch] = draft.add(node.branch[-1], indices[node.branch[:-1]], node.proposal)
    return draft
