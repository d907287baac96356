"""The drafter, which the engine asks for each round's drafts."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from foredraft.core import Array, Draft
from foredraft.drafters.builder import DraftBuilder
from foredraft.drafters.chain import ChainBuilder
from foredraft.drafters.generation import Generation
from foredraft.drafters.planner import Planner, RoundBudget
from foredraft.drafters.source import Branch, DraftSource, Question
from foredraft.drafters.tree import TreeBuilder
from foredraft.engine.costs import PassCosts
from foredraft.errors import GenerationError


class Drafter:
    """Combines the guesses of all the sources into one draft for each generation, as the planner allows."""

    def __init__(self, sources: Sequence[DraftSource], target_costs: PassCosts, *, trees: bool = True) -> None:
        """`trees` says whether the target can score a draft with branches."""
        self._trees = trees
        self.sources = sources
        self._rankers = [source for source in sources if source.is_ranker]
        self._planner = Planner(sources, target_costs)
        self._builders: dict[Generation, DraftBuilder] = {}

    def cache_bytes(self, tokens: int) -> int:
        return sum(source.cache_bytes(tokens) for source in self.sources)

    def open(self, generation: Generation) -> None:
        if self._drafts_for(generation):
            for source in self.sources:
                source.open(generation)

    def close(self, generation: Generation, *, keep: bool) -> None:
        self._builders.pop(generation, None)
        for source in self.sources:
            source.close(generation, keep=keep)

    def read_prompt(self, generation: Generation, rows: int, batch: int) -> None:
        """Let rankers read `rows` more of a prompt alongside the target. `batch` counts the running requests.

        One that skips the prompt catches up later, if that will pay.
        """
        if not self._drafts_for(generation):
            return
        rankers = self._rankers[:1]
        if generation.lookahead is None:
            rankers = [
                r for r in self._rankers if r.reads_prompts and self._planner.repays_reading(r, generation, batch)
            ]
        for ranker in rankers:
            ranker.read_prompt(generation, rows)

    def propose(
        self, generations: Sequence[Generation], rows: int, context: int
    ) -> dict[Generation, Draft | GenerationError]:
        """A draft for each generation that gets one, or why its drafter failed.

        `rows` and `context` describe the target's coming pass without any drafts.
        """
        generations = [generation for generation in generations if self._drafts_for(generation)]
        self._builders = {}
        if not generations:
            return {}
        for generation, budget in zip(generations, self._planner.budgets(generations, rows, context), strict=True):
            self._builders[generation] = self._builder(generation, budget)
        failures = self._grow(list(self._builders.values()))
        for generation, builder in self._builders.items():
            if builder.budget.ranker:
                builder.budget.ranker.end_drafting(generation)
        return {
            generation: failures.get(generation) or builder.draft() for generation, builder in self._builders.items()
        }

    def reveal(self, drawn: Sequence[int]) -> None:
        """Give the tokens that this round's stand-ins stood for."""
        for generation, builder in self._builders.items():
            builder.reveal(drawn)
            if builder.budget.ranker:
                builder.budget.ranker.reveal(generation, drawn)

    def study(self, generation: Generation, draft: Draft, logits: Array) -> None:
        if generation in self._builders:
            for source in self.sources:
                source.study(generation, draft, logits)

    def predicted(self, generation: Generation) -> Collection[Branch]:
        """The branches of this round whose last token the request's prediction suggested."""
        builder = self._builders.get(generation)
        return builder.predicted if builder else ()

    def observe(self, new_tokens: dict[Generation, Sequence[int]], seconds: float | None) -> None:
        """Learn from the round's tokens. `seconds` is None if the round also read a prompt."""
        for generation, builder in self._builders.items():
            builder.learn(new_tokens.get(generation, ()))
        if self._builders and new_tokens and seconds is not None:
            self._planner.observe(sum(map(len, new_tokens.values())) / len(new_tokens), seconds)

    def _drafts_for(self, generation: Generation) -> bool:
        return bool(self.sources or generation.matcher) and generation.lookahead != 0 and generation.remaining > 1

    def _builder(self, generation: Generation, budget: RoundBudget) -> DraftBuilder:
        if self._trees and generation.lookahead is None and generation.verifier.coupled:
            return TreeBuilder(generation, budget)
        return ChainBuilder(generation, budget)

    def _grow(self, builders: list[DraftBuilder]) -> dict[Generation, GenerationError]:
        """Step each ranker, for all the builders that use it at once, until none has a question left."""
        failures = {}
        while builders:
            questions: dict[DraftBuilder, Question] = {}
            for builder in builders:
                try:
                    if question := builder.question():
                        questions[builder] = question
                except GenerationError as error:
                    failures[builder.generation] = error
            builders = list(questions)
            for ranker in self._rankers:
                if asking := [builder for builder in builders if builder.budget.ranker is ranker]:
                    for builder, answer in zip(asking, ranker.rank([questions[s] for s in asking]), strict=True):
                        for branch, guesses in zip(questions[builder].branches, answer, strict=True):
                            builder.hear(branch, guesses)
        return failures
