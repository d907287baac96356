"""Whatever a request gets wrong is a 4xx in OpenAI's shape."""

import json
from contextlib import closing
from functools import partial

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.errors import ForedraftError
from foredraft.server.bodies import MAX_BODY_BYTES, MAX_BRACKETS, MAX_DEPTH
from foredraft.server.errors import api_error
from foredraft.server.exchange import Exchange
from foredraft.server.fields import MAX_SCHEMA_DEPTH, parse
from foredraft.server.hosting import Hosted
from foredraft.server.protocols import anthropic, llama_server, ollama, responses
from foredraft.server.protocols.chat import ChatExchange, ChatFields
from foredraft.server.protocols.completions import CompletionExchange, CompletionFields
from foredraft.server.protocols.openai import MAX_N
from foredraft.server.store import Store
from tests.server.servers import CHAT, COMPLETIONS, HELLO
from tests.server.templates import CLOCK, TOOLS, WEATHER


def nested(depth, key="items"):
    return {} if depth == 1 else {key: nested(depth - 1, key)}


def schema(body):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": body}}}


def tool(parameters):
    return {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}],
        "tool_choice": "required",
    }


def refusal(response, status=400):
    assert response.status == status, response.text
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"} and len(error["message"]) < 300
    return error


@pytest.mark.parametrize(
    ("fields", "complaint", "param"),
    [
        ({"messages": None}, "required", "messages"),
        ({"messages": []}, "at least 1", "messages"),
        ({"messages": HELLO * 10_001}, "at most 10000", "messages"),
        ({"messages": ["Hello"]}, "JSON object", "messages[0]"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "'user'", "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "needs content", None),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text", None),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate", None),
        ({"temperature": "hot"}, "number", "temperature"),
        ({"temperature": -1}, "temperature must be", None),
        ({"max_completion_tokens": -2}, "-1", "max_completion_tokens"),
        ({"modalities": ["text", "audio"]}, "'text'", "modalities[1]"),
        ({"stream": "yes"}, "boolean", "stream"),
        ({"n": 0}, "1", "n"),
        ({"n": MAX_N + 1}, str(MAX_N), "n"),
        ({"seed": 2**64}, "64 bits", None),
        ({"stop": ["x"] * 65}, "at most 64", None),
        ({"logit_bias": {"999": 1}}, "token id", None),
        ({"top_logprobs": 2}, "logprobs", "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "20", "top_logprobs"),
        ({"lookahead": "far"}, "lookahead", None),
        ({"prediction": {"type": "content", "content": [3]}}, "each part", "prediction.content"),
        ({"functions": [{"name": "f"}]}, "use tools", "functions"),
        ({"response_format": {"type": "json_schema"}}, "json_schema", "response_format"),
        (schema({"type": "colour"}), "cannot be enforced", None),
        (schema(nested(MAX_SCHEMA_DEPTH + 1)), "nested", "response_format.json_schema.schema"),
        ({"regex": "("}, "cannot be enforced", None),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "cannot be combined", None),
        ({"tool_choice": "required"}, "no tools", "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": CLOCK}, "not among", "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "needs a field", "tool_choice"),
        ({"tools": [CLOCK, CLOCK]}, "same name", "tools"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "pattern", "tools[0].function.name"),
        ({"tools": [CLOCK] * 129}, "128", "tools"),
        (tool({"type": "string"}), "object", "tools"),
        (tool({"properties": {"x": {"$ref": "#/$defs/absent"}}}), "cannot be enforced", None),
        (tool({"description": "x" * 300_000}), "offer fewer", "tools"),
        (tool(nested(MAX_SCHEMA_DEPTH + 1)), "nested", "tools[0].function.parameters"),
        ({"metadata": nested(MAX_DEPTH)}, "nested", None),
    ],
    ids=lambda value: str(value)[:40].encode("unicode_escape").decode(),
)
def test_bad_chat_fields(server, fields, complaint, param):
    error = refusal(server.fetch(CHAT, {"messages": HELLO, "stream": True} | fields))
    assert complaint in error["message"] and error["param"] == param


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({}, "prompt: field required"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": HELLO}, "a string, a list of token ids"),
        ({"prompt": [1, "a"]}, "a string, a list of token ids"),
        ({"prompt": [True]}, "a string, a list of token ids"),
        ({"prompt": [[5], [999]]}, "999"),
        ({"prompt": ["a"] * 257}, "at most 256"),
        ({"prompt": ["a"] * 256, "prediction": {"content": "x" * 1001}}, "at most 1000 characters"),
        ({"prompt": "a", "suffix": "b"}, "middle"),
        ({"prompt": "a", "best_of": 2}, "not supported"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_completion_fields(server, fields, complaint):
    assert complaint in refusal(server.fetch(COMPLETIONS, fields))["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 100_000, b"9" * 5000, b'{"top_p": NaN}', b'{"top_p": 1e999}'],
    ids=lambda body: str(body[:16]),
)
def test_bodies_that_are_not_json_objects(server, body):
    assert "JSON" in refusal(server.fetch(CHAT, body))["message"]


def test_what_is_at_the_limits_null_or_unknown_is_accepted(server):
    fields = {
        "metadata": nested(MAX_DEPTH - 1),
        "n": MAX_N,
        "stop": None,
        "tools": None,
        "functions": [],
        "keep_alive": 5,
    }
    response = server.fetch(CHAT, {"messages": HELLO, "max_tokens": 1, **schema(nested(MAX_SCHEMA_DEPTH))} | fields)
    assert len(json.loads(response.text)["choices"]) == MAX_N


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 1, "stop_token_ids": [*range(3, 259)], "regex": "a"},
        schema({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}),
    ],
    ids=["every token ruled out", "a grammar that never ends"],
)
def test_a_request_that_leaves_itself_no_token_is_not_worth_retrying(server, fields):
    assert refusal(server.fetch(COMPLETIONS, {"prompt": "Go"} | fields))["code"] == "no_token_allowed"


