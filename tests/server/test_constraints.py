"""A constraint is enforced or refused, in whichever server's spelling it comes."""

import json

import pytest

from tests.server.servers import CHAT, COMPLETIONS, HELLO, Parrot, serving
from tests.support.scripted import tokenizer

SCHEMA, JSON = {"const": {"a": 1}}, '{"a": 1}'
TALK = "I would rather talk, and at some length."
ODD = r"a.b (c) [d]+ \e/ ^f$ {1}|é"

both_routes = pytest.mark.parametrize("route", [CHAT, COMPLETIONS])


@pytest.fixture(scope="module")
def parrot():
    parrot = Parrot(tokenizer())
    parrot.reply = TALK
    with serving(parrot.llm) as parrot.server:
        yield parrot


def post(parrot, route, fields):
    prompt = {"messages": HELLO} if route == CHAT else {"prompt": "<|turn|>assistant\n"}
    response = parrot.server.fetch(route, prompt | {"temperature": 0} | fields)
    return response.status, json.loads(response.text)


def text_of(parrot, route, fields):
    status, answer = post(parrot, route, fields)
    assert status == 200, answer
    return answer["choices"][0]["message"]["content"] if route == CHAT else answer["choices"][0]["text"]


@both_routes
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}}, JSON),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", **SCHEMA}}}, JSON),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, JSON),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, JSON),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}}, JSON),
        ({"response_format": {"type": "json_object"}, "json_schema": SCHEMA}, JSON),
        ({"json_schema": SCHEMA, "grammar": "", "grammar_triggers": [], "bad_words": []}, JSON),
        ({"json_schema": SCHEMA, "guided_json": json.dumps(SCHEMA)}, JSON),
        ({"guided_json": SCHEMA}, JSON),
        ({"structured_outputs": {"json": SCHEMA, "regex": None, "disable_any_whitespace": True}}, JSON),
        ({"structured_outputs": {"json_object": True}, "max_tokens": 1}, "{"),
        ({"response_format": {"type": "json_object", "schema": {}}, "max_tokens": 1}, "{"),
        ({"structured_outputs": {"regex": "x{3}"}}, "xxx"),
        ({"guided_regex": "x{3}"}, "xxx"),
        ({"structured_outputs": {"choice": [ODD]}}, ODD),
        ({"guided_choice": ["No.", "I would."]}, "I would."),
    ],
    ids=str,
)
def test_what_is_enforced(parrot, route, fields, expected):
    assert text_of(parrot, route, {"max_tokens": 60} | fields) == expected


@both_routes
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"grammar": 'root ::= "x"'}, "grammar"),
        ({"json_schema": SCHEMA, "grammar_lazy": True}, "grammar_lazy"),
        ({"guided_grammar": 'root ::= "x"'}, "guided_grammar"),
        ({"structured_outputs": {"grammar": 'root ::= "x"'}}, "grammar"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " *"}}, "whitespace_pattern"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format"),
        ({"allowed_token_ids": [5]}, "allowed_token_ids"),
        ({"bad_words": ["talk"]}, "bad_words"),
        ({"guided_json": "{"}, "guided_json"),
        ({"json_schema": SCHEMA, "guided_json": {"type": "null"}}, "json_schema and guided_json"),
        ({"guided_choice": ["a"], "response_format": {"type": "json_object"}}, "guided_choice and json_object"),
    ],
    ids=str,
)
def test_what_is_refused(parrot, route, fields, named):
    status, answer = post(parrot, route, fields)
    assert status == 400 and answer["error"]["message"].startswith(named)


@both_routes
@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_every_name_of_the_token_limit(parrot, route, name):
    assert text_of(parrot, route, {name: 1}) == "I"
    assert text_of(parrot, route, {name: -1}) == TALK


@pytest.mark.parametrize(
    "refusal", [{"content": [{"type": "refusal", "refusal": "I cannot."}]}, {"content": None, "refusal": "I cannot."}]
)
def test_an_earlier_refusal_reaches_the_model(parrot, refusal):
    messages = [*HELLO, {"role": "assistant", **refusal}, *HELLO]
    assert text_of(parrot, CHAT, {"messages": messages, "modalities": ["text"]}) == TALK
    assert "assistant\nI cannot." in parrot.prompt
