import json
from contextlib import ExitStack

import pytest
import tokenizers

from foredraft.text import Tokenizer
from tests.server.servers import HELLO, Parrot, serving
from tests.server.templates import CITIES, CLOCK, HERMES, LLAMA3, TOOLS, WEATHER
from tests.support.checkpoints import CHAT_TEMPLATE, write_checkpoint

OSLO = {"city": "Oslo", "days": 2}
TAGS = ["<tool_call>", "</tool_call>"]
# The template, and whether its tags are tokens: plain ones as in Qwen, or special ones, which the text leaves out.
KINDS = {
    "hermes": (HERMES, None),
    "qwen": (HERMES, False),
    "special": (HERMES, True),
    "llama3": (LLAMA3, None),
    "prompted": (CHAT_TEMPLATE, None),
}


@pytest.fixture(scope="module")
def parrots(tmp_path_factory):
    started = {}
    with ExitStack() as stack:
        for kind, (template, special) in KINDS.items():
            folder = write_checkpoint(tmp_path_factory.mktemp(kind), chat_template=template)
            if special is not None:
                backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
                backend.add_tokens([tokenizers.AddedToken(tag, special=special) for tag in TAGS])
                backend.save(str(folder / "tokenizer.json"))
            parrot = started[kind] = Parrot(Tokenizer.load(folder, kind))
            parrot.server = stack.enter_context(serving(parrot.llm))
        yield started


def written(kind, *calls):
    if kind == "llama3":
        return "; ".join(json.dumps({"name": name, "parameters": value}) for name, value in calls)
    bodies = [json.dumps({"name": name, "arguments": value}) for name, value in calls]
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def ask(parrot, reply, **fields):
    parrot.reply = reply
    return parrot.server.chat(**{"tools": TOOLS, "temperature": 0, "max_tokens": 300, **fields}).choices[0]


@pytest.mark.parametrize("kind", KINDS)
def test_calls_are_read_whole_and_streamed(parrots, kind):
    calls = [("weather", OSLO), ("clock", {})]
    choice = ask(parrots[kind], written(kind, *calls))
    assert (calls_in(choice.message), choice.message.content, choice.finish_reason) == (calls, None, "tool_calls")
    assert "weather" in parrots[kind].prompt and len({call.id for call in choice.message.tool_calls}) == 2

    for lookahead in (0, 6):
        fields = {"model": "tiny", "messages": HELLO, "temperature": 0, "extra_body": {"lookahead": lookahead}}
        with parrots[kind].server.client.chat.completions.stream(**fields | {"tools": TOOLS}) as stream:
            deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
            (streamed,) = stream.get_final_completion().choices
        assert (calls_in(streamed.message), streamed.finish_reason) == (calls, "tool_calls")
        parts = [part for delta in deltas for part in delta.tool_calls or []]
        assert len(parts) > 2 and [part.index for part in parts] == sorted(part.index for part in parts)
        assert [(part.index, part.type) for part in parts if part.id] == [(0, "function"), (1, "function")]


def test_long_arguments_stream_as_they_are_written(parrots):
    parrots["hermes"].reply = written("hermes", ("weather", arguments := {"city": "Llanfair" * 20}))
    chunks = parrots["hermes"].server.chat(tools=TOOLS, temperature=0, stream=True)
    pieces = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert len(pieces) > 10 and json.loads("".join(pieces)) == arguments


def test_text_beside_a_call_and_without_one(parrots):
    choice = ask(parrots["hermes"], "One moment.\n" + written("hermes", ("clock", {})))
    assert (choice.message.content, calls_in(choice.message)) == ("One moment.", [("clock", {})])
    choice = ask(parrots["hermes"], "It is noon. <to")
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        "It is noon. <to",
        None,
        "stop",
    )


def test_a_call_that_is_cut_short_ends_with_length(parrots):
    reply = written("hermes", ("weather", OSLO))
    choice = ask(parrots["hermes"], reply, max_tokens=len(parrots["hermes"].tokenizer.encode(reply.split("Oslo")[0])))
    assert (choice.message.tool_calls[0].function.arguments, choice.finish_reason) == ('{"city": "', "length")


def test_tool_choice_none_offers_nothing(parrots):
    choice = ask(parrots["hermes"], reply := written("hermes", ("clock", {})), tool_choice="none")
    assert (choice.message.content, choice.message.tool_calls) == (reply, None)
    assert "clock" not in parrots["hermes"].prompt


@pytest.mark.parametrize("kind", KINDS)
def test_a_required_call_is_made_by_a_model_that_would_rather_talk(parrots, kind):
    choice = ask(parrots[kind], "I would rather talk.", tool_choice=WEATHER, temperature=1, seed=1)
    ((name, arguments),) = calls_in(choice.message)
    assert name == "weather" and arguments["city"] in CITIES and 1 <= arguments["days"] <= 7
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


