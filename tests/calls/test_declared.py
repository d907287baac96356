"""A checkpoint's `response_template`, against transformers' own reading of it."""

import pytest

from tests.calls.support import QUESTION, Grammar, Template, read, tool, turn
from tests.calls.templates import SOURCES, chat, template

TOOLS = [tool("forecast", {"city": {"type": "string"}, "days": {"type": "integer"}}), tool("clock")]
CALLS = [("forecast", {"city": "Zürich", "days": 3}), ("clock", {})]
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
FIELDS = {
    "object": (
        {"open_pattern": r"\s*<use>", "close": "</use>", "transform": {"type": "function", "function": "{content}"}},
        '<use>{"name": "forecast", "arguments": {"city": "Zürich", "days": "3"}}</use>\n'
        '<use>{"name": "clock", "arguments": {}}</use>',
    ),
    "other keys": (
        {
            "open": ["<|act|>", "<|do|>"],
            "close": "<|done|>",
            "transform": {"function": {"name": "{content.tool}", "arguments": "{content.input}"}},
        },
        '<|act|>{"tool": "forecast", "input": {"city": "Zürich", "days": 3}}<|done|>'
        '<|do|>{"tool": "clock", "input": {}}<|done|>',
    ),
    "list": (
        {"open": "[CALLS]", "close": "[/CALLS]", "repeats": False, "transform_each": True, "transform": EACH},
        '[CALLS][{"name": "forecast", "arguments": {"city": "Zürich", "days": 3}}, '
        '{"name": "clock", "arguments": {}}][/CALLS]',
    ),
    "name in the tag": (
        {"open_pattern": r"<(?:call|run):(?P<name>[\w.-]+)(?: json)?>", "close_pattern": r"</call>|\Z"},
        '<call:forecast json>{"city": "Zürich", "days": 3}</call><run:clock>{}</call>',
    ),
    "bare keys": (
        {
            "open_pattern": r"<\|call>call:(?P<name>\w+)",
            "close": "<call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [["<|q|>", "<|q|>"]]},
        },
        "<|call>call:forecast{city:<|q|>Zürich<|q|>,days:3}<call|><|call>call:clock{}<call|>",
    ),
    "tags": (
        {
            "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>"},
        },
        "<tool_call>\n<function=forecast>\n<parameter=city>\nZürich\n</parameter>\n<parameter=days>3</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    ),
    "marked types": (
        {
            "open_pattern": r'<run name="(?P<name>[^"]+)">',
            "close": "</run>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r'<arg name="(?P<key>[^"]+)" text="(?P<text>true|false)">(?P<value>.*?)</arg>',
                "value_parser_by": {"group": "text", "parsers": {"true": {"name": "text"}, "false": {"name": "json"}}},
            },
        },
        '<run name="forecast"><arg name="city" text="true">Zürich</arg><arg name="days" text="false">3</arg></run>'
        '<run name="clock"></run>',
    ),
    "lines": (
        {"open_pattern": r"<run (?P<name>\w+)>\n", "close": "</run>", "content": "kv-lines"},
        "<run forecast>\ncity: Zürich\ndays: 3\n</run><run clock>\n</run>",
    ),
    "python": (
        {
            "open": "<|calls|>",
            "close": "<|done|>",
            "content": "python-call-list",
            "repeats": False,
            "transform_each": True,
            "transform": EACH,
        },
        "<|calls|>[forecast(city='Zürich', days=3), clock()]<|done|>",
    ),
}


def declaring(kind):
    calls = {"content": "json", "repeats": True, "transform": NAMED} | FIELDS[kind][0]
    return {"start_anchor": "<|turn|>assistant\n", "fields": {"tool_calls": calls, "content": {"content": "text"}}}


@pytest.mark.parametrize("kind", FIELDS)
def test_the_declared_format_is_read_written_and_enforced(kind):
    model = Template(chat(preamble=""), declaring(kind))
    assert read(model.format, TOOLS, f"Let me see. {FIELDS[kind][1]}") == ("Let me see.", CALLS)
    written = model.text([QUESTION, turn(CALLS)], TOOLS, False).rpartition("assistant\n")[2].removesuffix("<|end|>\n")
    assert read(model.format, TOOLS, written) == ("", CALLS)
    grammar = Grammar(model.format, TOOLS, written)
    assert grammar.accepts(written) and not grammar.accepts(written.replace("3", "3.5"))


@pytest.mark.parametrize("kind", FIELDS)
def test_transformers_reads_the_same(kind):
    parsing = pytest.importorskip("transformers.utils.chat_parsing.response_parser")
    model = Template(chat(preamble=""), declaring(kind))
    written = model.text([QUESTION, turn(CALLS)], TOOLS, False).rpartition("assistant\n")[2].removesuffix("<|end|>\n")
    for reply in (FIELDS[kind][1], written):
        found = parsing.parse_response(reply, declaring(kind), prefix="", tools=TOOLS)["tool_calls"]
        assert [(call["function"]["name"], call["function"]["arguments"]) for call in found] == CALLS


def test_the_chat_template_gives_the_details_where_the_two_agree():
    both = Template(SOURCES["parameters"], declaring("tags"))
    assert both.format.arguments == template("parameters").format.arguments


def test_the_declared_format_wins_where_they_differ():
    both = Template(SOURCES["hermes"], declaring("python"))
    assert read(both.format, TOOLS, FIELDS["python"][1]) == ("", CALLS)


@pytest.mark.parametrize(
    "declared",
    [
        "text",
        {"fields": {"content": {}}},
        {"version": 2, "fields": declaring("python")["fields"]},
        {"fields": {"tool_calls": {"open_pattern": "*(", "transform": NAMED}}},
        {"fields": {"tool_calls": {"open_pattern": "(" * 1500, "transform": NAMED}}},
        {"fields": {"tool_calls": {"open": 3}}},
        {"fields": {"tool_calls": {"open": "<x>", "content": "int"}}},
    ],
    ids=range(7),
)
def test_one_that_cannot_be_followed_is_passed_over(declared):
    assert Template(SOURCES["hermes"], declared).format == template("hermes").format
