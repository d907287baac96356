"""The engine's one drafter: all the sources, combined under the planner."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from foredraft.core import Draft
from foredraft.drafters.chain import ChainSketch
from foredraft.drafters.generation import Generation
from foredraft.drafters.model import ModelSource
from foredraft.drafters.planner import Planner, Terms
from foredraft.drafters.sketch import Sketch
from foredraft.drafters.source import Branch, Question, Source
from foredraft.drafters.tree import TreeSketch
from foredraft.engine.costs import PassCosts
from foredraft.errors import GenerationError


class Drafter:
    def __init__(self, sources: Sequence[Source], target_costs: PassCosts, *, trees: bool = True) -> None:
        """`trees` says whether the target can score a draft with branches."""
        self._trees = trees
        self.sources = sources
        self._models = [source for source in sources if isinstance(source, ModelSource)]
        self._planner = Planner(sources, target_costs)
        self._sketches: dict[Generation, Sketch] = {}

    def cache_bytes(self, tokens: int) -> int:
        return sum(source.cache_bytes(tokens) for source in self.sources)

    def open(self, generation: Generation) -> None:
        if self._drafts_for(generation):
            for source in self.sources:
                source.open(generation)

    def close(self, generation: Generation, *, keep: bool) -> None:
        self._sketches.pop(generation, None)
        for source in self.sources:
            source.close(generation, keep=keep)

    def read_prompt(self, generation: Generation, rows: int, batch: int) -> None:
        """`batch` counts the running requests. A model that sits the prompt out catches up later, if that will pay."""
        if not self._drafts_for(generation):
            return
        models = self._models[:1]
        if generation.lookahead is None:
            models = [m for m in self._models if m.is_small and self._planner.repays_reading(m, generation, batch)]
        for model in models:
            model.read_prompt(generation, rows)

    def propose(
        self, generations: Sequence[Generation], rows: int, context: int
    ) -> dict[Generation, Draft | GenerationError]:
        """A draft for each generation that gets one, or why its drafter failed.

        `rows` and `context` describe the target's coming pass without any drafts.
        """
        generations = [generation for generation in generations if self._drafts_for(generation)]
        self._sketches = {}
        if not generations:
            return {}
        for generation, terms in zip(generations, self._planner.terms(generations, rows, context), strict=True):
            self._sketches[generation] = self._sketch(generation, terms)
        failures = self._grow(list(self._sketches.values()))
        for generation, sketch in self._sketches.items():
            if sketch.terms.model:
                sketch.terms.model.end_drafting(generation)
        return {generation: failures.get(generation) or sketch.draft() for generation, sketch in self._sketches.items()}

    def predicted(self, generation: Generation) -> Collection[Branch]:
        """The branches of this round whose last token the request's prediction suggested."""
        sketch = self._sketches.get(generation)
        return sketch.predicted if sketch else ()

    def observe(self, new_tokens: dict[Generation, Sequence[int]], seconds: float | None) -> None:
        """Learn from the round's tokens. `seconds` is None if the round also read a prompt."""
        for generation, sketch in self._sketches.items():
            sketch.learn(new_tokens.get(generation, ()))
        if self._sketches and new_tokens and seconds is not None:
            self._planner.observe(sum(map(len, new_tokens.values())) / len(new_tokens), seconds)

    def _drafts_for(self, generation: Generation) -> bool:
        return bool(self.sources or generation.matcher) and generation.lookahead != 0 and generation.remaining > 1

    def _sketch(self, generation: Generation, terms: Terms) -> Sketch:
        if self._trees and generation.lookahead is None and generation.verifier.coupled:
            return TreeSketch(generation, terms)
        return ChainSketch(generation, terms)

    def _grow(self, sketches: list[Sketch]) -> dict[Generation, GenerationError]:
        """Step each model, for all the sketches that use it at once, until none has a question left."""
        failures = {}
        while sketches:
            questions: dict[Sketch, Question] = {}
            for sketch in sketches:
                try:
                    if question := sketch.question():
                        questions[sketch] = question
                except GenerationError as error:
                    failures[sketch.generation] = error
            sketches = list(questions)
            for model in self._models:
                if asking := [sketch for sketch in sketches if sketch.terms.model is model]:
                    for sketch, answer in zip(asking, model.guess([questions[s] for s in asking]), strict=True):
                        for branch, guesses in zip(questions[sketch].branches, answer, strict=True):
                            sketch.hear(branch, guesses)
        return failures
