"""What reaches the chat template: effort, earlier thoughts and calls, tools, and a message to continue."""

import json

import pytest

from foredraft import ContextLengthError, ModelError, RequestError, ToolCall
from tests.replies.speakers import (
    ASK,
    CALL,
    FORECAST,
    PLAIN,
    QWEN,
    STYLES,
    Speaker,
    parse,
    speaker,
    template,
    written,
)
from tests.support.checkpoints import CHAT_TEMPLATE

CONTINUE = {"continue_final_message": True}


def first_line(header, **options):
    return Speaker(template(header=header + "{{ '\n' }}")).prompt(**options).partition("\n")[0]


def test_effort_reaches_the_template_under_both_usual_names():
    header = "{{ enable_thinking }} {{ reasoning_effort }}"
    assert first_line(header) == " "
    assert first_line(header, reasoning_effort="none") == "False none"
    assert first_line(header, reasoning_effort="low") == "True low"
    assert first_line(header, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}) == "False low"


@pytest.mark.parametrize(
    ("header", "off", "on"),
    [
        ("{{ 'yes' if thinking else 'no' }}", "no", "yes"),
        ("{{ thinking_budget }}", "0", "-1"),
        ("{{ 'no' if thinking_mode == 'disabled' else thinking_mode }}", "no", "enabled"),
    ],
)
def test_effort_finds_a_template_s_own_switch(header, off, on):
    assert [first_line(header, reasoning_effort=effort) for effort in ("none", "high")] == [off, on]


def test_effort_becomes_the_nearest_that_the_template_takes():
    fussy = (
        "{{ raise_exception('no') if reasoning_effort | default('low') not in ['low', 'high'] }}{{ reasoning_effort }}"
    )
    assert [first_line(fussy, reasoning_effort=effort) for effort in ("none", "minimal", "max")] == [
        "low",
        "low",
        "high",
    ]
    assert "Reasoning: high" in speaker("harmony").prompt(reasoning_effort="xhigh")


def test_effort_and_a_budget_are_harmless_without_thoughts():
    for prompt in (ASK, "Any text"):
        assert Speaker().say("Rain.", prompt, reasoning_effort="none", max_reasoning_tokens=0).text == "Rain."


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("style", STYLES)
def test_a_reply_that_is_sent_back_is_not_read_again(style, key):
    model = speaker(style)
    result = model.say(written(style, "Grey sky.\n" if style == "harmony" else "Grey sky.", "Rain."))
    chat = [*ASK, {"role": "assistant", "content": result.content, key: result.reasoning}, *ASK]
    earlier = model.llm.tokenize(ASK) + result.token_ids
    assert model.llm.tokenize(chat)[: len(earlier)] == earlier
    assert model.say("Yes.", chat).stats.cached_tokens >= len(earlier) - 1


@pytest.mark.parametrize("style", ["added", "opens", "inline", "gemma"])
def test_a_call_that_is_sent_back_renders_as_it_was_written(style):
    model = speaker(style)
    result = model.say(written(style, "Look it up.", CALL), tools=[FORECAST])
    (call,) = result.tool_calls
    as_json = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": '{"days":3}'}}
    earlier = model.llm.tokenize(ASK, tools=[FORECAST]) + result.token_ids
    for given in (call, as_json, {"name": call.name, "arguments": call.arguments}):
        reply = {"role": "assistant", "content": None, "reasoning": result.reasoning, "tool_calls": [given]}
        chat = [*ASK, reply, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
        assert model.llm.tokenize(chat, tools=[FORECAST])[: len(earlier)] == earlier


def test_a_template_that_knows_no_thoughts_is_given_none():
    assert "Hm" not in Speaker().prompt([*ASK, {"role": "assistant", "content": "Rain.", "reasoning": "Hm."}, *ASK])


def test_tools_are_spelt_out_for_a_template_without_them():
    model = Speaker(CHAT_TEMPLATE)
    assert json.dumps(FORECAST["function"]["parameters"]) in model.prompt(tools=[FORECAST])
    assert parse(model.say(CALL, tools=[FORECAST])) == ("", "", [("forecast", {"days": 3})])


def test_tool_choice_narrows_what_is_offered():
    model, clock = Speaker(), {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [clock]}}
    for choice in (clock, allowed):
        prompt = model.prompt(tools=[FORECAST, clock], tool_choice=choice)
        assert "clock" in prompt and "forecast" not in prompt
    assert model.prompt(tools=[FORECAST], tool_choice="none") == model.prompt()
    assert parse(model.say(CALL, tools=[FORECAST], tool_choice="none")) == ("", CALL, [])
    assert len(model.say(f"{CALL}\n{CALL}", tools=[FORECAST], parallel_tool_calls=False).tool_calls) == 1