def test_a_large_body_is_refused_before_it_is_sent(server):
    with closing(server.send(CHAT, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})) as connection:
        assert connection.getresponse().status == 413


def test_a_large_body_of_unstated_length_is_refused(server):
    assert refusal(server.fetch(CHAT, iter([b" " * 2**20] * 9)), 413)["code"] == "request_too_large"


def test_a_body_of_too_many_parts_is_refused_unparsed(server):
    assert "brackets" in refusal(server.fetch(CHAT, b"[],{}," * (MAX_BRACKETS // 2) + b"["), 413)["message"]


def test_other_routes_and_methods(server):
    assert "/v1/chat/completions" in refusal(server.fetch("/chat/completions", {}), 404)["message"]
    refusal(server.fetch(CHAT), 405)
    refusal(server.fetch("/docs"), 404)


def test_the_client_raises_its_own_error(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(n=0)
    assert (caught.value.param, caught.value.type) == ("n", "invalid_request_error")


_WORDS = st.sampled_from(["type", "text", "function", "name", "content", "role", "user", "auto", "object", "$ref", "5"])
_TEXT = _WORDS | st.text(st.characters(exclude_categories=()), max_size=6)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 40) | st.integers() | st.floats() | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=5,
)
_CALL = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
_COMMON = {
    "stream_options": {"include_usage": True},
    "prediction": {"type": "content", "content": [{"type": "text", "text": "x"}]},
    "logit_bias": {"5": 1},
    "stop": ["x"],
    **schema({"type": "object", "properties": {"a": {"enum": [1]}}}),
}
_TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "x"}]},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "content": "noon", "tool_call_id": "1"},
]
_FUNCTION, _TEXT_BLOCK = WEATHER["function"], {"type": "text", "text": "x"}
_BLOCKS = [
    {"role": "user", "content": [_TEXT_BLOCK, {"type": "document", "source": {"type": "text", "data": "x"}}]},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "", "signature": "foredraft:eA=="},
            {"type": "tool_use", "id": "1", "name": "clock", "input": {}},
        ],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [_TEXT_BLOCK]}]},
]
_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "x"}]},
    {"type": "reasoning", "summary": [], "encrypted_content": "foredraft:eA=="},
    {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "noon"},
]
_OLLAMA = {"options": {"num_predict": 3, "stop": ["x"], "repeat_penalty": 1.1}, "format": "json", "think": True}
_ROUTES = [
    (ChatFields, ChatExchange, _COMMON | {"messages": _TURNS, "tools": TOOLS, "tool_choice": WEATHER}),
    (CompletionFields, CompletionExchange, _COMMON | {"prompt": [[5, 6], "x"], "echo": True, "logprobs": 1}),
    (
        anthropic.MessagesFields,
        anthropic.MessagesExchange,
        {"messages": _BLOCKS, "system": [_TEXT_BLOCK], "max_tokens": 9, "thinking": {"type": "enabled"}}
        | {"tools": [{"name": "weather", "input_schema": _FUNCTION["parameters"]}], "tool_choice": {"type": "any"}},
    ),
    (
        responses.ResponseFields,
        partial(responses.ResponseExchange, store=Store()),
        {"input": _ITEMS, "text": {"format": {"type": "json_object"}}, "reasoning": {"effort": "low"}}
        | {"tools": [{"type": "function", **_FUNCTION}], "tool_choice": {"type": "function", "name": "weather"}},
    ),
    (ollama.ChatFields, ollama.prepare, _OLLAMA | {"messages": [*HELLO, *_TURNS[1:]], "tools": TOOLS}),
    (ollama.GenerateFields, ollama.prepare, _OLLAMA | {"prompt": "x", "system": "y"}),
    (llama_server.TokenizeFields, llama_server.tokenize, {"content": "x", "with_pieces": True}),
    (llama_server.DetokenizeFields, llama_server.detokenize, {"tokens": [5, 6]}),
]


def places(value):
    """Every container and key within a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@pytest.fixture(scope="module")
def served(llm):
    return Hosted("tiny", llm._session, worker=None, defaults={})


@pytest.mark.parametrize(("kind", "prepare", "valid"), _ROUTES, ids=[route[0].__name__ for route in _ROUTES])
def test_the_requests_to_be_damaged_are_valid(served, kind, prepare, valid):
    assert prepare(parse(kind, json.dumps(valid).encode()), served)


@settings(max_examples=1000)
@given(route=st.sampled_from(_ROUTES), data=st.data())
def test_any_value_anywhere_in_a_request_is_accepted_or_a_400(served, route, data):
    kind, prepare, valid = route
    request = json.loads(json.dumps(valid))
    anywhere = places(request) + [(request, name) for name in kind.model_fields]
    container, key = anywhere[data.draw(st.integers(0, len(anywhere) - 1))]
    container[key] = data.draw(_VALUES)
    try:
        fields = parse(kind, json.dumps(request).encode())
        prepared = prepare(fields, served)
        assert not isinstance(prepared, Exchange) or len(prepared.choices) == fields.choice_count
    except ForedraftError as error:
        assert api_error(error).status == 400 and "\n" not in str(error)


@given(st.binary(max_size=30))
def test_any_bytes_are_a_400(body):
    with pytest.raises(ForedraftError) as caught:
        parse(ChatFields, body)
    assert api_error(caught.value).status == 400
