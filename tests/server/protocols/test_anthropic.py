import json

import anthropic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.server.protocols.clients import (
    ANSWERING,
    CALLING,
    CALLS,
    MESSAGES,
    OSLO,
    SCHEMA,
    has_whole_loop,
    named_events,
    thinking,
    without_repeats,
    written,
)

TOOLS = [
    {"name": "weather", "description": "Tells the weather.", "input_schema": SCHEMA},
    {"name": "clock", "input_schema": {"type": "object", "properties": {}}},
]
QUESTION = [{"role": "user", "content": "Weather?"}]
BASE = {"model": "tiny", "max_tokens": 400, "messages": QUESTION}


def ask(parrot, reply, stream=False, **fields):
    parrot.reply, messages = reply, parrot.server.anthropic.messages
    if not stream:
        return messages.create(**BASE | fields)
    with messages.stream(**BASE | fields) as events:
        return events.get_final_message()


def calls_in(message):
    return [(block.name, block.input) for block in message.content if block.type == "tool_use"]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_tool_loop(parrot, stream, display):
    fields = {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024, "display": display}}
    first = ask(parrot, CALLING, stream, **fields)
    thought, text, *uses = first.content
    assert (thought.thinking, text.text) == ("" if display == "omitted" else "I need both.", "One moment.")
    assert (calls_in(first), first.stop_reason) == (CALLS, "tool_use") and thought.signature

    results = [
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": "rain"},
        {"type": "tool_result", "tool_use_id": uses[1].id, "content": [{"type": "text", "text": "noon"}]},
    ]
    turns = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(parrot, ANSWERING, stream, messages=turns, **fields)
    assert (second.content[-1].text, second.stop_reason) == ("Rain at noon.", "end_turn") and has_whole_loop(parrot)

    counted = parrot.server.anthropic.messages.count_tokens(model="tiny", messages=turns, **fields).input_tokens
    usage = second.usage
    assert usage.cache_read_input_tokens > 0 and usage.input_tokens + usage.cache_read_input_tokens == counted
    assert 0 < usage.output_tokens_details.thinking_tokens < usage.output_tokens
    assert usage.output_tokens == len(parrot.tokenizer.encode(ANSWERING)) + 1


def test_answers_fit_anthropics_own_types(parrot):
    parrot.reply, fields = CALLING, BASE | {"tools": TOOLS}
    Message.model_validate_json(parrot.server.fetch(MESSAGES, fields).text, strict=True)
    events = named_events(parrot.server.fetch(MESSAGES, fields | {"stream": True}))
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_json(json.dumps(event), strict=True)
    names = [(event.get("index"), event.get("delta", {}).get("type", event["type"])) for event in events]
    blocks = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"], ["input_json_delta"]]
    expected = [
        (index, name)
        for index, deltas in enumerate(blocks)
        for name in ["content_block_start", *deltas, "content_block_stop"]
    ]
    ends = [(None, name) for name in ("message_start", "message_delta", "message_stop")]
    assert without_repeats(names) == [ends[0], *expected, *ends[1:]] and len(names) > len(expected) + 6


