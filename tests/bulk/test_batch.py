from contextlib import closing
from operator import attrgetter

import pytest

from foredraft import LLM
from foredraft.bulk import Item, run_batch
from foredraft.errors import GenerationError, RequestError

OPTIONS = {"seed": 3, "ignore_eos": True}
PROMPT_OF = attrgetter("prompt")


def items_with(*prompts):
    return [Item(line, prompt=prompt) for line, prompt in enumerate(prompts, 1)]


def endings(llm, items, size, **options):
    outputs = run_batch(llm._session, items, PROMPT_OF, OPTIONS | options, size)
    return {item.line: end for item, output in outputs if (end := getattr(output, "result", output))}


def test_short_items_pass_a_long_one(llm):
    # A reply runs to the end of the context, so the longer the prompt, the sooner it ends.
    items = items_with([7], *([token] * (llm.max_context - 3) for token in range(10, 16)))
    ended = endings(llm, items, size=2)
    assert list(ended) == [2, 3, 4, 5, 6, 7, 1]
    for item in items:
        assert ended[item.line].token_ids == llm.generate(item.prompt, **OPTIONS).token_ids


def test_every_pass_serves_a_full_batch(llm, monkeypatch):
    target, sizes = llm._session.engine.target, []
    forward = target.forward
    monkeypatch.setattr(target, "forward", lambda feeds: sizes.append(len(feeds)) or forward(feeds))
    endings(llm, items_with(*([token] for token in range(10, 30))), size=4, max_tokens=6, use_cache=False)
    assert sizes == [4] * (5 * 6)


def test_a_failing_item_harms_no_other(model, llm):
    class Fussy:
        def propose(self, token_ids, max_tokens):
            return ["not a token"] if token_ids[0] == 11 else []

    items = items_with([11], [10], [10**6], [11, 5], [12])
    with LLM(model, draft=Fussy(), lookahead=2, threads=1) as fussy:
        ended = endings(fussy, items, size=3, max_tokens=8)
    assert [type(ended[line]) for line in (1, 3, 4)] == [GenerationError, RequestError, GenerationError]
    for item in (items[1], items[4]):
        assert ended[item.line].token_ids == llm.generate(item.prompt, max_tokens=8, **OPTIONS).token_ids


def test_a_bad_option_fails_the_run_and_not_each_item(llm):
    with pytest.raises(RequestError, match="stop_token_ids"):
        endings(llm, items_with([10]), size=1, stop_token_ids=[10**6])


def test_stopping_early_cancels_the_rest(llm):
    scheduler = llm._session.engine.scheduler
    with closing(run_batch(llm._session, items_with([10], [11]), PROMPT_OF, OPTIONS, 2)) as outputs:
        next(outputs)
        assert len(scheduler.running) == 2
    assert not scheduler.running
