import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.chat.calls import CallParser
from foredraft.chat.calls.output import HELD_CHARS
from foredraft.chat.calls.writing import written_calls
from foredraft.results import Answer, CallArguments, CallStart
from tests.calls.support import cut_at, parsed, read, tool
from tests.calls.templates import SOURCES, template

NAMES = ("f", "get_time")
TYPED = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "integer", "array"]},
    "sizes": {"type": "array", "items": {"$ref": "#/properties/count"}},
    "level": {"enum": ["1", "2"]},
}
TOOLS = [tool("f", TYPED), tool("get_time"), tool("ns:get.time")]
F, TIME = '{"name": "f", "arguments": {"x": 1}}', '{"name": "get_time", "arguments": {}}'
BOTH = [("f", {"x": 1}), ("get_time", {})]
LONG = "\n".join(["a line of a file."] * 10)


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def with_arguments(arguments):
    return tagged(f'{{"name": "f", "arguments": {arguments}}}')


def with_parameters(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return tagged(f"<function=f>\n{parameters}</function>")


def format_of(kind):
    return template(kind).format


@pytest.mark.parametrize("kind", ["hermes", "whole reply"])
@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (f"Let me see.\n\n{tagged(F)}\n{tagged(TIME)}\n", "Let me see.", BOTH),
        (f"{tagged(F)}\nDone.", "\nDone.", BOTH[:1]),
        (f"<tool_call>{F}<tool_call>{TIME}", "", BOTH),
        (f"<tool_call>[{F}, {TIME}]</tool_call>", "", BOTH),
        (f"a <<tool_call>{F}", "a <", BOTH[:1]),
        (tagged(f"```json\n{F}\n```") + tagged(f"```\n{TIME}\n```") + "\n```sh", "\n```sh", BOTH),
        (tagged(F[:-1]) + tagged(TIME), "", BOTH),
        (f"{F}; {TIME}".replace("arguments", "parameters"), "", BOTH),
        ('{"type": "function", "name": "f", "parameters": {"x": 1}}', "", BOTH[:1]),
        (tagged('{"arguments": {"x": 1}, "name": "f"}'), "", BOTH[:1]),
        (tagged(r'{"name": "f", "arguments": "{\"x\": 1}"}'), "", BOTH[:1]),
        (tagged('{"name": "get_time"}'), "", BOTH[1:]),
        (tagged('{"name": "get_time", "arguments": null}'), "", BOTH[1:]),
        (tagged("{'name': 'f', 'arguments': {'x': 1},}"), "", BOTH[:1]),
        (with_arguments(r'{"s": "}</tool_call>\\"}'), "", [("f", {"s": "}</tool_call>\\"})]),
    ],
)
def test_calls_as_json_objects(kind, reply, text, calls):
    assert read(format_of(kind), TOOLS, reply) == (text, calls)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("{'text': 'it's', 'flag': True, 'maybe': None}", {"text": "it's", "flag": True, "maybe": None}),
        ('{text: "a", count: 2,}', {"text": "a", "count": 2}),
        ('{"text": "a" "count": 2 "sizes": [1 2,]}', {"text": "a", "count": 2, "sizes": [1, 2]}),
        ('{"text": "two\nlines\tand a tab"}', {"text": "two\nlines\tand a tab"}),
        ('{"text": "print("hi", end="")"}', {"text": 'print("hi", end="")'}),
        (r'{"text": "C:\dir \d+ \u12 \ud83d\ude42 \ud83d"}', {"text": "C:\\dir \\d+ \\u12 🙂 \ufffd"}),
        ('{"text": New York, "count": +007, "ratio": .5}', {"text": "New York", "count": 7, "ratio": 0.5}),
        ('{"text": "a", // the text\n"count": 2}', {"text": "a", "count": 2}),
        ('{"count": "3", "flag": "false", "sizes": "[1]"}', {"count": 3, "flag": False, "sizes": [1]}),
        ('{"text": 12345, "sizes": ["1", "x"], "either": "3"}', {"text": "12345", "sizes": [1, "x"], "either": "3"}),
    ],
)
def test_nearly_json_is_mended_and_typed(written, meant):
    assert read(format_of("hermes"), TOOLS, with_arguments(written)) == ("", [("f", meant)])


