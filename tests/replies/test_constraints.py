"""The budget for thinking, and grammars that bind only the answer."""

import json

import pydantic
import pytest

from foredraft import RequestError
from tests.replies.speakers import (
    ASK,
    CALL,
    FORECAST,
    OPENS,
    SKY,
    STYLES,
    Speaker,
    around,
    parse,
    speaker,
    template,
    written,
)
from tests.support import scripted

RAIN = '{"sky": "rain"}'
SEPARATE = {"reasoning_format": "separate"}
STRICT = {"type": "function", "function": FORECAST["function"] | {"strict": True}}
RAMBLE = "abcdefg" * 10


@pytest.mark.parametrize("budget", [0, 1, 12])
@pytest.mark.parametrize("style", STYLES)
def test_a_thought_is_closed_when_its_budget_is_spent(style, budget):
    result = speaker(style).say(written(style, RAMBLE, "Rain."), max_reasoning_tokens=budget)
    assert (result.content, result.finish_reason) == ("Rain.", "stop")
    assert result.reasoning in (RAMBLE[:budget], RAMBLE[: max(budget - 1, 0)])  # a line break may take one
    assert result.stats.reasoning_tokens <= budget


@pytest.mark.parametrize("style", STYLES)
def test_a_budget_that_is_not_spent_changes_nothing(style):
    model = speaker(style)
    for reply in (written(style, "Hm.", RAMBLE), "Rain."):
        assert model.say(reply, max_reasoning_tokens=12).token_ids == model.say(reply).token_ids


@pytest.mark.parametrize("budget", range(4, 10))
def test_a_closing_tag_that_has_begun_is_finished(budget):
    reply = written("text", "Hm.", "Rain.")
    assert speaker("text").say(reply, max_reasoning_tokens=budget).text == reply


@pytest.mark.parametrize("style", ["added", "gemma", "harmony"])
def test_a_model_cannot_think_again_once_its_budget_is_spent(style):
    before, between = around(style)
    again = between.removesuffix("<|channel|>final<|message|>") + before
    result = speaker(style).say(before + RAMBLE + again + "More.", max_reasoning_tokens=4)
    assert result.text.count("thought") + result.text.count("analysis") + result.text.count("<think>") == 1


def test_no_effort_closes_a_thought_that_the_template_always_opens():
    model = Speaker(template(prompt="<think>\n"))
    assert parse(model.say("Hm.\n</think>\n\nRain.", reasoning_effort="none")) == ("", "Rain.", [])


@pytest.mark.parametrize("style", STYLES)
def test_a_schema_binds_the_answer_but_not_the_thought(style):
    model, thought = speaker(style), "Not {JSON} at all."
    assert parse(model.say(written(style, thought, RAIN), json_schema=SKY, **SEPARATE)) == (thought, RAIN, [])
    result = model.say(written(style, thought, "It rains."), json_schema=SKY, **SEPARATE)
    assert result.reasoning == thought and json.loads(result.content)["sky"] in ("rain", "sun")
    result = model.say(written(style, RAMBLE, RAIN), json_schema=SKY, max_reasoning_tokens=5)
    assert result.content == RAIN and len(result.reasoning) in (4, 5)


def test_a_model_that_may_think_can_also_answer_at_once():
    assert speaker("text").say(RAIN, json_schema=SKY, **SEPARATE).text == RAIN
    assert speaker("text").say("<b>", regex="<[a-z]>", **SEPARATE).text == "<b>"


def test_a_grammar_binds_the_whole_text_unless_thoughts_are_separate_or_opened_by_the_template():
    reply = written("added", "Hm.", RAIN)
    for model, options in [
        (speaker("added"), {}),
        (speaker("added"), {"reasoning_effort": "none", **SEPARATE}),
        (Speaker(), SEPARATE),  # nothing says that it thinks
        (speaker("opens"), {"prompt": "<|turn|>assistant\n<think>\n"}),
    ]:
        assert set(json.loads(model.say(reply, json_schema=SKY, **options).text)) == {"sky"}
    assert parse(speaker("opens").say(written("opens", "Hm.", RAIN), json_schema=SKY)) == ("Hm.", RAIN, [])