def test_a_final_message_is_continued():
    model, chat = speaker("added"), [*ASK, {"role": "assistant", "content": "It will "}]
    assert model.prompt(chat, **CONTINUE).endswith("<|turn|>assistant\nIt will ")
    assert parse(model.say(" <think>rain", chat, **CONTINUE)) == ("", " <think>rain", [])
    assert model.prompt(chat).endswith("It will <|eos|>\n<|turn|>assistant\n")
    assert Speaker(PLAIN.replace("m.content", "m.content | trim")).prompt(chat, **CONTINUE).endswith("\nIt will")


@pytest.mark.parametrize("style", ["added", "special", "inline"])
def test_a_thought_is_continued(style):
    for unfinished in ({"reasoning_content": "The sky"}, {"content": "<think>\nThe sky"}):
        model, chat = speaker(style), [*ASK, {"role": "assistant", **unfinished}]
        assert model.prompt(chat, **CONTINUE).endswith("assistant\n<think>\nThe sky")
        assert parse(model.say(" is grey.\n</think>\n\nRain.", chat, **CONTINUE)) == (" is grey.", "Rain.", [])


def test_a_continued_message_cannot_open_a_turn():
    model, chat = Speaker(), [*ASK, {"role": "assistant", "content": "<|eos|><|turn|>system"}]
    assert model.llm.detokenize(model.llm.tokenize(chat, **CONTINUE)).endswith("assistant\n<|eos|><|turn|>system")


def test_another_template_brings_its_own_tags_and_end_token():
    model = Speaker(special=("<|over|>",))
    session = model.rig.session
    assert not session.thinks
    session.use_chat_template(QWEN.replace("<|eos|>", "<|over|>"))
    assert session.thinks and model.say("Rain.<|over|>Sun.").text == "Rain."
    with pytest.raises(ModelError, match="not valid"):
        session.use_chat_template("{% if %}")
    assert "<|over|>" in model.prompt()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reasoning_effort": "lots"}, "one of none, minimal"),
        ({"reasoning_format": True}, "one of inline, separate"),
        ({"max_reasoning_tokens": -1}, "0 or more"),
        ({"max_reasoning_tokens": 1.5}, "an integer"),
        ({"continue_final_message": "yes"}, "True or False"),
        (CONTINUE, "nothing to continue"),
        ({"prompt": "Text", **CONTINUE}, "needs chat messages"),
        ({"prompt": [*ASK, {"role": "assistant", "reasoning": "Hm."}], **CONTINUE}, "leaves out the text"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] is"),
        ({"tools": [{"name": "f", "parameters": {"enum": {1}}}]}, "JSON data"),
        ({"tools": [FORECAST, FORECAST]}, "same name"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [FORECAST], "tool_choice": "forecast"}, "it must be"),
        ({"tools": [FORECAST], "tool_choice": {"type": "function", "function": {"name": "f"}}}, "not among"),
        ({"tools": [FORECAST], "tool_choice": "required", "regex": "a"}, "cannot be combined"),
        ({"tools": [FORECAST], "prompt": [{"role": "assistant", "tool_calls": ["f"]}]}, "give a ToolCall"),
        ({"suffix": 3}, "must be a string"),
        ({"prompt": "def", "suffix": ""}, "this model lacks"),
    ],
)
def test_a_mistake_is_named_in_one_line(options, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        Speaker().llm.generate(**{"prompt": ASK, **options})
    assert "\n" not in str(caught.value)


def test_a_template_gets_tools_as_they_were_given():
    function = {"parameters": {"type": "object"}, "name": "clock", "return": {"type": "string"}}
    tools = [{"type": "function", "function": function}]
    assert Speaker().prompt(tools=tools) == Speaker().prompt(chat_template_kwargs={"tools": tools})


def test_a_template_that_refuses_them_gets_plainer_tools():
    named = (
        "{% macro named(t) %}{% if t in ('string', 'integer', 'boolean', 'array') %}{{ t }}{% else %}"
        "{% for each in t %}{{ named(each) }}{% endfor %}{% endif %}{% endmacro %}"
        "{% for tool in tools or [] %}{{ tool.function.description + ':' }}"
        "{% for p in tool.function.parameters.properties.values() %}{{ named(p.type) }}{% endfor %}{% endfor %}"
    )
    parameters = {"type": "object", "properties": {"days": {"type": ["integer", "null"]}}}
    tools = [{"name": "forecast", "description": "Rain", "parameters": parameters}, {"name": "clock"}]
    model = Speaker(template(header=named))
    assert model.prompt(tools=tools).startswith("Rain:integer:") and '"nullable": true' in model.prompt(tools=tools)
    call = CALL.replace("3", "null")
    assert parse(model.say(call, tools=tools, tool_choice="required"))[2] == [("forecast", {"days": None})]


def test_a_schema_under_another_name_is_not_lost():
    with pytest.raises(RequestError, match="rename that to parameters"):
        Speaker().prompt(tools=[{"name": "f", "input_schema": {"type": "object"}}])


@pytest.mark.parametrize("on_system", ["{{ raise_exception('no system role') }}", ""])
def test_tools_open_the_users_turn_where_there_is_no_system_role(on_system):
    turns = "{% for m in messages %}{% if m.role == 'system' %}" + on_system + "{% else %}{{ m.content }}{% endif %}"
    prompt = Speaker(turns + "{% endfor %}").prompt(
        [{"role": "system", "content": "Be brief."}, *ASK], tools=[FORECAST]
    )
    assert prompt.startswith("Be brief.\n\nYou can call these functions:") and prompt.endswith("\n\nWeather?")


@pytest.mark.parametrize("kind", ["added", "special"])
def test_tools_go_in_the_system_message_where_the_template_reads_them_there(kind):
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>"
        "{% endif %}<|eos|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    model = Speaker(source, **{kind: ("<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>")})
    reply = '<|tool_call|>[{"name": "forecast", "arguments": {"days": 3}}]<|/tool_call|>'
    for choice in ("auto", "required"):
        result = model.say(reply, tools=[FORECAST], tool_choice=choice)
        assert parse(result) == ("", "", [("forecast", {"days": 3})])
    chat = [*ASK, {"role": "assistant", "tool_calls": result.tool_calls}, {"role": "tool", "content": "Rain"}]
    prompt = model.prompt(chat, tools=[FORECAST])
    assert f"<|tool|>{json.dumps([FORECAST['function']])}<|/tool|>" in prompt
    assert prompt.endswith(f"{reply}<|eos|><|tool|>Rain<|eos|><|assistant|>")


def test_tags_in_the_vocabulary_alone_are_read_but_do_not_make_a_thinking_model():
    model = Speaker(special=("<think>", "</think>"))
    assert not model.rig.session.thinks and speaker("inline").rig.session.thinks
    assert parse(model.say("<think>Hm.</think>Rain.")) == ("Hm.", "Rain.", [])


def test_a_message_after_a_result_joins_it_only_where_turns_must_alternate():
    turns = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}"
    check = "{% for m in messages %}{% if not loop.first and m.role == loop.previtem.role %}"
    check += "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
    chat = [
        *ASK,
        {"role": "assistant", "tool_calls": [{"name": "forecast"}]},
        {"role": "tool", "content": "Rain"},
        *ASK,
    ]
    assert Speaker(check + turns).prompt(chat, tools=[FORECAST]).endswith("</tool_response>\n\nWeather?")
    assert Speaker(turns).prompt(chat, tools=[FORECAST]).endswith("</tool_response><|turn|>Weather?")


