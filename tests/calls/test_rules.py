import random

import jsonschema
import pytest

from foredraft.chat.calls import call_rules
from foredraft.errors import RequestError
from tests.calls.support import Grammar, read, tool
from tests.calls.templates import SOURCES, template

NOT_JSON = ["parameters", "bare keys", "python", "elements"]
NODE = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 9}, "next": {"$ref": "#/$defs/node"}},
    "required": ["n"],
    "additionalProperties": False,
}
PROPERTIES = {
    "code": {"type": "string", "pattern": "^[a-c]{2}/\\d$"},
    "day": {"type": "string", "format": "date"},
    "name": {"type": "string", "minLength": 1, "maxLength": 3},
    "node": {"$ref": "#/$defs/node"},
    "note": {"type": "string"},
    "pair": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    "size": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 7}, {"type": "null"}]},
    "unit": {"enum": ["m", "mm"]},
}
RICH = tool("plan", PROPERTIES, required=["size"], additionalProperties=False, **{"$defs": {"node": NODE}})
DAYS = {"days": {"type": "integer", "maximum": 7}}
STRICT, FREE = tool("weather", DAYS, required=["days"], strict=True), tool("weather_map", DAYS)


@pytest.mark.parametrize("special", [False, True], ids=["plain", "special"])
@pytest.mark.parametrize("kind", SOURCES)
def test_whatever_the_grammar_allows_is_read_as_valid_calls(kind, special):
    model, tools = template(kind), [RICH, tool("clock", additionalProperties=False)]
    markers = model.reply([("plan", {"note": "a"})], tools) if special else ""
    grammar, chance = Grammar(model.format, tools, markers), random.Random(1)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    replies = list(filter(None, (grammar.sample(chance) for _ in range(12))))
    assert len(replies) >= 3
    for reply in replies:
        text, calls = read(model.format, tools, reply)
        assert calls and not text, reply
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("kind", [*NOT_JSON, "hermes"])
@pytest.mark.parametrize(
    ("key", "valid", "invalid"),
    [
        ("code", "ab/1", "ab/12"),
        ("day", "2024-02-29", "2023-02-29"),
        ("name", "é<b", "abcd"),
        ("node", {"n": 1, "next": {"n": 2}}, {"n": 1, "next": {"n": 10}}),
        ("pair", [True, False], [True, True, True]),
        ("size", None, 8),
        ("unit", "mm", "mmm"),
    ],
)
def test_each_keyword_is_enforced(kind, key, valid, invalid):
    model = template(kind)
    replies = [
        model.reply([("plan", dict(sorted(({"size": 1} | {key: value}).items())))], [RICH])
        for value in (valid, invalid)
    ]
    assert list(map(Grammar(model.format, [RICH], replies[0]).accepts, replies)) == [True, False]


@pytest.mark.parametrize("special", [False, True], ids=["plain", "special"])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_strict_tool_is_enforced_once_its_call_begins(kind, special):
    model, tools = template(kind), [STRICT, FREE]
    good, bad, free = ("weather", {"days": 7}), ("weather", {"days": 8}), ("weather_map", {"days": 8, "x": "y"})
    grammar = Grammar(model.format, tools, model.reply([good], tools) if special else "", required=False)
    for talk in ("", "weather is nice.", 'The weather(days=9) <b>is</b> {"name": "Ada", "arguments": 3}<|unused|>!'):
        assert grammar.accepts(talk)
    for call, allowed in ((good, True), (bad, False), (free, True)):
        for remark in ("", "I will ask about the weather."):
            assert grammar.accepts(model.reply([call], tools, remark)) == allowed
        if model.format.separator is not None:
            assert grammar.accepts(model.reply([free, call], tools)) == allowed


@pytest.mark.parametrize("markers", ["", "<tool_call>"])
def test_a_strict_tool_cannot_be_evaded_by_giving_its_arguments_first(markers):
    grammar = Grammar(template("hermes").format, [STRICT], markers, required=False)
    assert not grammar.accepts('<tool_call>[{"arguments": {"days": 8}, "name": "weather"}]')
    assert grammar.accepts("A <tool_call> tag starts a call.")
    for days in (7, 8):
        reply = f'<tool_call>[{{"type": "function", "name": "weather", "arguments": {{"days": {days}}}}}]'
        assert grammar.accepts(reply) == (days == 7)


@pytest.mark.parametrize("kind", ["hermes", "parameters"])
def test_one_call_unless_parallel(kind):
    model, call = template(kind), ("weather", {"days": 1})
    grammar = Grammar(model.format, [STRICT], parallel=False)
    assert [grammar.accepts(model.reply([call] * count, [STRICT])) for count in (1, 2)] == [True, False]


@pytest.mark.parametrize("kind", ["hermes", "whole reply", "parameters", "channels"])
def test_an_answer_may_stand_in_for_calls(kind):
    model, layout = template(kind), '"x-guidance": {"whitespace_flexible": false, "key_separator": ": "}'
    answer = f'%json {{"const": {{"nation": 1}}, {layout}}}'
    grammar = Grammar(model.format, [STRICT], required=False, answer=answer)
    assert grammar.accepts(model.reply([("weather", {"days": 1})], [STRICT]))
    assert [grammar.accepts(f'{model.format.answer_opening}{{"nation": {n}}}') for n in (1, 2)] == [True, False]


@pytest.mark.parametrize("special", [False, True], ids=["plain", "special"])
@pytest.mark.parametrize("kind", ["parameters", "bare keys", "python", "channels"])
def test_many_strict_tools_with_long_strings_stay_within_the_lexers_limits(kind, special):
    properties = {"title": {"type": "string", "maxLength": 2000}, "url": {"type": "string", "format": "uri"}}
    model, tools = template(kind), [tool(f"tool_{n}_of_many", properties, strict=True) for n in range(64)]
    reply = model.reply([("tool_7_of_many", {"title": "a <b> c", "url": "https://a.org/b?c=1"})], tools, "Well.")
    grammar = Grammar(model.format, tools, reply if special else "", required=False)
    assert grammar.accepts(reply) and not grammar.accepts(reply.replace("https://", "a b"))


def test_there_is_no_grammar_without_something_to_enforce():
    assert call_rules(template("hermes").format, [FREE], {}, required=False, parallel=True) is None


@pytest.mark.parametrize("kind", NOT_JSON)
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"not": {"type": "null"}}, "use not, which cannot be enforced"),
        ({"type": "string", "format": "duration"}, "use format duration, which cannot be enforced"),
        ({"$ref": "#/properties/x"}, r"use \$ref"),
        ({"type": "string", "minLength": "two"}, "not a valid JSON Schema"),
        ({"enum": 3}, "not a valid JSON Schema"),
    ],
)
def test_what_cannot_be_enforced_is_refused(kind, schema, cause):
    with pytest.raises(RequestError, match=f"^the parameters of f .*{cause}"):
        Grammar(template(kind).format, [tool("f", {"x": schema})])


def test_parameters_are_an_object_of_bounded_size():
    with pytest.raises(RequestError, match='must have "type": "object"'):
        Grammar(template("hermes").format, [tool("f", type="array")])
    with pytest.raises(RequestError, match="offer fewer"):
        Grammar(template("hermes").format, [tool(f"f{n}", description="x" * 90_000) for n in range(3)])
