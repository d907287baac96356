"""Generating under a grammar: the text, its distribution, and the work saved."""

import json
import re
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

from foredraft import LLM, GenerationError
from foredraft.grammar import MaskAllowance, Matcher
from tests.grammar.schemas import PERSON
from tests.sampling.toys import fit
from tests.support.enumeration import enumerate_law, total_variation
from tests.support.scripted import (
    EOS,
    Foreign,
    Proposer,
    Rig,
    ScriptedModel,
    SelfCopy,
    babbling,
    blurred,
    favouring,
    ids,
    output,
    random_text,
    small,
)

RULE, PROMPT = cache(babbling(among=range(300))), random_text(12)
every_verifier = pytest.mark.parametrize("verifier", ["rejection", "block", "coupled"])


def assert_person(text):
    person = json.loads(text)
    assert list(person) == PERSON["required"]
    assert len(person["name_of_the_person"]) <= 6 and person["age_in_whole_years"] in range(121)
    assert person["kind"] in ("wizard", "witch")


@every_verifier
@pytest.mark.parametrize("lookahead", [0, 5, "auto"])
def test_a_babbling_model_writes_valid_json(verifier, lookahead):
    rig = Rig(RULE, small(blurred(RULE)), "lookup", verifier=verifier, lookahead=lookahead)
    for result in rig.llm.generate_batch([PROMPT, PROMPT[:5]], json_schema=json.dumps(PERSON), seed=3):
        assert_person(result.text)
        assert result.finish_reason == "stop"


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 1, "top_p": 0.9, "frequency_penalty": 0.5}])
@pytest.mark.parametrize("grammar", [{"json_schema": PERSON}, {"regex": r"([a-e]{1,3}, the ){4}\d+"}])
def test_no_draft_changes_the_text(grammar, sampling):
    options = {"max_tokens": 90, "logprobs": 1, **grammar, **sampling}
    plain = Rig(RULE).llm.generate(PROMPT, lookahead=0, **options)
    wrong = Proposer(lambda token_ids, max_tokens: [EOS, 3, 299])
    for drafts in [small(blurred(RULE)), "lookup"], [SelfCopy(RULE, size=0.1)], [Foreign(RULE, size=0.02)], [wrong]:
        rig = Rig(ScriptedModel(RULE, free_rows=24), *drafts)
        result = rig.llm.generate(PROMPT, **options)
        assert output(result) == output(plain)
        assert result.stats.accepted


X, Y, Z = ids("xyz")
PATTERN, TEXTS = "x[yz]|[yz]x[xy]?", ["xy", "xz", "yx", "zx", "yxx", "yxy", "zxx", "zxy"]
TARGET, DRAFT = (cache(babbling(seed, [X, Y, Z, EOS], spread=0.8)) for seed in (1, 2))
START = [Y, X, Y, Z, X, X, Z]


def masked_law(text="", tokens=()):
    """Each step's distribution renormalised over what can still become one of TEXTS, worked out without llguidance."""
    options = {
        ids(whole[len(text)])[0]: whole[len(text)] for whole in TEXTS if whole.startswith(text) and whole != text
    }
    if not options:
        return {tokens: 1.0}
    options |= {EOS: None} if text in TEXTS else {}
    law = {}
    for token, chance in zip(options, softmax(TARGET((*START, *tokens))[list(options)].astype(float)), strict=True):
        rest = {(*tokens, EOS): 1.0} if token == EOS else masked_law(text + options[token], (*tokens, token))
        law |= {whole: chance * share for whole, share in rest.items()}
    return law


@pytest.mark.parametrize("verifier", ["rejection", "block"])
@pytest.mark.parametrize("lookahead", [3, "auto"])
def test_the_exact_law_is_the_masked_targets(verifier, lookahead, monkeypatch):
    drafted = set()

    def run(noise):
        monkeypatch.setattr("foredraft.engine.request.Noise", lambda seed, choice: noise)
        target = ScriptedModel(TARGET, free_rows=32)
        llm = Rig(target, small(DRAFT, size=0.01), "lookup", verifier=verifier, lookahead=lookahead).llm
        llm.generate(START, max_tokens=0)  # caches the prompt and times a pass, so the first round drafts too
        result = llm.generate(START, regex=PATTERN)
        drafted.update(target.draft_lengths)
        return tuple(result.token_ids)

    assert total_variation(enumerate_law(run), masked_law()) < 1e-6
    assert {2, 3} <= drafted


