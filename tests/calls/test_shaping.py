import copy
import re
import time

from foredraft.chat.calls import CallParser, shape_chat
from tests.calls.support import QUESTION, Template, tool, turn
from tests.calls.templates import SOURCES, chat, template

TOOLS = [
    tool("weather", {"city": {"type": "string"}}, strict=True),
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = [("weather", {"city": "Oslo"}), ("clock", {})]
RESULTS = [{"role": "tool", "tool_call_id": f"call_{n}", "content": text} for n, text in enumerate(["Rain", "Noon"])]
CHAT = [QUESTION, turn(CALLS, "One moment."), *RESULTS]


def test_a_template_without_tools_gets_them_as_text():
    plain = Template(chat(preamble=""))
    messages, variables = shape_chat([{"role": "system", "content": "Be brief."}, *CHAT], TOOLS, plain.format)
    system, _, calls, results = messages
    assert not variables and system["content"].startswith("Be brief.\n\nYou can call these functions:\n")
    assert '<tool_call>\n{"name": "...", "arguments": {...}}\n</tool_call>' in system["content"]
    assert calls == {
        "role": "assistant",
        "content": 'One moment.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    }
    tagged = "<tool_response>\nRain\n</tool_response>\n<tool_response>\nNoon\n</tool_response>"
    assert results == {"role": "user", "content": tagged}


def test_a_template_that_writes_calls_but_lists_no_tools_is_told_of_them_in_its_own_format():
    text = Template(SOURCES["markers"].replace("{% if tools %}", "{% if false %}")).text([QUESTION], TOOLS)
    assert '"name": "weather"' in text and "[CALL]...[ID]0[WITH]{...}" in text


def test_the_template_sees_whole_tools_and_the_messages_are_unchanged():
    before = copy.deepcopy([CHAT, TOOLS])
    for kind in SOURCES:
        _, variables = shape_chat(CHAT, TOOLS, template(kind).format)
        assert [list(each["function"]) for each in variables["tools"]] == [["name", "description", "parameters"]] * 2
    assert before == [CHAT, TOOLS]


def test_each_call_has_its_own_turn_and_result_where_the_template_takes_one():
    messages, _ = shape_chat([*CHAT[:2], *RESULTS[::-1]], TOOLS, template("whole reply").format)
    summary = [(each["content"], [call["id"] for call in each.get("tool_calls", [])]) for each in messages[1:]]
    assert summary == [("One moment.", ["call_0"]), ("Rain", []), ("", ["call_1"]), ("Noon", [])]


def test_ids_are_those_that_the_template_accepts():
    call_format = template("list with ids").format
    start, _ = CallParser(call_format, TOOLS).push('[CALLS][{"name": "clock", "arguments": {}}]', last=True)
    assert re.fullmatch("[a-z0-9]{9}", start.id)
    (_, calls, *results), _ = shape_chat(CHAT, TOOLS, call_format)
    ids = [call["id"] for call in calls["tool_calls"]]
    assert ids == [result["tool_call_id"] for result in results] and list(map(len, set(ids))) == [9, 9]


def test_calls_and_results_without_ids_are_paired_by_name_or_else_in_order():
    calls = turn(CALLS)
    for call in calls["tool_calls"]:
        del call["id"]
    results = [{"role": "tool", "name": "clock", "content": "Noon"}, {"role": "tool", "content": "Rain"}]
    (_, calls, noon, rain), _ = shape_chat([QUESTION, calls, *results], TOOLS, template("hermes").format)
    assert [call["id"] for call in calls["tool_calls"]] == [rain["tool_call_id"], noon["tool_call_id"]]
    assert rain["name"] == "weather"


def test_a_turn_may_have_a_thought_and_a_remark_where_the_template_takes_only_one():
    both = turn(CALLS[:1], "One moment.") | {"thinking": "Hm."}
    assert "Oslo" in template("channels").text([QUESTION, both], TOOLS)


def test_a_template_that_insists_on_a_thought_gets_an_empty_one():
    check = "{% if message.reasoning_content is undefined %}{{ raise_exception('think') }}{% endif %}{% for call"
    assert "Oslo" in Template(SOURCES["hermes"].replace("{% for call", check)).text(CHAT, TOOLS)


def test_pairing_a_result_does_not_search_every_call():
    calls = turn([("weather", {})] * 50_000 + [("clock", {})] * 5000)
    results = [{"role": "tool", "name": name, "content": ""} for name in ["clock"] * 5000 + ["weather", "clock"]]
    call_format, start = template("hermes").format, time.thread_time()
    (_, _, *paired, spare), _ = shape_chat([QUESTION, calls, *results], TOOLS, call_format)
    assert time.thread_time() - start < 5
    assert [each["tool_call_id"] for each in paired] == [f"call_{n}" for n in [*range(50_000, 55_000), 0]]
    assert spare["tool_call_id"] not in {each["tool_call_id"] for each in paired}


def test_a_run_of_user_turns_is_joined_without_copying_it_again_for_each():
    call_format, start = Template(chat(preamble="")).format, time.thread_time()
    (joined,), _ = shape_chat([{"role": "user", "content": "a" * 1998}] * 10_000, [], call_format)
    assert time.thread_time() - start < 5 and len(joined["content"]) == 2000 * 10_000 - 2
