"""A grammar that cannot be enforced is refused in one line, before any work."""

import json
import sys
import time
from functools import reduce

import pytest

from foredraft import RequestError
from foredraft.grammar import GrammarCompiler
from foredraft.grammar.schemas import MAX_PROPERTIES, MAX_REFERENCE_DEPTH, MAX_SCHEMA_DEPTH
from tests.support.scripted import Rig, babbling


@pytest.fixture(scope="module")
def rig():
    return Rig(babbling())


def refusal(rig, options):
    with pytest.raises(RequestError) as caught:
        rig.session.options(options)
    message = str(caught.value)
    assert "\n" not in message and len(message) < 250
    return message


def nested(depth, innermost):
    return reduce(lambda inner, _: {"items": inner}, range(depth - 1), innermost)


def chained(links, depth=1):
    definitions = {str(link): nested(depth, {"$ref": f"#/$defs/{link + 1}"}) for link in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {}}}


def holding_itself():
    schema = {}
    schema["items"] = schema
    return schema


BAD_SCHEMAS = {
    "a list": ([], "must be a dictionary"),
    "a class": (dict, "must be a dictionary"),
    "broken text": ('{"type": ', "not valid JSON"),
    "text of a number": ("3", "must be a dictionary"),
    "a set": ({"enum": {1}}, "JSON data"),
    "NaN": ({"const": float("nan")}, "JSON data"),
    "a surrogate": ({"const": "\ud800"}, "cannot be enforced"),
    "an unknown type": ({"type": "text"}, "Invalid type: text"),
    "an unsupported keyword": ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    "a contradiction": ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    "a dangling reference": ({"$ref": "#/$defs/missing"}, "missing"),
    "only itself": ({"$ref": "#"}, "no text matches"),
    "deep": (nested(MAX_SCHEMA_DEPTH + 1, {}), "nested more than 64"),
    "deep text": ('{"items":' * 9000 + "{}" + "}" * 9000, "nested more than 64"),
    "holding itself": (holding_itself(), "nested more than 64"),
    "a long chain of references": (chained(3000), "references"),
    "a deep chain of references": (chained(40, 50), "references"),
    "a vast tree of shared parts": (reduce(lambda inner, _: {"anyOf": [inner] * 9}, range(25), {}), "100000 char"),
    "long": ({"description": "a" * 100_001}, "100000 char"),
    "long text": (" " * 100_001, "100000 char"),
    "many properties": ({"properties": {str(name): {} for name in range(1001)}}, "1000 properties"),
    "a long pattern": ({"pattern": "a?" * 5001}, "at most 10000"),
    "a long pattern for keys": ({"patternProperties": {"a?" * 5001: {}}}, "at most 10000"),
    "a long pattern for commas": ({"x-guidance": {"item_separator": "a?" * 5001}}, "at most 10000"),
    "a long pattern for spaces": ({"x-guidance": {"whitespace_pattern": "a?" * 5001}}, "at most 10000"),
}


@pytest.mark.parametrize(("schema", "cause"), BAD_SCHEMAS.values(), ids=BAD_SCHEMAS)
def test_a_bad_schema(rig, schema, cause):
    assert cause in refusal(rig, {"json_schema": schema})


def test_a_reference_to_another_document_is_not_followed(rig, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "null"}')
    assert "cannot be enforced" in refusal(rig, {"json_schema": {"$ref": path.as_uri()}})


@pytest.mark.parametrize("schema", [nested(MAX_SCHEMA_DEPTH, {}), chained(MAX_REFERENCE_DEPTH // 52, 50), {}])
def test_a_schema_at_the_limits_works(rig, schema):
    assert rig.llm.generate([5], json_schema=schema, max_tokens=1).token_ids


def test_an_object_with_the_most_properties_can_be_written_to_its_end(rig):
    properties = {f"p{number}": {"type": "boolean"} for number in range(MAX_PROPERTIES)}
    schema = {"type": "object", "properties": properties, "required": ["p999"], "additionalProperties": False}
    assert "p999" in json.loads(rig.llm.generate([5], json_schema=schema, seed=1).text)


@pytest.mark.parametrize(
    ("regex", "cause"),
    [
        (5, "must be a string"),
        ("", "not empty"),
        ("(a", "unclosed group"),
        ("a\\", "backslash"),
        ("(?=a)b", "look-around"),
        (r"(a)\1", "backreferences"),
        (r"\ba", "word boundaries"),
        (r"[^\s\S]", "no text matches"),
        ("\ud800", "surrogates"),
        pytest.param("(" * 300 + "a" + ")" * 300, "nested", id="deep"),
        pytest.param("a" * 10_001, "at most 10000", id="long"),
    ],
)
def test_a_bad_regex(rig, regex, cause):
    assert cause in refusal(rig, {"regex": regex})


def test_a_lark_grammar_is_checked_with_its_schemas(rig):
    compiler = GrammarCompiler(rig.session.tokenizer, rig.session.vocab_size, frozenset())
    with pytest.raises(RequestError, match="references"):
        compiler.compile(lark=f"start: %json {{}} %json {json.dumps(chained(3000))}")
    with pytest.raises(RequestError, match="cannot be enforced"):
        compiler.compile(lark="start: missing")
    tool = {"name": "f", "parameters": {"type": "object", **chained(3000)}}
    assert "references" in refusal(rig, {"tools": [tool], "tool_choice": "required"})


def test_only_one_grammar_may_be_given(rig):
    assert "json_schema and regex" in refusal(rig, {"json_schema": {}, "regex": "a"})


def test_without_llguidance_the_error_says_how_to_install_it(rig, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert '".[serve]"' in refusal(rig, {"regex": "a"})
    assert rig.llm.generate([5], max_tokens=1).token_ids


def test_patterns_that_are_too_slow_to_compare_in_pairs(rig):
    schema = {"patternProperties": {f"^k{number}$": {} for number in range(6000)}}
    assert "compiling it takes over" in refusal(rig, {"json_schema": schema})


def test_a_short_schema_that_would_take_for_ever_to_compile(rig):
    """Each definition holds two copies of the one before."""
    twice = [{"properties": {key: {"$ref": f"#/$defs/{n}", "type": "object"} for key in "ab"}} for n in range(40)]
    schema = {"$ref": "#/$defs/40", "$defs": {str(n): part | {"type": "object"} for n, part in enumerate([{}, *twice])}}
    assert "compiling it takes over" in refusal(rig, {"json_schema": schema})


def test_unclosed_classes_after_a_lookahead_are_scanned_once(rig):
    start = time.thread_time()
    assert "cannot be enforced" in refusal(rig, {"json_schema": {"anyOf": [{"pattern": "^(?=a)" + "[" * 9990}] * 9}})
    assert time.thread_time() - start < 2
