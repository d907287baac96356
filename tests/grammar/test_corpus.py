"""Schemas as pydantic and zod write them. pydantic and the jsonschema package judge what a random model writes."""

import datetime
import json
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from jsonschema.validators import validator_for

from foredraft import RequestError
from foredraft.grammar import GrammarCompiler, Matcher
from tests.grammar.classes import ENFORCED, LOOSER_THAN_THE_CLASS, REFUSED, adapter
from tests.support.checkpoints import TOKENIZER_SIZE
from tests.support.scripted import EOS, tokenizer

ZOD = {
    entry["name"]: entry["schema"]
    for entry in map(json.loads, Path(__file__).with_name("zod.jsonl").read_text().splitlines())
}
ZOD_REFUSED = {
    "zod 4: record by uuid": "propertyNames",
    "zod 4: duration": "look-around",
    "zod 4: jwt": "jwt",
    "zod 3: set": "uniqueItems",
}


@pytest.fixture(scope="module")
def compile_schema():
    compiler = GrammarCompiler(tokenizer(), TOKENIZER_SIZE, frozenset([EOS]))
    return lambda schema: compiler.compile(json_schema=schema)


def samples(grammar, count=12):
    """Texts from a model that likes punctuation and short numbers, so that it comes to an end."""
    spellings = [tokenizer().token_bytes(token) for token in range(TOKENIZER_SIZE)]
    weights = np.array([40 if text in b'"]},' else 8 if text in b"@.:=az" else 1 for text in spellings], float)
    weights[[not text.isascii() for text in spellings]] = 0.02
    rng = np.random.default_rng(0)
    for _ in range(count):
        matcher, text = Matcher(grammar, frozenset()), b""
        while not matcher.finished():
            chances = weights * ~matcher.ruled_out(())
            matcher.extend([token := int(rng.choice(TOKENIZER_SIZE, p=chances / chances.sum()))])
            text += spellings[token]
        yield text.decode()


def accepts(grammar, value):
    parser = grammar.start.deep_copy()
    return parser.consume_tokens(tokenizer().encode(json.dumps(value))) and parser.is_accepting()


def assert_valid(schema, text):
    validator_for(schema)(schema).validate(json.loads(text))


@pytest.mark.parametrize("name", [*ENFORCED, *LOOSER_THAN_THE_CLASS])
def test_what_is_written_for_a_pydantic_class_is_valid(compile_schema, name):
    reply = adapter((ENFORCED | LOOSER_THAN_THE_CLASS)[name])
    schema = reply.json_schema()
    for text in samples(compile_schema(schema)):
        assert_valid(schema, text)
        if name in ENFORCED:
            reply.validate_json(text)


@pytest.mark.parametrize("name", [name for name in ZOD if name not in ZOD_REFUSED])
def test_what_is_written_for_a_zod_type_is_valid(compile_schema, name):
    for text in samples(compile_schema(ZOD[name])):
        assert_valid(ZOD[name], text)


@pytest.mark.parametrize("name", [*REFUSED, *ZOD_REFUSED])
def test_the_rest_are_refused_by_name(compile_schema, name):
    schema, cause = (
        (adapter(REFUSED[name][0]).json_schema(), REFUSED[name][1])
        if name in REFUSED
        else (ZOD[name], ZOD_REFUSED[name])
    )
    with pytest.raises(RequestError, match=cause):
        compile_schema(schema)


def test_a_date_is_allowed_just_if_it_is_real(compile_schema):
    dates, moments = (compile_schema({"type": "string", "format": name}) for name in ("date", "date-time"))
    leap_days = [f"{year:04}-02-29" for year in [*range(1890, 2110), *range(0, 10_000, 100)]]
    for text in [*leap_days, "0000-01-01", *(f"2023-{m:02}-{d:02}" for m, d in product(range(14), range(33)))]:
        try:
            real = bool(datetime.date.fromisoformat(text))
        except ValueError:
            real = False
        assert accepts(dates, text) == accepts(moments, f"{text}T23:59:59.5+01:00") == real, text
    assert not accepts(moments, "2023-01-01T10:10:60Z")


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)(?!.*\.\.)[a.+\n]*$",
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
        r"^(?=.*a)(?=[^)|]*1)(a|1|\.)+$",
        r"^(?=a|1)(?=.{2,3}$)",
    ],
)
def test_leading_lookaheads_mean_what_they_do_in_python(compile_schema, pattern):
    grammar, expected = compile_schema({"type": "string", "pattern": pattern}), re.compile(pattern.replace("$", r"\Z"))
    for text in ("".join(letters) for size in range(5) for letters in product("a1.+\n", repeat=size)):
        assert accepts(grammar, text) == bool(expected.search(text)), text


def tag(value, required=("k",)):
    return {"type": "object", "properties": {"k": {"const": value}}, "required": list(required)}


ARRAYS = [list(items) for size in range(4) for items in product([1, True, "a"], repeat=size)]
OBJECTS = [{}, *({key: value} for key in ("k", "ab", "abc") for value in (1, 2, "x")), {"k": 1, "ab": 1}, None]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True, "items": {"enum": [1, 1.0, True, "a"]}, "minItems": 1},
        {"type": "array", "uniqueItems": True, "items": {"enum": [1, "a"], "type": "string"}},
        {"type": "array", "uniqueItems": True, "maxItems": 1},
        {"type": "array", "uniqueItems": False},
        {"propertyNames": {"enum": ["k", "ab"]}, "properties": {"k": {"const": 1}, "abc": {}}},
        {"propertyNames": {"const": "ab"}, "additionalProperties": {"type": "integer"}},
        {"propertyNames": {"pattern": "b$"}, "additionalProperties": {"type": "integer"}},
        {"propertyNames": {"maxLength": 2}},
        {"anyOf": [{"not": {}}, {"type": "null"}]},
        {"oneOf": [{"$ref": "#/$defs/_0"}, {"$ref": "#/$defs/b"}], "$defs": {"_0": tag(1), "b": tag(2)}},
        {"oneOf": [tag(1), tag(2) | {"additionalProperties": {"$ref": "#/oneOf/0/properties/k"}}]},
        {"enum": [{"k": 1}, {"format": "path"}], "default": {"uniqueItems": True}},
    ],
    ids=range(12),
)
def test_a_rewritten_schema_allows_just_what_the_original_does(compile_schema, schema):
    grammar, validator = compile_schema(schema), validator_for(schema)(schema)
    for value in [*ARRAYS, *OBJECTS]:
        assert accepts(grammar, value) == validator.is_valid(value), value


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": tag(1), "b": tag(1.0)}},
        {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": tag(1, ()), "b": tag(2, ())}},
        {"oneOf": [{"$ref": "#"}, tag(1)], "discriminator": {"propertyName": "k"}},
        {"type": "array", "uniqueItems": True, "items": {"enum": list(range(7))}},
        {"type": "array", "uniqueItems": True, "items": {"$ref": "#/items"}},
        {"propertyNames": {"pattern": "a", "maxLength": 2}},
        {"type": "string", "pattern": "^(?=a)b|c"},
        {"type": "string", "pattern": "^(?!a)."},
        {"type": "string", "pattern": "a", "format": "json-pointer"},
    ],
    ids=range(9),
)
def test_what_cannot_be_exact_is_not_approximated(compile_schema, schema):
    with pytest.raises(RequestError, match="cannot be enforced"):
        compile_schema(schema)
