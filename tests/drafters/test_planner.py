"""What the planner chooses, and what that is worth, on a clock that only passes move."""

from statistics import mean
from types import SimpleNamespace

import numpy as np
import pytest

from foredraft.drafters.planner import Planner
from foredraft.engine.costs import PassCosts
from tests.support.scripted import (
    STEP,
    Proposer,
    Rig,
    ScriptedModel,
    SelfCopy,
    babbling,
    blurred,
    other_than,
    random_text,
    recalling,
    reciting,
    small,
)

TEXT = random_text(1400)
PROMPT = TEXT[:100]
RIGHT, WRONG = reciting(TEXT), reciting(TEXT, lambda position: True)

either_sketch = pytest.mark.parametrize("verifier", ["coupled", "block"])


def wrong_at_random(share):
    return reciting(TEXT, (np.random.default_rng(0).random(len(TEXT) + 1) < share).__getitem__)


def seconds(rig, max_tokens=200, prompt=PROMPT, **options):
    start = rig.meter.now
    result = rig.llm.generate(prompt, max_tokens=max_tokens, **{"temperature": 0, **options})
    assert result.stats.new_tokens == max_tokens
    return rig.meter.now - start


def speed_up(rig, allowance=0.0, **options):
    """Against plain decoding, end to end."""
    plain = Rig(ScriptedModel(rig.target.rule, free_rows=rig.target.free_rows))
    return seconds(plain, **options) / (seconds(rig, **options) - allowance)


def slow_drafter(steps, guess):
    """A rig whose user's drafter takes `steps(call)` plain steps over each call."""
    calls = []

    def propose(token_ids, max_tokens):
        rig.meter.now += STEP * steps(len(calls))
        calls.append(len(token_ids))
        return [guess(token) for token in TEXT[len(token_ids) : len(token_ids) + max_tokens]]

    rig = Rig(RIGHT, Proposer(propose))
    return rig


@either_sketch
def test_drafts_are_long_when_rows_are_cheap_and_the_draft_is_right(verifier):
    rig = Rig(ScriptedModel(RIGHT, free_rows=48), small(RIGHT, size=0.01), verifier=verifier)
    assert speed_up(rig, max_tokens=400) > 8
    assert mean(rig.target.draft_lengths[-6:-1]) >= 16


@either_sketch
def test_drafts_are_shorter_when_rows_are_dear(verifier):
    def length(free_rows):
        rig = Rig(ScriptedModel(RIGHT, free_rows=free_rows), small(wrong_at_random(0.2)), verifier=verifier)
        seconds(rig)
        return mean(rig.target.draft_lengths[10:])

    assert length(2) < 0.7 * length(16)


@either_sketch
def test_drafts_are_shorter_in_a_large_batch(verifier):
    def length(batch):
        rig = Rig(RIGHT, small(wrong_at_random(0.2)), verifier=verifier)
        rig.llm.generate_batch([TEXT[: 5 + index] for index in range(batch)], temperature=0, max_tokens=60)
        return mean(rig.target.draft_lengths)

    assert length(16) < 0.5 * length(1)


@either_sketch
@pytest.mark.parametrize("wrong_share", [0.1, 0.3])
def test_the_planner_keeps_up_with_the_best_fixed_lookahead(verifier, wrong_share):
    def time(lookahead):
        return seconds(Rig(RIGHT, small(wrong_at_random(wrong_share)), verifier=verifier, lookahead=lookahead), 400)

    assert min(map(time, (2, 4, 6, 9))) / time("auto") > 0.93


@either_sketch
@pytest.mark.parametrize("size", [0.04, 0.09])
@pytest.mark.parametrize("rule", [WRONG, babbling(5)], ids=["sure", "unsure"])
def test_a_useless_draft_costs_its_prefill_and_under_five_percent(verifier, size, rule):
    draft = small(rule, size=size)
    assert speed_up(Rig(RIGHT, draft, "lookup", verifier=verifier), allowance=draft.seconds(len(PROMPT))) >= 0.95


@either_sketch
@pytest.mark.parametrize("size", [0.3, 1.0])
@pytest.mark.parametrize("rule", [RIGHT, WRONG], ids=["right", "wrong"])
@pytest.mark.parametrize("prompt_length", [10, 800])
def test_a_large_draft_costs_under_five_percent_with_its_prefill(verifier, size, rule, prompt_length):
    rig = Rig(RIGHT, ScriptedModel(rule, size=size), "lookup", verifier=verifier)
    assert speed_up(rig, prompt=TEXT[:prompt_length]) >= 0.95