def test_coupled_trees_fit_the_masked_target():
    rig = Rig(ScriptedModel(TARGET, free_rows=4000), small(DRAFT, size=0.001, free_rows=4000), "lookup")
    rig.llm.generate(START, max_tokens=0)
    requests = rig.session.choices(START, rig.session.options({"regex": PATTERN, "seed": 1}), 300)
    samples, law = [tuple(rig.session.run([request])[0][-1].result.token_ids) for request in requests], masked_law()

    assert any(len(set(feed.parents)) < len(feed.parents) for feeds in rig.target.passes for feed in feeds)
    assert fit(samples, law) > 0.001
    assert fit(samples, dict.fromkeys(law, 1 / len(law))) < 0.001


@every_verifier
@pytest.mark.parametrize("lookahead", [8, "auto"])
def test_forced_tokens_need_no_draft_model(verifier, lookahead, monkeypatch):
    monkeypatch.setattr("foredraft.drafters.planner._PROBE_SHARE", 0.0)
    text, draft = "0123456789" * 6, small(babbling(5))
    rig = Rig(RULE, draft, verifier=verifier, lookahead=lookahead)
    result = rig.llm.generate(PROMPT, regex=text)

    assert (result.text, result.stats.new_tokens) == (text, 60)
    assert result.stats.accepted == result.stats.drafted and result.stats.target_calls <= 8
    assert not any(feed.want for feeds in draft.passes for feed in feeds)


def test_the_draft_is_masked_too():
    def torn(history):
        return favouring(X, Y if len(history) % 2 else Z)

    stats = Rig(torn, small(torn), lookahead=4).greedy(PROMPT, regex="[yz]{40}").stats
    assert stats.accepted == stats.drafted == 32


def test_no_row_goes_to_a_guess_that_the_grammar_rules_out():
    rig = Rig(RULE, Proposer(lambda token_ids, max_tokens: [X] * max_tokens), lookahead=4)
    assert rig.greedy(PROMPT, regex="[yz]{10}").stats.drafted == 0


@every_verifier
@pytest.mark.parametrize("options", [{}, {"max_tokens": 4}, {"min_tokens": 9}, {"ignore_eos": True}])
def test_a_grammar_that_ends_inside_a_block_ends_the_text(verifier, options):
    rig = Rig(RULE, small(RULE), verifier=verifier, lookahead=8)
    (delta,) = rig.llm.stream(PROMPT, regex=r"\d{4}", logprobs=0, **options)
    result = delta.result
    assert re.fullmatch("[0-9]{4}", result.text) and result.finish_reason == "stop"
    assert len(result.token_ids) == len(result.logprobs) == len(delta.origins) == 4


@every_verifier
def test_a_grammar_of_the_empty_text_gives_it(verifier):
    result = Rig(RULE, small(RULE), verifier=verifier, lookahead=3).llm.generate(PROMPT, regex="x{0}")
    assert (result.token_ids, result.finish_reason) == ([], "stop")


def test_an_end_token_waits_for_the_grammar_and_for_min_tokens():
    rig = Rig(lambda history: favouring(EOS, X))
    assert rig.greedy(PROMPT, regex="x{2,}").token_ids == [X, X, EOS]
    assert rig.greedy(PROMPT, regex="x{2,}", min_tokens=4).token_ids == [X] * 4 + [EOS]
    assert rig.greedy(PROMPT, regex="x{2,}", max_tokens=1).finish_reason == "length"


def test_logprobs_stay_the_raw_models():
    (entry,) = Rig(RULE).greedy(PROMPT, regex="x", logprobs=0).logprobs
    assert entry.logprob == pytest.approx(np.log(softmax(RULE(tuple(PROMPT))))[X], abs=1e-5)