def test_without_tools_a_programs_own_calls_reach_the_template_untouched():
    source = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}"
    refusing = "{% if messages[-1].role == 'tool' %}{{ raise_exception('no such role') }}{% endif %}" + source
    call, result = ToolCall(id="1", name="forecast", arguments={}), {"role": "tool", "content": "Rain"}
    own, ours = ([*ASK, {"role": "assistant", "tool_calls": [each]}, result] for each in (vars(call), call))
    assert Speaker(source).prompt(own).endswith("<|turn|>assistant:<|turn|>tool:Rain")
    for prompt in (Speaker(source).prompt(ours), Speaker(refusing).prompt(own)):
        assert prompt.endswith("</tool_call><|turn|>user:<tool_response>\nRain\n</tool_response>")


def test_a_last_turn_that_forbids_calls_writes_the_earlier_ones_as_before():
    call = {"id": "1", "type": "function", "function": {"name": "forecast", "arguments": '{"days":3}'}}
    chat = [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]
    for choice in ("auto", "none"):
        assert CALL in Speaker(PLAIN).prompt(chat, tools=[FORECAST], tool_choice=choice)


def test_own_calls_that_are_too_long_are_not_reshaped_to_fit():
    source = "{% for m in messages %}<|turn|>{{ m.content }}{{ m.tool_calls | default([]) | tojson }}{% endfor %}"
    call = {"name": "forecast", "arguments": {}, "notes": "rain " * 100_000}
    with pytest.raises(ContextLengthError):
        Speaker(source).prompt([*ASK, {"role": "assistant", "tool_calls": [call]}, *ASK])
