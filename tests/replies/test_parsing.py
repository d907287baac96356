"""A reply's reasoning, content and calls, whole and streamed."""

import json
import random
from itertools import groupby
from unittest import mock

import pytest

from foredraft import LLM
from foredraft.results import Answer, CallArguments, CallStart, Markup, Thought
from tests.replies.speakers import (
    ASK,
    CALL,
    FORECAST,
    QWEN,
    STYLES,
    THINK,
    Speaker,
    around,
    parse,
    speaker,
    template,
    written,
)
from tests.support.checkpoints import write_checkpoint

THREE_DAYS = [("forecast", {"days": 3})]


@pytest.mark.parametrize("style", STYLES)
def test_a_thought_is_told_from_the_answer(style):
    result = speaker(style).say(written(style, "Grey sky,\n\nso 1 < 2.", "Rain."))
    assert parse(result) == ("Grey sky,\n\nso 1 < 2.", "Rain.", [])
    assert "Grey sky" in result.text and result.text.endswith("Rain.")
    assert len("Grey sky,so 1 < 2.") <= result.stats.reasoning_tokens <= len("\nGrey sky,\n\nso 1 < 2.")


def test_the_text_keeps_its_tags_unless_they_are_special():
    reply = written("text", "Hm.", "Rain.")
    assert [speaker(style).say(reply).text for style in ("text", "added")] == [reply, reply]
    assert speaker("special").say(reply).text == "\nHm.\n\n\nRain."


@pytest.mark.parametrize("reply", ["  Rain.\n", "Write <think>so</think> there.", "<thin", "\n", "a</think>b", ""])
def test_a_reply_without_a_thought_is_all_content(reply):
    assert parse(speaker("added").say(reply)) == ("", reply, [])


def test_the_usual_tags_are_read_where_the_template_names_none():
    assert parse(Speaker().say("<think>Hm.</think>Rain.")) == ("Hm.", "Rain.", [])
    assert parse(Speaker().say("<think>Hm.</think>Rain.", "Any text")) == ("Hm.", "Rain.", [])


def test_a_template_that_makes_a_message_of_each_thought_is_learnt():
    source = (
        "{% for m in messages %}{% if m.reasoning %}<|begin|>assistant<|think|>{{ m.reasoning }}<|end|>{% endif %}"
        "<|begin|>{{ m.role }}<|content|>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|begin|>assistant{% endif %}"
    )
    model = Speaker(source, special=("<|begin|>", "<|think|>", "<|content|>", "<|end|>"))
    assert parse(model.say("<|think|>Hm.<|end|><|begin|>assistant<|content|>Rain.<|end|>")) == ("Hm.", "Rain.", [])


def test_an_answer_s_own_tags_are_not_content():
    model = Speaker(template(header="Think inside <think></think> and answer inside <response></response>."))
    assert parse(model.say("<think>Hm.</think><response>Rain.</response>")) == ("Hm.", "Rain.", [])


def test_a_checkpoint_may_declare_its_tags(tmp_path):
    config = write_checkpoint(tmp_path) / "tokenizer_config.json"
    declared = {"response_template": {"fields": {"reasoning_content": {"open": "((", "close": "))"}}}}
    config.write_text(json.dumps(json.loads(config.read_text()) | declared))
    with LLM(tmp_path, draft="none", threads=1) as llm:
        assert parse(llm.generate(ASK, regex=r"\(\(Hm\)\)Rain")) == ("Hm", "Rain", [])


def test_tags_are_found_in_the_vocabulary():
    assert parse(Speaker(special=("[THINK]", "[/THINK]")).say("[THINK]Hm.[/THINK]Rain.")) == ("Hm.", "Rain.", [])