def test_no_token_both_closes_a_thought_and_starts_the_answer_unchecked():
    model = Speaker(OPENS)
    assert model.tokenizer.encode(">R")[0] in model.tokenizer.encode("</think>Rain")
    assert "Rain" not in model.say("Hm.</think>Rain", regex="[0-9]", max_tokens=30).content


def test_a_reply_that_needs_an_answer_cannot_end_in_its_thought():
    result = speaker("opens").say("Hm.", json_schema=SKY, max_tokens=10)
    assert (result.finish_reason, scripted.EOS in result.token_ids) == ("length", False)


@pytest.mark.parametrize("style", ["text", "special", "opens", "gemma", "harmony"])
def test_a_required_call_follows_a_free_thought(style):
    options = {"tools": [FORECAST], "tool_choice": "required", "parallel_tool_calls": False, **SEPARATE}
    result = speaker(style).say(written(style, "No need.", "Rain."), **options)
    assert (result.reasoning, result.content, [call.name for call in result.tool_calls]) == (
        "No need.",
        "",
        ["forecast"],
    )


@pytest.mark.parametrize("style", ["text", "special", "opens"])
def test_a_strict_tool_is_enforced_in_the_answer_only(style):
    model, wrong = speaker(style), CALL.replace("3", "9")
    result = model.say(written(style, wrong, wrong), tools=[STRICT], max_tokens=200)
    assert result.reasoning == wrong and '"days": 9' not in result.text.partition(wrong)[2]
    assert parse(model.say(written(style, "Hm.", CALL), tools=[STRICT])) == ("Hm.", "", [("forecast", {"days": 3})])
    assert parse(model.say(written(style, "Hm.", "Rain."), tools=[STRICT])) == ("Hm.", "Rain.", [])


def test_with_tools_and_a_schema_the_answer_is_a_call_or_that_json():
    result = speaker("harmony").say(written("harmony", "Hm.", RAIN), tools=[FORECAST], json_schema=SKY, **SEPARATE)
    assert parse(result) == ("Hm.", RAIN, [])
    model, options = speaker("opens"), {"tools": [FORECAST], "json_schema": SKY}
    assert parse(model.say(written("opens", "Hm.", RAIN), **options)) == ("Hm.", RAIN, [])
    assert parse(model.say(written("opens", "Hm.", CALL), **options)) == ("Hm.", "", [("forecast", {"days": 3})])


@pytest.mark.parametrize("grammar", [{}, {"json_schema": SKY}])
@pytest.mark.parametrize("style", STYLES)
def test_a_seed_gives_the_same_text_with_any_draft_or_none(style, grammar):
    model = speaker(style)
    size, opening = model.tokenizer.vocab_size, tuple(model.tokenizer.encode(around(style)[0]))
    start, babble = len(model.llm.tokenize(ASK)), scripted.babbling(among=range(4, size), size=size)

    def rule(history):
        place = len(history) - start
        return scripted.favouring(opening[place], size=size) if place < len(opening) else babble(history)

    model.rule = rule
    for seed in range(4):
        options = {"seed": seed, "max_tokens": 70, "max_reasoning_tokens": 9 + seed, **grammar}
        plain, chain, tree = (model.llm.generate(ASK, lookahead=count, **options) for count in (0, 7, "auto"))
        assert scripted.output(plain) == scripted.output(chain) == scripted.output(tree)
        assert parse(plain) == parse(chain) and chain.stats.accepted
        if grammar:
            assert json.loads(plain.content)["sky"] in ("rain", "sun") and plain.stats.reasoning_tokens <= 9 + seed


def test_a_pydantic_class_is_a_schema():
    class Sky(pydantic.BaseModel, extra="forbid"):
        wet: bool

    class Opaque(pydantic.BaseModel, arbitrary_types_allowed=True):
        speaker: Speaker

    model = Speaker()
    assert Sky.model_validate_json(model.say('{"wet": true}', json_schema=Sky).content) == Sky(wet=True)
    assert model.say('{"wet": true}', json_schema=Sky, tools=[FORECAST]).content == '{"wet": true}'
    for wrong, cause in [
        (Opaque, "pydantic cannot write"),
        (Sky(wet=True), "a pydantic class"),
        (int, "pydantic class"),
    ]:
        with pytest.raises(RequestError, match=cause):
            model.say("", json_schema=wrong)