@pytest.mark.parametrize("ending", ["\n</tool_call>", ""])
@pytest.mark.parametrize(("written", "meant"), [('{"text": "a"', {"text": "a"}), ('{"x": [[1', {"x": [[1]]})])
def test_brackets_that_are_left_open_at_the_end_are_closed(written, meant, ending):
    reply = f'<tool_call>{{"name": "f", "arguments": {written}{ending}'
    assert read(format_of("hermes"), TOOLS, reply) == ("", [("f", meant)])


@pytest.mark.parametrize(
    "reply",
    [
        " a < b, and <tool_cal \n",
        f"For example:\n{F}",
        tagged(F.replace('"f"', '"unknown"')),
        tagged("f(x=1)"),
        tagged('{"name": ["f"], "arguments": {}}'),
        '<tool_call>\n{"name": "f", "argu',
        '<tool_call>{"name": "f", "arguments": {"x": [1, ',
        '{"name": "f", "age": 3}',
        '{"name": "f", "address": {"city": "Oslo"}}',
        '{"name": ' + "[" * 5000 + "]" * 5000 + "}",
        '{"arguments": ' + "[" * 5000 + "]" * 5000 + "}",
        *map(with_arguments, ['{"text": "a", "count": }', '{"text": "a}', '{"count": two}', '{"ratio": NaN}', "[1]"]),
        *map(with_arguments, ['{"text": "a", 3, "b": "c"}', '{"ratio": 1e999}', '"some text"', "{...}", '{"a" 1}']),
    ],
    ids=lambda reply: reply[:60],
)
def test_anything_else_is_text(reply):
    assert read(format_of("hermes"), TOOLS, reply) == (reply, [])


@pytest.mark.parametrize(
    ("values", "meant"),
    [
        (
            {"text": "3", "count": "3", "ratio": "3.5", "flag": "True"},
            {"text": "3", "count": 3, "ratio": 3.5, "flag": True},
        ),
        ({"text": "null", "maybe": "null", "level": "1"}, {"text": "null", "maybe": None, "level": "1"}),
        ({"text": "", "maybe": "none", "count": " 3.0 "}, {"text": "", "maybe": "none", "count": 3}),
        ({"text": "  indented\n", "count": "many"}, {"text": "  indented\n", "count": "many"}),
        ({"either": "[1]", "sizes": "['1', 2]"}, {"either": [1], "sizes": [1, 2]}),
        ({"either": "[a link](b)", "text": '{"a": 1}'}, {"either": "[a link](b)", "text": '{"a": 1}'}),
        ({"either": "007", "other": "7", "more": "seven"}, {"either": "007", "other": 7, "more": "seven"}),
        ({"text": "ends with </parameter> or\n</function>."}, {"text": "ends with </parameter> or\n</function>."}),
    ],
)
def test_values_between_tags_are_typed_by_the_schema(values, meant):
    ((_, found),) = read(format_of("parameters"), TOOLS, with_parameters(**values))[1]
    assert json.dumps(found) == json.dumps(meant)


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("parameters", "<tool_call><function=f><parameter=count>3</parameter></function></tool_call>"),
        ("parameters", "<tool_call>\n<function=f>\n<parameter=count>\n3\n</function>\n</tool_call>\n"),
        ("parameters", "<tool_call>\n<function=f>\n<parameter=count>\n3\n</parameter>"),
        ("markers", '[CALL]f[WITH]{"count": 3}'),
        ("python", '<|calls|>[ f ( count = "3" , ) ]'),
        ("channels", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"count":3}'),
        ("channels", '<|start|>assistant<|channel|>analysis to=functions.f code<|message|>{"count":3}<|call|>'),
        ("channels", 'to=functions.f<|channel|>commentary <|constrain|> json<|message|>{"count":3}'),
    ],
)
def test_a_model_may_stray_from_its_template(kind, reply):
    assert read(format_of(kind), TOOLS, reply) == ("", [("f", {"count": 3})])


