import pytest

from foredraft.chat.calls import learn_format
from foredraft.errors import ModelError
from tests.calls.round_trip import CALLS, TOOLS, assert_results_go_back, assert_round_trip
from tests.calls.support import QUESTION, Grammar, Template, read, turn
from tests.calls.templates import SOURCES, chat, each_call, template


@pytest.mark.parametrize("kind", SOURCES)
def test_each_kind_of_format_round_trips(kind):
    assert template(kind).format.template.writes_calls
    assert_round_trip(template(kind))
    assert_results_go_back(template(kind))


def test_an_empty_thought_is_no_part_of_the_format():
    thinking = Template(SOURCES["hermes"].replace("{% for call", "<think>\n\n</think>\n\n{% for call"))
    assert not thinking.format.uses("</think>")
    assert_round_trip(thinking)


def test_only_the_formats_own_tokens_are_spelt_out():
    uses = template("markers").format.uses
    assert [uses(token) for token in ("[CALL]", "[WITH]", "<|end|>", "<|turn|>")] == [True, True, False, False]


def test_arguments_before_the_name():
    sorting = Template(chat(each_call("<tool_call>{{ f | tojson(sort_keys=true) }}</tool_call>")))
    reply = sorting.reply(CALLS, TOOLS)
    assert read(sorting.format, TOOLS, reply) == ("", CALLS) and Grammar(sorting.format, TOOLS).accepts(reply)


@pytest.mark.parametrize(
    ("listing", "call"),
    [
        ("Reply with <|tool_call|> followed by a JSON list. ", '<|tool_call|>[{"name": "edit", "arguments": {'),
        ("List of tools: ", '<|tool_call_start|>[edit(unit="mm")]<|tool_call_end|>'),
        ("Call them within <tool_call> tags. ", '<tool_call>\n{"name": "edit", "arguments": {"unit": "mm"}}'),
    ],
)
def test_a_template_that_only_lists_tools_is_known_by_its_prompt(listing, call):
    listed = Template(chat(preamble="{% if tools %}" + listing + "{{ tools | tojson }}{% endif %}"))
    text = listed.text([QUESTION, turn(CALLS[1:2]), {"role": "tool", "content": "Done."}], TOOLS)
    assert text.startswith(listing) and call in text and "<|turn|>tool\nDone." in text
    assert read(listed.format, TOOLS, listed.reply(CALLS, TOOLS).removesuffix("<|end|>\n")) == ("", CALLS)


@pytest.mark.parametrize(
    "source",
    [
        chat(preamble=""),
        chat(each_call("{{ f.arguments | tojson }}")),
        chat(each_call("{{ f.name }} {{ f.arguments.keys() | join }} {{ f.arguments.values() | join }}")),
        chat(each_call("{{ f | tojson | replace('<', '&lt;') }}")),
        "{{ raise_exception('no') }}",
        "{% broken",
        "",
    ],
)
def test_any_other_template_is_told_to_use_hermess_format(source):
    call_format = Template(source).format
    assert not call_format.template.writes_calls and not call_format.template.lists_tools
    assert read(call_format, TOOLS, '<tool_call>{"name": "get-time", "arguments": {}}') == ("", CALLS[2:])


def test_a_template_that_reads_tools_is_given_them():
    listing = Template("{{ tools[0].function.name }} {{ messages[0].content }}")
    assert listing.text([QUESTION], TOOLS) == "edit_file Go on."


def test_learning_takes_few_renderings_and_gives_up_early():
    asked = []

    def counted(*arguments):
        asked.append(arguments)
        return template("parameters").render(*arguments)

    def failing(*arguments):
        asked.append(arguments)
        raise ModelError("the process is lost")

    assert learn_format(counted) == template("parameters").format and len(asked) == 5
    assert not learn_format(failing).template.writes_calls and len(asked) == 5 + 2
