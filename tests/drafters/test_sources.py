"""A new kind of source needs only the DraftSource interface."""

from collections import defaultdict
from itertools import pairwise

import pytest

from foredraft.drafters import DraftSource
from foredraft.drafters.calibration import Prior
from foredraft.drafters.source import Guess, Price
from tests.support.scripted import Rig, ScriptedModel, babbling, output, small

RULE, PROMPT = babbling(among=range(10, 13)), [10, 11, 12]


class Successors(DraftSource):
    """A ranker with no model, which guesses the tokens that have followed the last one before."""

    is_ranker = True

    def prior(self, mode):
        return Prior(0.6, (-0.5, 0.0, 0.0, 0.0))

    def open(self, generation):
        pass

    def close(self, generation, *, keep):
        pass

    def price(self, generation, batch):
        return Price()

    def rank(self, questions):
        return [[self._after(question, branch) for branch in question.branches] for question in questions]

    def _after(self, question, branch):
        text, successors = [*question.generation.tokens, *branch], defaultdict(set)
        for token, successor in pairwise(text):
            successors[token].add(successor)
        return [Guess(token, ()) for token in sorted(successors[text[-1]])[: question.count]]


@pytest.mark.parametrize("others", [[], ["lookup"], [small(babbling(5), size=0.5)]], ids=["alone", "hinter", "ranker"])
def test_a_ranker_that_is_no_model_grows_trees_and_leaves_the_text_alone(others):
    source = Successors()
    rig = Rig(ScriptedModel(RULE, free_rows=32), *others, source)
    result = rig.llm.generate(PROMPT, seed=1, max_tokens=80)

    assert output(result) == output(Rig(RULE).llm.generate(PROMPT, seed=1, max_tokens=80))
    assert any(len(set(feed.parents)) < len(feed.parents) for feeds in rig.target.passes for feed in feeds)
    assert result.stats.target_calls < 50
    assert source.calibration("coupled").acceptance != 0.6
