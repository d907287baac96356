"""Thoughts in `/v1/chat/completions`."""

import json

import pytest
from openai.types.chat import ChatCompletionChunk

from tests.server.protocols.clients import ANSWERING, CALLING, CALLS, has_whole_loop, served, thinking, written
from tests.server.servers import CHAT, Parrot
from tests.server.templates import TOOLS

QUESTION = [{"role": "user", "content": "Weather?"}]
SEPARATE = {"reasoning_format": "separate"}


def ask(parrot, reply, stream=False, messages=QUESTION, tools=(), **extra):
    parrot.reply = reply
    fields = {"model": "tiny", "messages": messages, "tools": list(tools), "extra_body": extra}
    if not stream:
        return parrot.server.chat(**fields).choices[0].message
    with parrot.server.client.chat.completions.stream(**fields) as events:
        return events.get_final_completion().choices[0].message


def texts(message):
    return getattr(message, "reasoning_content", None), message.content


@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_tool_loop(parrot, stream):
    first = ask(parrot, CALLING, stream, tools=TOOLS, **SEPARATE)
    assert texts(first) == ("I need both.", "One moment.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in first.tool_calls] == CALLS
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(first.tool_calls, ["rain", "noon"], strict=True)
    ]
    second = ask(parrot, ANSWERING, stream, [*QUESTION, first, *results], TOOLS, **SEPARATE)
    assert texts(second) == ("Now I know.", "Rain at noon.") and has_whole_loop(parrot)


@pytest.mark.parametrize("stream", [False, True])
def test_thoughts_stay_inline_by_default_and_hold_no_calls(parrot, stream):
    for reply in (ANSWERING, thinking("Nothing to add.", ""), thinking(f"Or {written(CALLS[1])}? No.", "Rain.")):
        for tools in ([], TOOLS):
            message = ask(parrot, reply, stream, tools=tools)
            assert texts(message) == (None, reply) and not message.tool_calls
    message = ask(parrot, thinking("Ask.", written(CALLS[1])), stream, tools=TOOLS)
    assert (message.content, len(message.tool_calls)) == ("<think>\nAsk.\n</think>", 1)


def test_separate_chunks_fit_openais_types_and_keep_their_origins(parrot):
    parrot.reply = ANSWERING
    fields = {"messages": QUESTION, "stream": True, "origins": True, "stream_options": {"include_usage": True}}
    events = parrot.server.fetch(CHAT, fields | SEPARATE).text.split("\n\n")[:-2]
    *chunks, last = (ChatCompletionChunk.model_validate_json(event[len("data: ") :], strict=True) for event in events)
    tokens = [token["text"] for chunk in chunks for token in getattr(chunk.choices[0], "origins", [])]
    assert "".join(tokens) == ANSWERING
    assert 0 < last.usage.completion_tokens_details.reasoning_tokens < last.usage.completion_tokens


def test_the_servers_default_gives_way_to_the_request(tagged):
    model = Parrot(tagged)
    with served(model.llm, defaults=SEPARATE | {"temperature": 0}) as model.server:
        assert texts(ask(model, ANSWERING)) == ("Now I know.", "Rain at noon.")
        for inline in ("inline", "none"):
            assert texts(ask(model, ANSWERING, reasoning_format=inline)) == (None, ANSWERING)


def test_effort_a_budget_and_continuing(parrot):
    for effort, sign in [("none", "/no_think"), ("low", "effort\nlow")]:
        ask(parrot, "Rain.", reasoning_effort=effort)
        assert sign in parrot.prompt
    assert 0 < len(ask(parrot, thinking("hm" * 50, ""), max_reasoning_tokens=12, **SEPARATE).reasoning_content) <= 12
    begun = [*QUESTION, {"role": "assistant", "content": "It will"}]
    assert ask(parrot, "It will rain.", messages=begun, continue_final_message=True).content == " rain."
    assert ask(parrot, "It will rain.", messages=begun).content == "It will rain."


@pytest.mark.parametrize(
    "extra",
    [
        {"suffix": "The end."},
        *({"reasoning_effort": effort} for effort in ("", "default")),
        *({"reasoning_format": form} for form in ("", "raw", "deepseek-legacy")),
    ],
    ids=str,
)
def test_fields_that_the_first_release_ignored_still_change_nothing(parrot, extra):
    expected = texts(ask(parrot, ANSWERING)), parrot.prompt
    assert (texts(ask(parrot, ANSWERING, **extra)), parrot.prompt) == expected


@pytest.mark.parametrize("form", ["auto", "deepseek", "parsed", "hidden"])
def test_other_servers_words_for_keeping_thoughts_out_of_the_content(parrot, form):
    assert ask(parrot, ANSWERING, reasoning_format=form).content == "Rain at noon."