def test_a_type_that_the_format_marks_outweighs_the_schema():
    reply = '<calls><run name="f"><arg name="either" text="true">3</arg></run></calls>'
    assert read(format_of("marked types"), TOOLS, reply) == ("", [("f", {"either": "3"})])


@pytest.mark.parametrize("kind", SOURCES)
def test_names_may_hold_dots_and_colons(kind):
    calls = [("ns:get.time", {})]
    assert read(format_of(kind), TOOLS, template(kind).reply(calls, TOOLS)) == ("", calls)


def test_later_calls_are_dropped_unless_parallel():
    reply = tagged(F) + tagged(TIME)
    assert parsed(format_of("hermes"), TOOLS, *reply, parallel=False) == ("", [("f", '{"x": 1}')])


def test_text_is_not_held_back():
    assert CallParser(format_of("hermes"), TOOLS).push('{"answer": 4') == [Answer('{"answer": 4')]
    assert CallParser(format_of("hermes"), TOOLS).push('Now. <tool_call>{"name": "f"') == [Answer("Now.")]


@pytest.mark.parametrize("kind", SOURCES)
def test_long_arguments_come_as_they_are_written(kind):
    reply = template(kind).reply([("f", {"text": f"{LONG}PAUSE and the rest"})], TOOLS)
    parser = CallParser(format_of(kind), TOOLS)
    start, arguments = parser.push(reply.partition("PAUSE")[0])
    assert isinstance(start, CallStart) and arguments == CallArguments(0, json.dumps({"text": LONG})[:-2])
    assert parser.push("PAU") == [CallArguments(0, "PAU")]


@pytest.mark.parametrize(
    ("kind", "reply", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": [1, ', '{"x": [1'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": 12', '{"x": 12'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"text": "', '{"text": "'),
        ("parameters", "<tool_call>\n<function=f>\n<parameter=text>\nab", '{"text": "ab'),
        ("parameters", "<tool_call>\n<function=f>\n<parameter=text>\nab\n</parameter>\n", '{"text": "ab"'),
    ],
)
def test_a_call_that_runs_out_of_tokens_is_left_incomplete(kind, reply, arguments):
    for pieces in ([reply], reply):
        assert parsed(format_of(kind), TOOLS, *pieces, cut=True) == ("", [("f", arguments)])


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("hermes", with_arguments(f'{{"text": {json.dumps(LONG)}, "count": ?}}')),
        ("hermes", with_arguments(f'{{"text": "{LONG} x = {{"a": "b"}} and the other half"}}')),
        ("hermes", with_arguments(f'{{"text": "{LONG}')),
        ("parameters", with_parameters(text=LONG).partition("\n</parameter>")[0]),
    ],
    ids=["bad value", "stray quotes", "open string", "open tag"],
)
def test_a_call_that_goes_wrong_after_it_began_to_stream_is_left_open_and_becomes_text(kind, reply):
    assert len(LONG) > HELD_CHARS
    assert read(format_of(kind), TOOLS, reply) == (reply, [])
    ((_, arguments),) = parsed(format_of(kind), TOOLS, reply)[1]
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


def test_a_broken_call_does_not_use_up_the_only_one_allowed():
    broken = with_arguments(f'{{"text": {json.dumps(LONG)}, "count": ?}}')
    assert parsed(format_of("hermes"), TOOLS, broken + tagged(F), parallel=False)[1][-1] == ("f", '{"x": 1}')


def test_a_closing_tag_that_runs_out_of_tokens_is_not_text():
    for pieces in ([tagged(F)[:-4]], tagged(F)[:-4]):
        assert parsed(format_of("hermes"), TOOLS, *pieces, cut=True) == ("", [("f", '{"x": 1}')])


