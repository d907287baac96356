import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from foredraft.server import store
from tests.server.protocols.clients import (
    ANSWERING,
    CALLING,
    CALLS,
    RESPONSES,
    SCHEMA,
    has_whole_loop,
    named_events,
    served,
    thinking,
    without_repeats,
    written,
)

TOOLS = [
    {"type": "function", "name": "weather", "description": "Tells the weather.", "parameters": SCHEMA, "strict": True},
    {"type": "function", "name": "clock", "parameters": None, "strict": None},
]
BASE = {"model": "tiny", "input": "Weather?"}
HI = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi."}]}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def ask(parrot, reply, stream=False, **fields):
    parrot.reply, responses = reply, parrot.server.client.responses
    if not stream:
        return responses.create(**BASE | fields)
    with responses.stream(**BASE | fields) as events:
        return events.get_final_response()


def calls_in(response):
    return [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]


@pytest.mark.parametrize("history", ["previous", "items", "references", "encrypted"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_tool_loop(parrot, stream, history):
    stateless = {"store": False, "include": ["reasoning.encrypted_content"]} if history == "encrypted" else {}
    first = ask(parrot, CALLING, stream, tools=TOOLS, **stateless)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, calls_in(first)) == ("I need both.", "One moment.", CALLS)

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, ["rain", [{"type": "input_text", "text": "noon"}]], strict=True)
    ]
    items = [item.to_dict(warnings=False) for item in first.output]
    if history == "references":
        items = [{"type": "item_reference", "id": item["id"]} for item in items]
    elif history == "encrypted":
        del items[0]["content"]
    fields = {"input": [{"role": "user", "content": "Weather?"}, *items, *results]}
    if history == "previous":
        fields = {"input": results, "previous_response_id": first.id}
    second = ask(parrot, ANSWERING, stream, tools=TOOLS, **fields)
    assert (second.output_text, second.status) == ("Rain at noon.", "completed") and has_whole_loop(parrot)

    usage = second.usage
    counted = parrot.server.client.responses.input_tokens.count(model="tiny", tools=TOOLS, **fields)
    assert usage.input_tokens == counted.input_tokens > usage.input_tokens_details.cached_tokens > 0
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens
    assert usage.total_tokens - usage.input_tokens == usage.output_tokens == len(parrot.tokenizer.encode(ANSWERING)) + 1


def test_answers_fit_openais_own_types(parrot):
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": n} for n, _ in CALLS]}
    parrot.reply, fields = CALLING, BASE | {"tools": TOOLS, "tool_choice": allowed, "metadata": {"run": "1"}}
    whole = Response.model_validate_json(parrot.server.fetch(RESPONSES, fields).text, strict=True)
    assert (whole.tool_choice.to_dict(), whole.metadata) == (allowed, {"run": "1"})

    events = named_events(parrot.server.fetch(RESPONSES, fields | {"stream": True}))
    for event in events:
        EVENT.validate_json(json.dumps(event), strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    texts = [
        ["content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"]
        for kind in ("reasoning_text", "output_text")
    ]
    call = ["function_call_arguments.delta", "function_call_arguments.done"]
    expected = [name for inner in [*texts, call, call] for name in ["output_item.added", *inner, "output_item.done"]]
    names = without_repeats([event["type"].removeprefix("response.") for event in events])
    assert names == ["created", "in_progress", *expected, "completed"]

    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for index, item in enumerate(output):
        deltas = [event for event in events if "delta" in event and event["output_index"] == index]
        assert {event["item_id"] for event in deltas} == {item["id"]}
        assert "".join(event["delta"] for event in deltas) == (item.get("arguments") or item["content"][0]["text"])


def test_a_chain_keeps_its_turns_but_not_its_instructions(parrot):
    first = ask(parrot, "One.", instructions="Be brief.", input=[{"role": "developer", "content": "Be kind."}, *HI])
    assert "system\nBe brief.\nBe kind." in parrot.prompt
    second = ask(parrot, "Two.", input="Again?", previous_response_id=first.id)
    parrot.server.client.responses.delete(first.id)
    ask(parrot, "Three.", input="More?", previous_response_id=second.id)
    places = [parrot.prompt.index(text) for text in ("Be kind.", "Hi.", "One.", "Again?", "Two.", "More?")]
    assert places == sorted(places) and "Be brief." not in parrot.prompt


def test_retrieve_and_delete(parrot):
    responses, made = parrot.server.client.responses, ask(parrot, ANSWERING)
    assert responses.retrieve(made.id) == made
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        responses.retrieve(made.id, stream=True)
    responses.delete(made.id)
    for name in (made.id, ask(parrot, "Hi.", store=False).id):
        for use in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match="not stored"):
                use(name)
        with pytest.raises(openai.BadRequestError) as caught:
            ask(parrot, "Hi.", previous_response_id=name)
        assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")


