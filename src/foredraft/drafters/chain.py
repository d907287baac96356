"""Drafting one line of tokens.

This is exact under every verifier, because whether a position is drafted, and by which source, is settled before its
token is drawn, and no drawn token is ever taken back.
"""

from __future__ import annotations

from collections.abc import Sequence

from foredraft.core import Draft
from foredraft.drafters.builder import DraftBuilder, Node, draft_of
from foredraft.drafters.generation import Generation
from foredraft.drafters.planner import RoundBudget
from foredraft.drafters.source import Branch, Guess, Question


class ChainBuilder(DraftBuilder):
    def __init__(self, generation: Generation, budget: RoundBudget) -> None:
        super().__init__(generation, budget)
        self._tip: Node | None = self._nodes[()]

    def question(self) -> Question | None:
        while (tip := self._tip) and self._can_grow(tip):
            self._gather_hints(tip)
            row_price = self.budget.next_row_price(len(tip.branch))
            by_hint = tip.reach * tip.hint.chance - row_price if tip.hint else -1.0
            by_ranker = (
                tip.reach * self._acceptance() - row_price - self.budget.step_price if self.budget.ranker else -1.0
            )
            if by_ranker >= 0 and by_ranker > by_hint:
                return Question(self.generation, [tip.branch], 1)
            self._tip = self._add(tip, tip.hint) if tip.hint and by_hint >= 0 else None
        return None

    def hear(self, branch: Branch, guesses: Sequence[Guess]) -> None:
        tip = self._nodes[branch]
        self._tip = self._add(tip, self._weigh(tip, guesses)[0]) if guesses else None

    def draft(self) -> Draft:
        return draft_of(list(self._nodes.values())[1:])
