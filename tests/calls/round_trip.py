"""A round trip: a template writes calls, the parser reads them back, and the grammar allows them."""

from tests.calls.support import QUESTION, Grammar, read, tool, turn

EDIT = {
    "path": "notes/日本語 é.txt",
    "text": 'Say "hi" to <b class="x">Zoë\'s</b> 🙂 & co.\n\tif a < b: print(a)\n',
    "zip": "02134",
    "line": 3,
    "ratio": -2.5,
    "force": True,
    "owner": None,
    "tags": ["a, b", 'the "c" one'],
    "options": {"depth": 2, "dry": False, "rules": [{"glob": "*.py", "sizes": [1, 2]}]},
}
_RULE = {
    "type": "object",
    "properties": {"glob": {"type": "string"}, "sizes": {"type": "array", "items": {"type": "integer"}}},
}
_OPTIONS = {
    "depth": {"type": "integer"},
    "dry": {"type": "boolean"},
    "rules": {"type": "array", "items": {"$ref": "#/$defs/rule"}},
}
_PROPERTIES = {
    "path": {"type": "string"},
    "text": {"type": "string"},
    "zip": {"type": "string", "pattern": r"^\d{5}$"},
    "line": {"type": "integer", "minimum": 1, "maximum": 7},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "owner": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "options": {"type": "object", "properties": _OPTIONS, "additionalProperties": False},
}
_DESCRIBED = {key: schema | {"description": "A field."} for key, schema in _PROPERTIES.items()}
TOOLS = [
    tool("edit_file", _DESCRIBED, required=["path", "line"], strict=True, **{"$defs": {"rule": _RULE}}),
    tool("edit", {"unit": {"type": "string", "enum": ["m", "mm"], "description": "A unit."}}),
    tool("get-time"),
]
CALLS = [("edit_file", EDIT), ("edit", {"unit": "mm"}), ("get-time", {})]


def assert_round_trip(template):
    calls = CALLS
    if "owner" not in template.reply(calls[:1], TOOLS):  # MiniMax-M3's template leaves out what is null
        calls = [("edit_file", {key: value for key, value in EDIT.items() if value is not None}), *calls[1:]]
    call_format, several = template.format, template.format.separator is not None
    replies = {
        template.reply(some, TOOLS): some for some in [*([call] for call in calls), *([calls] if several else [])]
    }
    for reply, some in replies.items():
        assert read(call_format, TOOLS, reply) == ("", some), reply
    text, found = read(call_format, TOOLS, reply := template.reply(calls[:1], TOOLS, "One moment."))
    assert found == calls[:1], reply
    if "One moment." in reply.partition("edit_file")[0] and not call_format.template.content_is_thought:
        assert text.strip() == "One moment.", reply

    wrong = template.reply([("edit_file", {"path": "a", "line": 8})], TOOLS)
    for markers in ("", "".join(replies)):
        for required in (True, False):
            grammar = Grammar(call_format, TOOLS, markers, required=required)
            for reply in replies:
                assert grammar.accepts(reply), (reply, required, bool(markers))
            assert not grammar.accepts(wrong), (wrong, required, bool(markers))
            assert grammar.accepts("No edit_file is needed.") != required


def assert_results_go_back(template):
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"Result {n}"} for n in range(len(CALLS))]
    text = template.text([QUESTION, turn(CALLS), *results], TOOLS)
    for expected in ("notes/", "mm", "get-time", *(result["content"] for result in results)):
        assert expected in text.rpartition(QUESTION["content"])[2]