def test_the_store_forgets_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 30)
    kept, entry = store.Store(), store.Stored(b"h" * 4, b"r" * 6)
    for name in "abc":
        kept.add(name, entry)
    kept.get("a")
    kept.add("d", entry)
    kept.add("huge", store.Stored(b"", b"r" * 31))
    assert [name for name in [*"abcd", "huge"] if kept.get(name)] == ["a", "c", "d"]
    kept.remove("d")
    kept.add("e", entry)
    assert [name for name in "abcde" if kept.get(name)] == ["a", "c", "e"]


def test_a_server_stores_within_its_bound(llm, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 4000)
    with served(llm) as server:
        made = [server.client.responses.create(**BASE, max_output_tokens=2).id for _ in range(8)]
        statuses = [server.fetch(f"{RESPONSES}/{name}").status for name in made]
    assert without_repeats(statuses) == [404, 200]


def test_a_reply_that_is_cut_short_is_incomplete(parrot):
    response = ask(parrot, ANSWERING, max_output_tokens=len(parrot.tokenizer.encode(ANSWERING)) - 3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]
    *_, last = parrot.server.client.responses.create(**BASE, max_output_tokens=4, stream=True)
    assert (last.type, last.response.status) == ("response.incomplete", "incomplete")


def test_parse_gives_a_model_after_a_free_thought(parrot):
    class Forecast(pydantic.BaseModel):
        days: int

    parrot.reply = thinking("Two days?", '{"days": 2} or so')
    response = parrot.server.client.responses.parse(**BASE, text_format=Forecast, reasoning={"effort": "low"})
    assert (response.output[0].content[0].text, response.output_parsed) == ("Two days?", Forecast(days=2))
    assert "effort\nlow" in parrot.prompt and response.text.format.name == "Forecast"


def test_tool_choice(parrot):
    def called(reply, **fields):
        return [name for name, _ in calls_in(ask(parrot, reply, tools=TOOLS, **fields))]

    assert called(written(*CALLS), parallel_tool_calls=False) == ["weather"]
    assert called(written(*CALLS), tool_choice="none") == []
    misspelt = written(CALLS[1]).replace("clock", "crock")
    assert called(misspelt, tool_choice={"type": "function", "name": "clock"}) == ["clock"]


@pytest.mark.parametrize("stream", [False, True])
def test_functions_in_a_namespace(parrot, stream):
    tools = [TOOLS[1], {"type": "namespace", "name": "met", "description": "The weather office.", "tools": TOOLS}]
    first = ask(parrot, written(("met__clock", {}), ("clock", {})), stream, tools=tools)
    assert [(call.namespace, call.name) for call in first.output] == [("met", "clock"), (None, "clock")]
    assert parrot.prompt.count("The weather office.") == 1 and first.tools[1].tools[0].name == "weather"
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "noon"}
    ask(parrot, "Noon.", tools=tools, input=[result], previous_response_id=first.id)
    assert written(("met__clock", {})) in parrot.prompt and "met__clock: noon" in parrot.prompt


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"input": []}, "0 items"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image' is not supported"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call' is not supported"),
        ({"input": [{"id": "msg_absent_0"}]}, "not stored"),
        ({"input": [{"id": "msg_a_0"}] * 2}, "twice"),
        ({"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, "'custom' is not supported"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom"}]}]}, "'custom' is not supported"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": TOOLS * 40}] * 2}, "160 functions"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "previous_response_id"),
        ({"include": ["message.output_text.logprobs"]}, "log-probabilities"),
        ({"text": {"verbosity": "low"}}, "verbosity is not supported"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "together"),
        ({"text": {"format": {"type": "json_object"}}, "regex": "a"}, "cannot be combined"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_honoured_is_refused_by_name(parrot, fields, complaint):
    with pytest.raises(openai.BadRequestError) as caught:
        parrot.server.client.responses.create(**BASE, extra_body=fields)
    assert complaint in caught.value.body["message"]