@pytest.mark.parametrize("style", [style for style in STYLES if style != "harmony"])
def test_no_call_is_made_from_inside_a_thought(style):
    model, thought = speaker(style), f"I could write {CALL} but no."
    assert parse(model.say(written(style, thought, "Rain."), tools=[FORECAST])) == (thought, "Rain.", [])
    assert parse(model.say(written(style, thought, CALL), tools=[FORECAST])) == (thought, "", THREE_DAYS)
    assert parse(model.say(around(style)[0] + CALL, tools=[FORECAST])) == (CALL, "", [])


def test_text_that_only_spells_a_special_tag_does_not_close_a_thought():
    model = speaker("special")
    encode = model.tokenizer.encode
    reply = [*encode("<think>a</thi"), *encode("nk>b</think>c")]
    assert parse(model.say(reply)) == ("a</think>b", "c", [])


def test_a_special_tag_opens_a_thought_anywhere():
    reply = f"Well. <|channel>thought\n{CALL}\n<channel|>Rain."
    assert parse(speaker("gemma").say(reply, tools=[FORECAST])) == (CALL, "Well. Rain.", [])


def test_each_channel_of_harmony_goes_to_its_place():
    messages = [("analysis", "Hm. "), ("commentary", "Looking. "), ("analysis", "So."), ("final", "Rain.")]
    reply = "<|end|><|start|>assistant".join(f"<|channel|>{channel}<|message|>{text}" for channel, text in messages)
    assert parse(speaker("harmony").say(reply)) == ("Hm. So.", "Looking. Rain.", [])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("preamble", ["", "Looking."])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.forecast <|constrain|>json",
        " to=functions.forecast<|channel|>commentary json",
    ],
)
def test_harmony_s_calls_follow_its_other_messages(header, preamble, strict):
    tool = {"function": FORECAST["function"] | {"strict": strict}}
    messages = ["<|channel|>analysis<|message|>Hm.", *[f"<|channel|>commentary<|message|>{preamble}"] * bool(preamble)]
    reply = "<|end|><|start|>assistant".join([*messages, header + '<|message|>{"days": 3}<|call|>'])
    model = speaker("harmony")
    assert parse(model.say(reply, tools=[tool])) == ("Hm.", preamble, THREE_DAYS)
    assert parse(model.say(written("harmony", "Hm.", "Rain."), tools=[tool])) == ("Hm.", "Rain.", [])


def test_the_end_of_the_prompt_says_whether_a_thought_is_open():
    model, reply = speaker("opens"), "Hm.</think>Rain."
    assert parse(model.say(reply)) == ("Hm.", "Rain.", [])
    assert parse(model.say(reply, model.llm.tokenize(ASK))) == ("Hm.", "Rain.", [])
    assert parse(model.say(" Hm.</think>Rain.", "<|turn|>assistant\n<think>\nSo.")) == (" Hm.", "Rain.", [])
    assert parse(model.say("Rain.", reasoning_effort="none")) == ("", "Rain.", [])
    for mention in ("<think>", "<think>\nWhat is this?"):
        assert parse(speaker("added").say("A tag.", [{"role": "user", "content": mention}])) == ("", "A tag.", [])
    assert parse(model.say("A tag.", "<|eos|>USER: what is <think>? BOT:")) == ("", "A tag.", [])


@pytest.mark.parametrize("style", ["text", "special"])
def test_a_stop_string_cuts_the_parse_where_it_cuts_the_text(style):
    model, reply = speaker(style), "<think>Hm, ST</think>Rain. STOP Sun."
    result = model.say(reply, stop=["STOP", "never"])
    assert (*parse(result), result.stop_string) == ("Hm, ST", "Rain. ", [], "STOP")
    assert parse(model.say(reply, stop=", ")) == ("Hm", "", [])
    assert model.say(reply).stop_string is None


def test_a_broken_character_stays_in_the_thought():
    model = speaker("special")
    encode = model.tokenizer.encode
    result = model.say([*encode("<think>"), encode("é")[0], *encode("</think>Rain.")])
    assert parse(result) == ("\N{REPLACEMENT CHARACTER}", "Rain.", [])


