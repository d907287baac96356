import json
import threading
from contextlib import closing

import ollama
import pytest

from foredraft.engine.session import Session
from tests.server.protocols.clients import ANSWERING, CALLING, CALLS, has_whole_loop, thinking
from tests.server.servers import PATIENCE, strict_json
from tests.server.templates import TOOLS

QUESTION = [{"role": "user", "content": "Weather?"}]


def ask(parrot, reply, stream=False, messages=QUESTION, **fields):
    """The reply's message, and its last chunk."""
    parrot.reply = reply
    answer = parrot.server.ollama.chat("tiny", messages, stream=stream, **fields)
    chunks = list(answer) if stream else [answer]
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    parts = [chunk.message for chunk in chunks]
    message = ollama.Message(
        role="assistant",
        content="".join(part.content for part in parts),
        thinking="".join(part.thinking or "" for part in parts),
        tool_calls=[call for part in parts for call in part.tool_calls or []],
    )
    return message, chunks[-1]


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_tool_loop(parrot, stream, named):
    first, _ = ask(parrot, CALLING, stream, tools=TOOLS, think=True)
    assert (first.thinking, first.content) == ("I need both.", "One moment.")
    assert [(call.function.name, call.function.arguments) for call in first.tool_calls] == CALLS
    results = [
        {"role": "tool", "content": text, "tool_name": name if named else None}
        for (name, _), text in zip(CALLS, ["rain", "noon"], strict=True)
    ]
    second, last = ask(parrot, ANSWERING, stream, [*QUESTION, first, *results], tools=TOOLS, think=True)
    assert (second.content, last.done_reason) == ("Rain at noon.", "stop") and has_whole_loop(parrot)
    assert last.eval_count == len(parrot.tokenizer.encode(ANSWERING)) + 1
    assert last.prompt_eval_count == len(parrot.tokenizer.encode(parrot.prompt, False))
    assert min(last.total_duration, last.prompt_eval_duration, last.eval_duration) > 0


@pytest.mark.parametrize(
    ("path", "fields", "kind"),
    [
        ("/api/chat", {"messages": QUESTION, "tools": TOOLS}, ollama.ChatResponse),
        ("/api/generate", {"prompt": "Weather?"}, ollama.GenerateResponse),
    ],
)
def test_it_streams_by_default_in_ollamas_own_types(parrot, path, fields, kind):
    parrot.reply = CALLING
    response = parrot.server.fetch(path, {"model": "tiny:latest", "logprobs": True, "top_logprobs": 2} | fields)
    assert response.headers["Content-Type"] == "application/x-ndjson" and response.text.endswith("\n")
    chunks = [kind.model_validate_json(line, strict=True) for line in response.text.splitlines()]
    scores = [score for chunk in chunks for score in chunk.logprobs or []]
    assert "".join(score.token for score in scores) == CALLING and {len(each.top_logprobs) for each in scores} == {2}
    assert len(chunks) > 5 and chunks[-1].done


def test_calls_are_numbered(parrot):
    parrot.reply = CALLING
    lines = parrot.server.fetch("/api/chat", {"messages": QUESTION, "tools": TOOLS}).text.splitlines()
    calls = [call for line in lines for call in strict_json(line)["message"].get("tool_calls", [])]
    assert [call["function"]["index"] for call in calls] == [0, 1] and calls[0]["id"] != calls[1]["id"]


@pytest.mark.parametrize("stream", [False, True])
def test_generate_goes_through_the_template_unless_raw(parrot, stream):
    def generate(prompt, **fields):
        answer = parrot.server.ollama.generate("tiny", prompt, stream=stream, **fields)
        chunks = list(answer) if stream else [answer]
        return "".join(chunk.thinking or "" for chunk in chunks), "".join(chunk.response for chunk in chunks)

    parrot.reply = ANSWERING
    assert generate("Weather?", system="Be brief.") == ("Now I know.", "Rain at noon.")
    assert "system\nBe brief." in parrot.prompt and "user\nWeather?" in parrot.prompt
    parrot.reply = "Rain."
    assert generate("Raw <|turn|>assistant\n", raw=True) == ("", "Rain.") and "user" not in parrot.prompt