def test_a_request_that_gave_up_its_cache_finds_its_place_in_the_grammar():
    rig = Rig(RULE, small(RULE))
    stream = rig.llm.stream(PROMPT, json_schema=PERSON, seed=1)
    for _ in range(3):
        next(stream)
    rig.engine.scheduler.suspend(stream._request)
    assert output(list(stream)[-1].result) == output(rig.llm.generate(PROMPT, json_schema=PERSON, seed=1))


def test_a_dead_end_fails_only_its_own_request():
    rig = Rig(RULE, small(RULE))
    bystander = rig.llm.stream(PROMPT, json_schema=PERSON, seed=1)
    next(bystander)
    with pytest.raises(GenerationError, match="ruled out"):
        rig.llm.generate(PROMPT, regex="xyz", logit_bias={Z: -np.inf})
    assert_person(list(bystander)[-1].result.text)


def test_a_schema_may_choose_its_own_layout():
    compact = PERSON | {"x-guidance": {"item_separator": ",", "key_separator": ":"}}
    assert Rig(RULE).greedy(PROMPT, json_schema=PERSON).text.startswith('{"name_of_the_person": "')
    assert Rig(RULE).greedy(PROMPT, json_schema=compact).text.startswith('{"name_of_the_person":"')


def test_a_required_call_wraps_a_schema():
    tool, chat = {"name": "greet", "parameters": PERSON}, [{"role": "user", "content": "Hello"}]
    (call,) = Rig(RULE).llm.generate(chat, tools=[tool], tool_choice="required", seed=1).tool_calls
    assert_person(json.dumps(call.arguments, ensure_ascii=False))


def test_a_native_model_with_padded_embeddings(checkpoint):
    llm = LLM(checkpoint(vocab_size=320), draft=[checkpoint(perturb=0.1), "lookup"], threads=1)
    drafted, plain = (llm.generate(PROMPT, json_schema=PERSON, seed=1, lookahead=count) for count in (6, 0))
    assert_person(plain.text)
    assert output(drafted) == output(plain)


@pytest.fixture
def slow_masks(monkeypatch):
    """A clock on which every mask takes a tenth of a second."""
    clock, place_of = SimpleNamespace(now=0.0), Matcher._place_of

    def slowly(self, parser):
        clock.now += 0.1
        return place_of(self, parser)

    monkeypatch.setattr(Matcher, "_place_of", slowly)
    monkeypatch.setattr("foredraft.grammar.matcher.time", SimpleNamespace(thread_time=lambda: clock.now))
    return clock


@pytest.mark.parametrize("lookahead", [0, 16, "auto"])
def test_slow_grammars_take_turns_and_hold_up_no_other_request(slow_masks, lookahead):
    options = {"regex": "[a-e]{6}", "seed": 1, "max_tokens": 6}
    rig = Rig(ScriptedModel(RULE, free_rows=400), small(blurred(RULE)), lookahead=lookahead)
    session = rig.session
    slow = session.choices(PROMPT, session.options(options), 24)
    plain = session.request(PROMPT, session.options({"max_tokens": 500, "ignore_eos": True, "lookahead": 0}))
    session.submit([plain, *slow])
    while not all(request.matcher or request.done for request in slow):
        session.step()
    while not all(request.done for request in slow):
        start, generated = slow_masks.now, plain.generated
        session.step()
        assert slow_masks.now - start < 0.35 and plain.generated == generated + 1

    unhurried = Rig(RULE, lookahead=0).session
    for choice, request in enumerate(slow):
        (deltas,) = unhurried.run(unhurried.choices(PROMPT, unhurried.options(options), 24)[choice : choice + 1])
        assert output(request.outbox[-1].result) == output(deltas[-1].result)


@pytest.mark.parametrize("verifier", ["rejection", "block"])
def test_a_draft_that_slow_masks_cut_short_keeps_the_law(verifier, slow_masks, monkeypatch):
    def run(noise):
        slow_masks.now = 0.0
        monkeypatch.setattr("foredraft.engine.request.Noise", lambda seed, choice: noise)
        monkeypatch.setattr("foredraft.engine.request.MaskAllowance", lambda: MaskAllowance(0.05))
        return tuple(
            Rig(TARGET, small(DRAFT), verifier=verifier, lookahead=3).llm.generate(START, regex=PATTERN).token_ids
        )

    assert total_variation(enumerate_law(run), masked_law()) < 1e-6