@pytest.mark.parametrize("verifier", ["coupled", "block", "rejection"])
def test_a_high_temperature_is_no_slower(verifier):
    rule = babbling()
    assert speed_up(Rig(rule, small(blurred(rule, 6)), "lookup", verifier=verifier), temperature=2, seed=1) >= 0.95


@pytest.mark.parametrize("steps", [0.05, 0.5, 3])
def test_a_slow_and_useless_user_drafter_costs_under_five_percent(steps):
    assert speed_up(slow_drafter(lambda call: steps, other_than)) >= 0.95


def test_a_slow_but_right_user_drafter_is_used():
    assert speed_up(slow_drafter(lambda call: 2, int)) > 1.8


def test_a_user_drafter_is_not_written_off_for_a_slow_first_call():
    assert speed_up(slow_drafter(lambda call: 0.01 if call else 20, int), max_tokens=1200) > 1.3


@either_sketch
@pytest.mark.parametrize("size", [0.04, 0.09, 0.25])
def test_drafting_stops_when_it_does_not_pay_and_resumes_when_it_does(verifier, size):
    draft = small(recalling(TEXT, lambda position: 200 <= position < 500), size=size)
    rig = Rig(RIGHT, draft, verifier=verifier)
    position, times = len(PROMPT), {}
    for delta in rig.llm.stream(PROMPT, temperature=0, max_tokens=1200):
        times |= dict.fromkeys(range(position, position := position + len(delta.token_ids)), rig.meter.now)

    def rate(start, stop):
        return STEP * (stop - start) / (times[stop] - times[start])

    assert rate(120, 190) > 1.5
    assert rate(300, 499) > 0.96
    assert rate(1100, 1299) > 1.5


@either_sketch
@pytest.mark.parametrize("size", [0.04, 0.25])
def test_a_draft_that_failed_on_one_request_is_used_again_on_later_ones(verifier, size):
    rig = Rig(RIGHT, small(recalling(TEXT), size=size), verifier=verifier)
    rig.target.rule = babbling(7)
    seconds(rig, use_cache=False)
    rig.target.rule = RIGHT
    for _ in range(4):
        seconds(rig, use_cache=False)
    assert speed_up(rig, use_cache=False) > 1.4


@either_sketch
def test_a_long_lookup_match_skips_the_model(verifier):
    passage = random_text(300)
    rule = reciting(passage * 2)
    draft = small(rule)
    rig = Rig(rule, draft, "lookup", verifier=verifier)
    stream = rig.llm.stream(passage + passage[:40], temperature=0, max_tokens=250)
    for _ in range(4):
        next(stream)
    draft.passes.clear()
    deltas = list(stream)
    assert mean(len(delta.token_ids) for delta in deltas) > 8
    assert len(draft.passes) <= len(deltas) / 4


def test_every_pass_serves_a_request():
    draft = small(RIGHT)
    rig = Rig(RIGHT, draft, "lookup")
    assert not rig.target.passes and not draft.passes
    stats = rig.greedy(PROMPT[:10], max_tokens=50).stats
    assert len(rig.target.passes) == stats.target_calls
    assert rig.target.draft_lengths[0] == 0, "nothing holds up the first token"
    assert stats.target_calls < 12, "and learning the costs does not hold up the drafting"


def test_a_tree_catches_the_drafts_second_guess():
    rule = babbling(spread=4)

    def tokens_per_call(verifier):
        rig = Rig(ScriptedModel(rule, free_rows=24), small(blurred(rule, 2)), verifier=verifier)
        stats = rig.greedy(PROMPT, max_tokens=300).stats
        return stats.new_tokens / stats.target_calls

    assert tokens_per_call("coupled") > 1.15 * tokens_per_call("block")


@pytest.mark.parametrize("lookahead", [4, "auto"])
def test_the_self_draft_never_prefills_and_has_no_cache(lookahead):
    copy = SelfCopy(wrong_at_random(0.05), size=0.3)
    rig = Rig(RIGHT, copy, lookahead=lookahead)
    assert speed_up(rig) > 1.4
    assert copy.known_rows == 0
    assert {feed.cache.model for feeds in copy.passes for feed in feeds} == {rig.target}