def test_think_format_and_a_last_assistant_message(parrot):
    for think, sign in [(False, "/no_think"), ("high", "effort\nhigh")]:
        ask(parrot, "Rain.", think=think)
        assert sign in parrot.prompt
    message, _ = ask(parrot, thinking("Two?", '{"a": 2}'), format={"const": {"a": 1}})
    assert (message.thinking, json.loads(message.content)) == ("Two?", {"a": 1})
    assert ask(parrot, '{"a": 2} or so', format="json")[0].content == '{"a": 2}'
    assert (
        ask(parrot, "It rains.", messages=[*QUESTION, {"role": "assistant", "content": "It"}])[0].content == " rains."
    )


def test_limits_and_options_that_change_nothing(parrot):
    idle = {"num_ctx": 8192, "num_thread": 2, "mirostat": 0, "typical_p": 1.0, "repeat_last_n": 64, "seed": -1}
    message, last = ask(parrot, "One. Two.", options=idle | {"num_predict": 3}, keep_alive="5m", format="")
    assert (message.content, last.done_reason) == ("One", "length")
    assert ask(parrot, "One. Two.", options={"num_predict": -2, "stop": [" T"]})[0].content == "One."


def test_an_empty_request_only_loads_the_model(parrot):
    client = parrot.server.ollama
    assert (client.chat("tiny").done_reason, client.generate("tiny").done_reason) == ("load", "load")
    assert [chunk.done_reason for chunk in client.generate("tiny", stream=True)] == ["load"]


@pytest.mark.parametrize(
    ("path", "fields", "complaint"),
    [
        ("chat", {"messages": [QUESTION[0] | {"images": ["AAAA"]}]}, "images is not supported"),
        ("chat", {"options": {"mirostat": 2}}, "mirostat is not supported"),
        ("chat", {"options": {"typical_p": 0.7}}, "typical_p is not supported"),
        ("chat", {"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "repeat_last_n is not supported"),
        ("chat", {"think": 3}, "think: it must be"),
        ("chat", {"format": "yaml"}, "format: it must be"),
        ("chat", {"messages": [], "keep_alive": 0}, "unloading"),
        ("generate", {"context": [1, 2]}, "context is not supported"),
        ("generate", {"template": "{{ .System }}"}, "template is not supported"),
        ("generate", {"raw": True, "system": "Be brief."}, "system without a chat template"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_honoured_is_refused_by_name(parrot, path, fields, complaint):
    response = parrot.server.fetch(f"/api/{path}", {"messages": QUESTION, "prompt": "Go"} | fields)
    assert response.status == 400 and complaint in json.loads(response.text)["error"]


def test_a_front_end_finds_the_models(parrot):
    client, server = parrot.server.ollama, parrot.server
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("tiny:latest")
    assert (listed.model, running.model, running.context_length) == ("tiny", "tiny", 4096)
    assert listed.size > 0 and listed.modified_at and listed.details.parameter_size == "1.0B"
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
    assert set(shown.capabilities) == {"completion", "tools", "insert", "thinking"}
    assert server.fetch("/api/show", {"name": "tiny"}).status == server.fetch("/", method="HEAD").status == 200
    assert [int(part) for part in json.loads(server.fetch("/api/version").text)["version"].split(".")] >= [0, 6, 4]
    with pytest.raises(ollama.ResponseError, match="ask for tiny") as caught:
        client.show("another")
    assert caught.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="there is no POST /api/pull"):
        client.pull("another")


def test_learning_whether_a_model_thinks_holds_up_no_other_request(parrot, monkeypatch):
    asked, may_answer = threading.Event(), threading.Event()
    monkeypatch.setattr(Session, "thinks", property(lambda _: asked.set() or may_answer.wait(PATIENCE / 4)))
    with closing(parrot.server.send("/api/show", {"model": "tiny"})) as showing:
        assert asked.wait(PATIENCE) and parrot.server.fetch("/health").status == 200
        may_answer.set()
        assert "thinking" in json.load(showing.getresponse())["capabilities"]


def test_roles_and_integers_are_read_as_loosely_as_ollama_reads_them(parrot):
    parrot.reply = "One. Two."
    fields = {"messages": [{"role": "User", "content": "Count"}], "stream": False}
    response = parrot.server.fetch("/api/chat", fields | {"options": {"num_predict": 3.0, "top_k": 40.0}})
    assert json.loads(response.text)["message"]["content"] == "One" and "user\nCount" in parrot.prompt
    assert parrot.server.fetch("/api/chat", fields | {"options": {"top_k": 0.5}}).status == 400