def test_a_call_is_given_once_by_the_round_that_completes_it():
    deltas = speaker("added").stream(f"Looking.\n{CALL}\n{CALL}", tools=[FORECAST], lookahead=0)
    result = deltas[-1].result
    assert parse(result) == ("", "Looking.", THREE_DAYS * 2)
    assert [delta.tool_calls for delta in deltas if delta.tool_calls] == [[call] for call in result.tool_calls]
    assert len({call.id for call in result.tool_calls}) == 2


def test_a_call_that_is_cut_off_is_not_among_the_calls():
    model = speaker("added")
    result = model.say(CALL, tools=[FORECAST], max_tokens=len(model.tokenizer.encode(CALL.partition("3")[0])))
    assert (parse(result), result.finish_reason) == (("", "", []), "length")


def test_special_tokens_around_a_call_are_read_but_never_shown():
    model = Speaker(QWEN, special=("<tool_call>", "</tool_call>", *THINK))
    assert parse(model.say(CALL, tools=[FORECAST])) == ("", "", THREE_DAYS)
    assert parse(model.say("No <tool_call>call<|pad|>.", tools=[FORECAST])) == ("", "No call.", [])


def merged(deltas):
    """The parts of all the rounds, with neighbours of a kind joined, and without the calls' random ids."""
    parts = (part for delta in deltas for part in delta.parts)
    return [
        (kind, "".join(part.name if kind is CallStart else part.text for part in run))
        for kind, run in groupby(parts, type)
    ]


@pytest.mark.parametrize("style", STYLES)
def test_any_reply_parses_the_same_however_its_tokens_fall_into_rounds(style):
    rng = random.Random(style)
    model = speaker(style, wrong=lambda history: rng.random() < 0.25)
    tags = [*around(style), *around(style), *STYLES[style].get("special", THINK)]
    scraps = [*tags, *(tag[: len(tag) // 2] for tag in tags), "\n", " ", "Rain", "é😀", "<", "{", CALL, CALL[:30], "ST"]
    kinds = set()
    for _ in range(25):
        reply = "".join([rng.choice([around(style)[0], ""]), *rng.choices(scraps, k=rng.randrange(8))])
        tools = rng.choice([None, [FORECAST]])
        options = {"tools": tools, "stop": rng.choice([(), "STRain", "n\n"]), "max_tokens": rng.choice([20, 200])}
        plain, drafted = (model.stream(reply, lookahead=lookahead, **options) for lookahead in (0, 9))
        result, parts = drafted[-1].result, merged(drafted)

        assert (parts, parse(result)) == (merged(plain), parse(plain[-1].result)), reply
        assert result.stats.reasoning_tokens == plain[-1].result.stats.reasoning_tokens
        assert "".join(delta.reasoning for delta in drafted) == result.reasoning
        assert "".join(delta.content for delta in drafted) == result.content
        assert [call for delta in drafted for call in delta.tool_calls] == result.tool_calls
        if not tools:
            assert "".join(text for _, text in parts) == result.text, reply
        kinds.update(kind for kind, _ in parts)
    assert kinds >= {Thought, Answer} and kinds <= {Thought, Answer, Markup, CallStart, CallArguments}


def test_half_of_a_call_is_content():
    half = '<tool_call>\n{"name": "forecast", "arguments": {"note": "' + "a line\\n" * 12
    assert parse(speaker("added").say(half + "END", tools=[FORECAST], stop="END")) == ("", half, [])


def test_arguments_are_decoded_once_however_many_braces_they_hold():
    code = "if (a) { b(); } " * 8
    reply = f'<tool_call>{{"name": "forecast", "arguments": {{"code": "{code}"}}}}</tool_call>'
    with mock.patch("foredraft.chat.replies.json", wraps=json) as counted:
        result = speaker("added").say(reply, tools=[FORECAST], lookahead=0)
    assert parse(result) == ("", "", [("forecast", {"code": code})]) and counted.loads.call_count == 1
