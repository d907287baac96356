"""Drafting a tree: grow where a guess is likeliest to be needed, then keep the guesses that are worth a row.

Taking guesses back is exact only when the target's pick does not depend on the draft: greedy, or coupled.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from foredraft.core import Draft
from foredraft.drafters.builder import DraftBuilder, Node, draft_of
from foredraft.drafters.generation import Generation
from foredraft.drafters.planner import RoundBudget
from foredraft.drafters.source import Branch, Guess, Question

_GUESSES = 4
"""How many the ranker offers at each position."""
_WIDEST_STEP = 4
_MOST_NODES = 128
_LEAST_REACH = 0.03
_FOLLOW_ON = 1.5
"""A right guess is worth more than its own token, as it opens the way to others."""


class TreeBuilder(DraftBuilder):
    def __init__(self, generation: Generation, budget: RoundBudget) -> None:
        super().__init__(generation, budget)
        self._consulted: set[Node] = set()
        self._asked: set[Node] = set()
        cheapest_row = min((later - earlier for earlier, later in pairwise(budget.row_prices)), default=0.0)
        self._least_reach = min(max(cheapest_row, _LEAST_REACH), 1.0)
        """No guess below a less likely node could earn its row, so a full batch spends no time on looking for one."""

    def question(self) -> Question | None:
        self._follow_hints()
        root, budget = self._nodes[()], self.budget
        if budget.ranker is None or len(self._nodes) > _MOST_NODES:
            return None

        kept = self._worth_a_row()
        # A new guess has to pay for another row, or push out the weakest one.
        row_price = min(budget.next_row_price(len(kept)), kept[-1].reach if kept else 1.0)
        gains = [
            (self._gain_from_asking(node, row_price), node.branch)
            for node in (root, *kept)
            if node not in self._asked and self._can_grow(node)
        ]
        gains = [gain for gain in sorted(gains, reverse=True)[:_WIDEST_STEP] if gain[0] > budget.extra_row_price]
        if not gains or sum(gain for gain, _ in gains) < budget.step_price + (len(gains) - 1) * budget.extra_row_price:
            return None
        return Question(self.generation, sorted((branch for _, branch in gains), key=len), _GUESSES)

    def hear(self, branch: Branch, guesses: Sequence[Guess]) -> None:
        node = self._nodes[branch]
        self._asked.add(node)
        if guesses and guesses[0].token < 0:
            # A stand-in may be the hint's own token. So the hint keeps its chance, and they share what it leaves.
            for forecast in self._weigh(node, guesses):
                self._add(node, forecast).chance *= 1 - node.hint.chance if node.hint else 1
            return
        unclaimed = 1.0
        for forecast in sorted(self._weigh(node, guesses), key=lambda forecast: -forecast.chance):
            child = self._nodes.get((*branch, forecast.guess.token)) or self._add(node, forecast)
            child.chance = min(forecast.chance, unclaimed)
            unclaimed -= child.chance
        if node.hint and all(guess.token != node.hint.guess.token for guess in guesses):
            self._nodes[(*branch, node.hint.guess.token)].chance = node.hint.chance * unclaimed

    def draft(self) -> Draft:
        return draft_of(self._worth_a_row())

    def _gain_from_asking(self, node: Node, row_price: float) -> float:
        worth = self._acceptance() * _FOLLOW_ON
        if node.hint and node.reach * node.hint.chance > row_price:
            # The hint has a row already. The ranker helps only if the hint is wrong, and then takes that row.
            return worth * node.reach * (1 - node.hint.chance)
        return worth * (node.reach - row_price)

    def _follow_hints(self) -> None:
        """Bring each node's reach up to date, and extend the promising ones as far as the hints go."""
        nodes = list(self._nodes.values())
        for node in nodes:
            if node.parent:
                node.reach = node.parent.reach * node.chance
            if node not in self._consulted and node.reach >= self._least_reach and self._can_grow(node):
                self._consulted.add(node)
                self._gather_hints(node)
                if node.hint:
                    nodes.append(self._add(node, node.hint))

    def _worth_a_row(self) -> list[Node]:
        """The likeliest nodes, as many as give the largest surplus. The stable sort keeps parents first."""
        prices = self.budget.row_prices
        nodes = sorted(self._nodes.values(), key=lambda node: -node.reach)[1 : len(prices)]
        nodes = [node for node in nodes if node.reach >= _LEAST_REACH]
        tokens = accumulate((node.reach for node in nodes), initial=0.0)
        surpluses = [expected - price for expected, price in zip(tokens, prices, strict=False)]
        return nodes[: surpluses.index(max(surpluses))]
