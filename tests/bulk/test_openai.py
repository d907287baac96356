import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.bulk import items_of
from foredraft.bulk.openai import batch_request
from foredraft.files.records import Record
from tests.bulk.jobs import CHAT, SYSTEM, user
from tests.support.checkpoints import write_checkpoint

SHARED = {"seed": 1, "max_tokens": 8, "temperature": 0.7}
SCHEMA = {"enum": ["left", "right"]}
TOOL = {"name": "look", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}


def line(body, url="/v1/chat/completions", name="a"):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o-mini", **body}}


def test_each_line_runs_with_its_own_options_over_the_flags(job, llm):
    schema = {"type": "json_schema", "json_schema": {"name": "side", "strict": True, "schema": SCHEMA}}
    job.write(
        line({"messages": CHAT, "user": "me", "seed": None}, name="plain"),
        line({"messages": CHAT, "temperature": 0, "max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}),
        line({"messages": CHAT, "response_format": schema}),
        line({"prompt": "Once", "seed": 5, "logit_bias": {"70": 4}}, "/v1/completions"),
        line({"input": "One", "instructions": SYSTEM["content"], "max_output_tokens": 5.0}, "/v1/responses"),
    )
    status, _, err = job.run()
    expected = [
        (CHAT, {}),
        (CHAT, {"temperature": 0, "max_tokens": 3}),
        (CHAT, {"json_schema": SCHEMA}),
        ("Once", {"seed": 5, "logit_bias": {70: 4}}),
        ([SYSTEM, *user("One")], {"max_tokens": 5}),
    ]
    assert job.column("token_ids") == [llm.generate(prompt, **SHARED | own).token_ids for prompt, own in expected]
    assert job.column("id") == ["plain", *"aaaa"]
    assert len(job.column("logprobs")[1][0]["top"]) == 2
    assert status == 0 and "ignored: ['user']" in err and "asks for ['gpt-4o-mini']" in err


def test_several_choices_get_a_line_each_and_resume(job, llm):
    job.write(line({"messages": CHAT, "n": 3, "temperature": 5}))
    job.run()
    replies = job.column("token_ids")
    assert job.column("choice") == [0, 1, 2] and len(set(map(tuple, replies))) == 3
    assert replies[0] == llm.generate(CHAT, **SHARED | {"temperature": 5}).token_ids
    job.write(line({"messages": CHAT, "n": 4, "temperature": 5}))
    assert "4 of 4 done (3 earlier)" in job.run().err and job.column("token_ids")[:3] == replies


def test_a_result_belongs_to_its_lines_options(job):
    job.write(line({"messages": CHAT, "temperature": 0}))
    job.run()
    job.write(line({"messages": CHAT, "temperature": 1}))
    assert "other prompts or settings" in job.run().err


def test_a_tool_call_is_parsed(job):
    tool = {"type": "function", "function": TOOL}
    job.write(line({"messages": user("Go"), "tools": [tool], "tool_choice": "required", "max_tokens": 200}))
    folder = write_checkpoint(job.folder / "model", max_position_embeddings=2048)
    assert job.run("-m", folder, "--logit-bias", "1=50").status == 0
    assert {(call["name"], json.dumps(call["arguments"])) for call in job.column("tool_calls")[0]} == {("look", "{}")}


BAD_LINES = [
    (line({"input": "a"}, "/v1/embeddings"), "only /v1/chat/completions"),
    (line({"prompt": "a"}), 'needs "messages"'),
    ({"custom_id": "a", "body": "Hello"}, "give a JSON object"),
    (line({"messages": CHAT, "temprature": 0}), "did you mean temperature"),
    (line({"messages": CHAT, "temperature": "hot"}), "temperature"),
    (line({"messages": CHAT, "n": 0}), "n is 0"),
    (line({"messages": CHAT, "modalities": ["audio"]}), "only text"),
    (line({"messages": CHAT, "response_format": {"type": "json_schema"}}), "with a schema"),
    (line({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}), "not text"),
    (line({"prompt": "a", "echo": True}, "/v1/completions"), "echo"),
    (line({"input": [{"type": "function_call_output"}]}, "/v1/responses"), "only messages"),
]


def test_what_cannot_be_honoured_fails_its_own_line(job):
    job.write(*(bad for bad, _ in BAD_LINES), line({"messages": CHAT}))
    assert job.run().status == 1 and set(job.column("id")) == {"a"}
    *errors, last = job.column("error")
    assert last is None
    assert [error for error, (_, cause) in zip(errors, BAD_LINES, strict=True) if cause not in error] == []


def test_a_body_for_responses_means_what_the_chat_body_does():
    responses = {
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}],
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "json_schema", "name": "side", "schema": SCHEMA}},
        "tools": [{"type": "function", **TOOL}],
        "tool_choice": {"type": "function", "name": "look"},
    }
    request = batch_request(line(responses, "/v1/responses"))
    assert (request.prompt, request.unused) == (user([{"type": "text", "text": "Hi"}]), {"reasoning.summary"})
    assert request.keywords == {
        "reasoning_effort": "low",
        "json_schema": SCHEMA,
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": {"type": "function", "function": {"name": "look"}},
    }


@pytest.mark.parametrize(
    ("fields", "keywords"),
    [
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"response_format": {"type": "text"}, "stream": False}, {}),
        ({"logprobs": False}, {"logprobs": None}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"max_tokens": -1}, {"max_tokens": None}),
        ({"prediction": {"type": "content", "content": [{"type": "text", "text": "a"}]}}, {"prediction": "a"}),
    ],
)
def test_fields_become_keywords(fields, keywords):
    assert batch_request(line({"messages": CHAT, **fields}, "/chat/completions")).keywords == keywords


NAMES = st.sampled_from(
    [
        "input",
        "instructions",
        "text",
        "format",
        "reasoning",
        "effort",
        "tools",
        "tool_choice",
        "type",
        "content",
        "role",
        "n",
        "logprobs",
        "top_logprobs",
        "prediction",
        "response_format",
        "json_schema",
        "schema",
        "max_tokens",
        "model",
        "modalities",
        "function",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(NAMES, JSON, max_size=4), st.sampled_from([{"messages": CHAT}, {"input": "a"}]))
def test_any_body_gives_items_or_a_message(fields, prompt):
    items = items_of([Record(1, line(prompt | fields, url=None))], {"model": "m"})
    assert items and all(bool(item.key) != bool(item.error) for item in items)


def test_earlier_calls_reach_the_model_though_the_line_offers_no_tools(job):
    def after(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}
        return line({"messages": [*user("Go"), {"role": "assistant", "tool_calls": [call]}, *user("So")]})

    job.write(after("{}"), after('{"at": "sky"}'))
    assert job.run().status == 0
    short, long = job.column("prompt_tokens")
    assert short < long