@pytest.mark.parametrize("kind", KINDS)
def test_the_grammar_lets_a_model_write_calls_its_own_way(parrots, kind):
    calls = [("weather", OSLO), ("clock", {})][: 1 if kind in ("llama3", "prompted") else 2]
    reply = written(kind, *calls)
    choice = ask(parrots[kind], reply, tool_choice="required", extra_body={"origins": True})
    assert calls_in(choice.message) == calls
    assert len(choice.origins) - len(parrots[kind].tokenizer.encode(reply)) in (0, 1)


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_one_call_unless_parallel(parrots, tool_choice):
    reply = written("hermes", ("clock", {}), ("weather", OSLO))
    choice = ask(parrots["hermes"], reply, tool_choice=tool_choice, parallel_tool_calls=False)
    assert calls_in(choice.message) == [("clock", {})]


def test_allowed_tools(parrots):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    choice = ask(
        parrots["hermes"], written("hermes", ("weather", OSLO)), tool_choice=allowed, parallel_tool_calls=False
    )
    assert calls_in(choice.message) == [("clock", {})]


@pytest.mark.parametrize("kind", ["hermes", "llama3"])
def test_with_a_response_format_the_reply_is_a_call_or_that_json(parrots, kind):
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": {"a": 1}}}}}
    assert calls_in(ask(parrots[kind], written(kind, ("clock", {})), **fields).message) == [("clock", {})]
    assert ask(parrots[kind], '{"a": 2}', **fields).message.content == '{"a": 1}'


@pytest.mark.parametrize("kind", ["hermes", "llama3", "prompted"])
def test_calls_and_results_go_back_to_the_model_as_it_wrote_them(parrots, kind):
    calls = [("weather", OSLO), ("clock", {})]
    message = ask(parrots[kind], written(kind, *calls)).message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"result {call.function.name}"}
        for call in message.tool_calls
    ]
    earlier = {"role": "assistant", "content": "Hi.", "tool_calls": []}
    choice = ask(parrots[kind], "Rain.", messages=[*HELLO, earlier, *HELLO, message, *results])
    assert choice.message.content == "Rain."
    for expected in [*(written(kind, call) for call in calls), "result weather", "result clock"]:
        assert expected in parrots[kind].prompt


@pytest.mark.parametrize("seed", range(3))
def test_the_real_command_makes_random_weights_call_a_tool(server, seed):
    (choice,) = server.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, seed=seed).choices
    ((name, arguments),) = calls_in(choice.message)
    assert (name, set(arguments)) in [("clock", set()), ("weather", {"city", "days"})]
    assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize("kind", KINDS)
def test_a_strict_tool_is_enforced_once_its_call_begins(parrots, kind):
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}, CLOCK]
    for talk in ("It is noon.", '{"name": "Ada", "arguments": 3}'):
        assert ask(parrots[kind], talk, tools=tools).message.content == talk
    assert "strict" not in parrots[kind].prompt

    calls = [("clock", {"free": 1}), ("weather", OSLO), ("weather", OSLO)]
    assert calls_in(ask(parrots[kind], written(kind, *calls), tools=tools).message) == calls

    wrong = written(kind, ("weather", OSLO | {"days": 9}))
    assert calls_in(ask(parrots[kind], wrong).message)[0][1]["days"] == 9
    assert calls_in(ask(parrots[kind], wrong, tools=tools).message)[0][1]["days"] in range(1, 8)


def test_a_call_that_breaks_late_is_content_and_a_stream_leaves_it_open(parrots):
    half = written("hermes", ("weather", {"city": "Oslo " * 20 + "END"})).partition("END")[0]
    choice = ask(parrots["hermes"], half)
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (half, None, "stop")

    chunks = [chunk.choices[0] for chunk in parrots["hermes"].server.chat(tools=TOOLS, temperature=0, stream=True)]
    arguments = "".join(call.function.arguments for chunk in chunks for call in chunk.delta.tool_calls or [])
    assert arguments == '{"city": "' + "Oslo " * 20 and chunks[-1].finish_reason == "stop"
    assert "".join(chunk.delta.content or "" for chunk in chunks) == half


def test_a_template_that_lists_tools_but_shows_no_format_is_told_of_one(tmp_path):
    source = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}" + CHAT_TEMPLATE
    parrot = Parrot(Tokenizer.load(write_checkpoint(tmp_path, chat_template=source), "listing"))
    with serving(parrot.llm) as parrot.server:
        assert calls_in(ask(parrot, written("hermes", ("clock", {}))).message) == [("clock", {})]
    assert "<tool_call>" in parrot.prompt and "Tools: " not in parrot.prompt