def test_what_claude_code_sends(parrot):
    def request(stamp):
        cached = {"cache_control": {"type": "ephemeral"}}
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **SCHEMA}
        billing = f"x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch={stamp};"
        failed = {"type": "tool_result", "tool_use_id": "toolu_01", "content": "no such city", "is_error": True}
        return {
            "model": "tiny",
            "max_tokens": 32000,
            "stream": True,
            "metadata": {"user_id": "someone"},
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "system": [{"type": "text", "text": billing}, {"type": "text", "text": "You write code.", **cached}],
            "tools": [{"name": "mcp__met__weather", "description": "Tells.", "input_schema": schema, **cached}],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "A note."}, {"type": "text", "text": "Go."}]},
                {"role": "system", "content": "Plan first."},
                {
                    "role": "assistant",
                    "content": [
                        {"type": "redacted_thinking", "data": "opaque"},
                        {"type": "tool_use", "id": "toolu_01", "name": "mcp__met__weather", "input": OSLO},
                    ],
                },
                {"role": "user", "content": [failed, {"type": "text", "text": "Again.", **cached}]},
            ],
        }

    parrot.reply, prompts = "Sorry.", []
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219"}
    for stamp in ("a5145", "ef01a"):
        events = named_events(parrot.server.fetch(f"{MESSAGES}?beta=true", request(stamp), headers))
        assert events[-2]["delta"]["stop_reason"] == "end_turn"
        prompts.append(parrot.prompt)
    assert prompts[0] == prompts[1] and "opaque" not in prompts[0]
    for text in ("effort\nhigh", "system\nYou write code.", "A note.\nGo.\nPlan first.", "Error: no such city"):
        assert text in prompts[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_last_assistant_message_is_continued(parrot, stream):
    message = ask(parrot, "It will rain.", stream, messages=[*QUESTION, {"role": "assistant", "content": "It will"}])
    assert [block.text for block in message.content] == [" rain."]


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_to_stop(parrot, stream):
    def ending(reply, **fields):
        message = ask(parrot, reply, stream, **fields)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending("One. Two.", stop_sequences=["?", " Tw"]) == ("One.", "stop_sequence", " Tw")
    assert ending("One. Two.", max_tokens=3) == ("One", "max_tokens", None)
    text, reason, _ = ending("x" * 200, messages=[{"role": "user", "content": "y" * 4000}])
    assert len(text) < 100 and reason == "model_context_window_exceeded"


def test_a_call_that_is_cut_short_has_no_input(parrot):
    reply = written(CALLS[0])
    message = ask(parrot, reply, tools=TOOLS, max_tokens=len(parrot.tokenizer.encode(reply.split("Oslo")[0])))
    assert (calls_in(message), message.stop_reason) == ([("weather", {})], "max_tokens")


def test_tool_choice(parrot):
    def called(reply, **choice):
        return [name for name, _ in calls_in(ask(parrot, reply, tools=TOOLS, tool_choice=choice))]

    assert called(written(*CALLS), type="auto", disable_parallel_tool_use=True) == ["weather"]
    assert called(written(*CALLS), type="none") == [] and "clock" not in parrot.prompt
    assert called(written(CALLS[1]).replace("clock", "crock"), type="tool", name="clock") == ["clock"]
    assert called(thinking("No need.", "X" + written(CALLS[0]).removeprefix("<tool_call>")), type="any") == ["weather"]


def test_thinking_can_be_turned_off_or_cut_short(parrot):
    ask(parrot, "Rain.", thinking={"type": "disabled"})
    assert "/no_think" in parrot.prompt
    message = ask(parrot, thinking("hm" * 50, "Rain."), thinking={"type": "enabled", "budget_tokens": 12})
    assert 0 < len(message.content[0].thinking) <= 12 and "/no_think" not in parrot.prompt


def test_a_schema_binds_the_answer_but_not_the_thought(parrot):
    config = {"format": {"type": "json_schema", "schema": {"const": {"a": 1}}}}
    thought, text = ask(parrot, thinking("Two?", '{"a": 2}'), output_config=config).content
    assert (thought.thinking, json.loads(text.text)) == ("Two?", {"a": 1})


def test_documents_and_examples_reach_the_model(parrot):
    source = {"type": "text", "media_type": "text/plain", "data": "It rains."}
    turns = [{"role": "user", "content": [{"type": "document", "title": "Notes", "source": source}]}]
    ask(parrot, "Yes.", messages=turns, tools=[TOOLS[0] | {"input_examples": [{"city": "Bergen"}]}])
    assert "Notes\nIt rains." in parrot.prompt and "Bergen" in parrot.prompt


def said(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"max_tokens": None}, "max_tokens: field required"),
        (said({"type": "image", "source": {}}), "'image' is not supported"),
        (said({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}), "'image' is not"),
        (said({"type": "document", "source": {"type": "base64", "data": ""}}), "source.type"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' is not"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0]"),
        ({"output_config": {"effort": "heroic"}}, "heroic"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, "prompt is too long"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_honoured_is_refused_by_name(parrot, fields, complaint):
    with pytest.raises(anthropic.BadRequestError) as caught:
        parrot.server.anthropic.messages.create(**BASE, extra_body=fields)
    error = caught.value.body["error"]
    assert error["type"] == "invalid_request_error" and complaint in error["message"]


def test_the_list_of_models(parrot):
    (model,) = parrot.server.anthropic.models.list()
    assert (model.id, model.max_input_tokens) == ("tiny", 4096)
    card = parrot.server.fetch("/v1/models/tiny", headers={"anthropic-version": "2023-06-01"})
    ModelInfo.model_validate_json(card.text, strict=True)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        parrot.server.anthropic.models.retrieve("another")