@pytest.mark.parametrize("kind", ["hermes", "parameters", "python"])
@pytest.mark.parametrize("unit", ["word ", " ", "<", '"', '", "', "\\", "<tool_call>", "\n</parameter>"])
def test_time_is_linear_in_the_reply(kind, unit):
    start = template(kind).reply([("f", {"text": "HERE"})], TOOLS).partition("HERE")[0]

    def seconds(count):
        began = time.process_time()
        for lead in ("", start):
            parsed(format_of(kind), TOOLS, lead, *[unit] * count)
        return time.process_time() - began

    assert seconds(4000) < 20 * seconds(500) + 0.1


def _soup(kind):
    """Pieces of a format's own text, jumbled."""
    whole = written_calls([{"name": "f", "arguments": {"text": LONG, "sizes": [1], "x": {"y": None}}}], format_of(kind))
    pieces = st.builds(lambda start, length: whole[start:][:length], st.integers(0, len(whole)), st.integers(1, 40))
    starts = st.integers(0, len(whole)).map(lambda end: whole[:end])
    return st.lists(pieces | starts | st.sampled_from([whole, *"{}[]()\"',;:\\ \n<é"]), max_size=8).map("".join)


_CUTS = st.lists(st.integers(0, 400), max_size=12)


@pytest.mark.parametrize("kind", SOURCES)
@settings(max_examples=40)
@given(st.data(), _CUTS)
def test_any_text_gives_valid_json_however_it_is_cut_and_none_is_lost(kind, data, cuts):
    reply, call_format = data.draw(_soup(kind)), format_of(kind)
    text, calls = read(call_format, TOOLS, reply)
    assert parsed(call_format, TOOLS, *cut_at(reply, cuts)) == parsed(call_format, TOOLS, reply)
    assert all(isinstance(arguments, dict) for _, arguments in calls)
    assert calls or text == reply or call_format.ignored


_STRINGS = st.text(max_size=5) | st.lists(st.sampled_from([*"{}[]\"',:\\ \né", "</tool_call>", F]), max_size=6).map(
    "".join
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _STRINGS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_STRINGS, inner, max_size=2),
    max_leaves=5,
)
_CALLS = st.lists(
    st.tuples(st.just("get_time"), st.dictionaries(_STRINGS, _VALUES, max_size=3)), min_size=1, max_size=3
)


@settings(max_examples=200)
@given(st.text("ab<>{} \n", max_size=8), _CALLS, st.sampled_from([None, 2]), st.booleans(), st.booleans(), _CUTS)
def test_any_valid_json_keeps_its_meaning(before, calls, indent, ascii_only, hermes, cuts):
    key = "arguments" if hermes else "parameters"
    bodies = [json.dumps({"name": name, key: value}, indent=indent, ensure_ascii=ascii_only) for name, value in calls]
    reply = before + "\n".join(map(tagged, bodies)) if hermes else "; ".join(bodies)
    text, found = parsed(format_of("hermes" if hermes else "whole reply"), TOOLS, *cut_at(reply, cuts))
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls
    assert text.rstrip() == (before.rstrip() if hermes else "")


_ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": st.text("ab \n\t\"'<>/&{}[],:=\\é🙂", max_size=90),
        "count": st.integers(),
        "flag": st.booleans(),
        "maybe": st.none(),
        "sizes": st.lists(st.integers(), max_size=3),
    },
)


@pytest.mark.parametrize("kind", SOURCES)
@settings(max_examples=25)
@given(_ARGUMENTS, _CUTS)
def test_whatever_a_template_writes_is_read_back(kind, arguments, cuts):
    reply = template(kind).reply([("f", arguments)], TOOLS)
    text, ((name, found),) = parsed(format_of(kind), TOOLS, *cut_at(reply, cuts))
    assert (text, name, json.loads(found)) == ("", "f", arguments)