def test_lookahead_zero_leaves_the_drafts_alone():
    draft = small(RIGHT)
    rig = Rig(RIGHT, draft, "lookup", Proposer(lambda *_: pytest.fail("asked")))
    assert rig.greedy(PROMPT, max_tokens=20, lookahead=0).stats.drafted == 0
    assert not draft.passes


def test_a_large_draft_catches_up_once_a_conversation_has_shown_that_it_will_repay():
    rig, text, rates = Rig(RIGHT, small(recalling(TEXT), size=0.15)), TEXT[:800], []
    for _ in range(6):
        result = rig.greedy(text, max_tokens=24)
        rates.append(result.stats.new_tokens / result.stats.target_calls)
        text = TEXT[: len(text) + 30]
    assert rates[0] == 1 and min(rates[3:]) > 3


@pytest.mark.parametrize("batch", [8, 16])
def test_a_batch_is_not_slowed_by_drafts_while_its_prompts_are_read(batch):
    def batch_seconds(*drafts):
        rig = Rig(RIGHT, *drafts)
        rig.llm.generate_batch([PROMPT] * batch, temperature=0, max_tokens=40, use_cache=False)
        return rig.meter.now

    allowance = batch * small(RIGHT).seconds(len(PROMPT))
    assert batch_seconds() / (batch_seconds(small(wrong_at_random(0.3))) - allowance) >= 0.95


@pytest.mark.parametrize("free_rows", [2, 4, 8])
@pytest.mark.parametrize("draft_free_rows", [1, 4])
def test_sixteen_clients_lose_nothing_to_drafts_where_few_rows_are_free(free_rows, draft_free_rows):
    def wave_seconds(*drafts):
        rig = Rig(ScriptedModel(RIGHT, free_rows=free_rows), *drafts)
        options = rig.session.options({"temperature": 0, "max_tokens": 48, "use_cache": False})
        for client in range(16):
            rig.session.submit([rig.session.request(TEXT[: 40 + 3 * client], options)])
            if client == 0:  # which seems to be alone
                rig.session.step()
        while rig.session.step():
            pass
        return rig.meter.now

    wrong = (np.random.default_rng(0).random(len(TEXT) + 1) < 0.3).__getitem__
    draft = small(recalling(TEXT, wrong), size=0.06, free_rows=draft_free_rows)
    assert wave_seconds() / wave_seconds(draft, "lookup") >= 0.98


def test_a_confidently_wrong_draft_is_dropped_within_a_few_rounds():
    rig = Rig(RIGHT, small(WRONG, size=0.08))
    rig.greedy(PROMPT, max_tokens=40)
    assert sum(map(bool, rig.target.draft_lengths)) <= 6


def test_short_replies_wake_a_draft_too():
    rig = Rig(babbling(7), small(recalling(TEXT)))
    seconds(rig)
    rig.target.rule = RIGHT
    assert [rig.greedy(PROMPT, max_tokens=6, use_cache=False) for _ in range(25)][-1].stats.accepted >= 3


@pytest.mark.parametrize("verifier", ["rejection", "coupled"])
def test_a_probe_sees_that_a_draft_is_right_about_an_unpredictable_text(verifier):
    def flat(history):
        return np.where(np.arange(300) % 10 == 5, 0.0, -30.0)

    rig = Rig(RIGHT, small(flat), verifier=verifier)
    rig.llm.generate(PROMPT, seed=1, max_tokens=100)
    rig.target.rule = flat
    assert rig.llm.generate(PROMPT, seed=1, max_tokens=100).stats.accepted > 60


def test_a_fixed_lookahead_prefills_only_the_model_that_it_asks():
    first, second = small(RIGHT), small(RIGHT)
    Rig(RIGHT, first, second, lookahead=3).greedy(PROMPT, max_tokens=20)
    assert first.passes and not second.passes


def test_a_round_before_any_pass_is_timed_leaves_prices_alone():
    def row_prices(untimed_rounds):
        costs = PassCosts()
        planner = Planner([], costs)
        generation = SimpleNamespace(remaining=9, lookahead=None, pending=1, generated=2)
        for _ in range(untimed_rounds):
            planner.budgets([generation], 1, 100)
            planner.observe(1, 0.01)
        costs.observe(1, 100, 0.01)
        return planner.budgets([generation], 1, 100)[0].row_prices

    assert row_prices(1) == row_prices(0) and row_prices(0)[-1] > 0
