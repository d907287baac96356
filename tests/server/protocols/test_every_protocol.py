"""What holds whichever protocol a client speaks."""

import json
import logging
import time
from contextlib import closing

import anthropic
import numpy as np
import ollama
import openai
import pytest
from anthropic.types import ErrorResponse

from foredraft.server.bodies import MAX_BODY_BYTES
from tests.server.protocols.clients import MESSAGES, RESPONSES, named_events, served
from tests.server.protocols.test_responses import EVENT
from tests.server.servers import CHAT, HELLO, Turnstile, eventually, serving
from tests.support.scripted import Rig, babbling, ids

KEY = "a-key-for-the-tests"
LETTERS = babbling(among=ids("abcdefg"))
GENERATING = {
    CHAT: {"messages": HELLO, "max_tokens": 500},
    RESPONSES: {"input": "Hello", "max_output_tokens": 500},
    MESSAGES: {"messages": HELLO, "max_tokens": 500},
    "/api/chat": {"messages": HELLO, "options": {"num_predict": 500}},
    "/api/generate": {"prompt": "Hello", "options": {"num_predict": 500}},
}
POSTS = [*GENERATING, f"{RESPONSES}/input_tokens", f"{MESSAGES}/count_tokens", "/api/show"]
POSTS += ["/infill", "/tokenize", "/detokenize"]
OTHERS = [("GET", f"/api/{name}") for name in ("tags", "ps", "version")]
OTHERS += [(method, f"{RESPONSES}/resp_1") for method in ("GET", "DELETE")]


def texts(server, stream, limit=24, **options):
    """For each protocol, a function that gives the reply to one chat through its official client."""
    own = {"model": "tiny", "stream": stream, "extra_body": options}

    def chat():
        answer = server.chat(max_tokens=limit, **own)
        if not stream:
            return answer.choices[0].message.content
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)

    def responses():
        answer = server.client.responses.create(input=HELLO, max_output_tokens=limit, **own)
        return "".join(getattr(event, "delta", "") for event in answer) if stream else answer.output_text

    def messages():
        answer = server.anthropic.messages.create(messages=HELLO, max_tokens=limit, **own)
        if not stream:
            return answer.content[0].text
        return "".join(event.delta.text for event in answer if event.type == "content_block_delta")

    def through_ollama(method, prompt, read):
        answer = method("tiny", prompt, stream=stream, options=options | {"num_predict": limit})
        return "".join(map(read, answer if stream else [answer]))

    return {
        "chat": chat,
        "responses": responses,
        "messages": messages,
        "ollama chat": lambda: through_ollama(server.ollama.chat, HELLO, lambda chunk: chunk.message.content),
        "ollama generate": lambda: through_ollama(server.ollama.generate, "Hello", lambda chunk: chunk.response),
    }


def message_of(path, response, status):
    """An error's message, from a body that must be in the form of the route's protocol."""
    assert response.status == status, response.text
    error = json.loads(response.text)["error"]
    if path.startswith("/api/"):
        assert isinstance(error, str)
        return error
    if path.startswith(MESSAGES):
        if status != 413:  # Anthropic documents request_too_large, but its client's types leave it out
            ErrorResponse.model_validate_json(response.text, strict=True)
    elif path.startswith("/v1/"):
        assert error.keys() == {"message", "type", "param", "code"}
    else:
        assert error.keys() == {"code", "message", "type"} and error["code"] == status
    return error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_seeded_request_gives_the_librarys_text(llm, stream):
    options = {"seed": 5, "temperature": 0.9, "top_k": 40, "ignore_eos": True}
    expected = llm.generate(HELLO, max_tokens=24, **options).text
    assert expected != llm.generate(HELLO, max_tokens=24, **options | {"seed": 6}).text
    with served(llm) as server:
        answers = {name: ask() for name, ask in texts(server, stream, **options).items()}
    assert answers == dict.fromkeys(answers, expected)


def test_ollamas_name_for_the_penalty(llm):
    def reply(**options):
        return server.ollama.chat("tiny", HELLO, options={"seed": 2, "num_predict": 24} | options).message.content

    with served(llm) as server:
        assert reply(repeat_penalty=0.5) == llm.generate(HELLO, seed=2, max_tokens=24, repetition_penalty=0.5).text
        assert reply(repeat_penalty=0.5) != reply(repeat_penalty=0.5, repeat_last_n=0) == reply()


@pytest.mark.parametrize("log_prompts", [False, True])
def test_each_request_is_logged_and_its_prompt_only_when_asked(caplog, log_prompts):
    with caplog.at_level(logging.INFO, "foredraft"), served(Rig(LETTERS).llm, log_prompts=log_prompts) as server:
        assert [len(ask()) for ask in texts(server, False, limit=2).values()] == [2] * 5
        eventually(lambda: caplog.text.count("and 2 new in") == 5)
    assert caplog.text.count("Hello") == 5 * log_prompts


def test_every_route_needs_the_key_and_says_so_in_its_own_form():
    with served(Rig(LETTERS).llm, api_key=KEY) as server:
        for method, path in [*(("POST", path) for path in POSTS), *OTHERS]:
            for headers in ({"Authorization": None}, {"x-api-key": "wrong"}):
                assert "key" in message_of(path, server.fetch(path, {}, headers, method), 401)
            assert server.fetch(path, {}, {"Authorization": f"Bearer {KEY}"}, method).status != 401
        with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
            texts(server, False)["messages"]()
        with pytest.raises(ollama.ResponseError, match="API key"):
            server.ollama.list()
        for way in ({"api_key": KEY}, {"auth_token": KEY}):
            client = server.anthropic.with_options(**way)
            assert client.messages.count_tokens(model="tiny", messages=HELLO).input_tokens > 0
            assert [model.id for model in client.models.list()] == ["tiny"]


def test_every_route_keeps_the_rules_for_origins_bodies_and_names():
    with serving(Rig(LETTERS).llm) as server:
        for method, path in [*(("POST", path) for path in POSTS), *OTHERS]:
            assert "--cors-origin" in message_of(path, server.fetch(path, {}, {"Origin": "http://a.test"}, method), 403)
        everything = {"messages": HELLO, "input": "a", "content": "a", "input_prefix": "", "input_suffix": ""}
        for path in POSTS:
            form = {"Origin": "http://localhost", "Content-Type": "text/plain"}
            assert "application/json" in message_of(path, server.fetch(path, {}, form), 415)
            large = {"Content-Length": str(MAX_BODY_BYTES + 1)}
            assert "MiB" in message_of(path, server.fetch(path, b"", large), 413)
            assert "JSON" in message_of(path, server.fetch(path, b"{"), 400)
            named = everything | {"max_tokens": 1, "tokens": [], "model": "another"}
            assert "ask for tiny" in message_of(path, server.fetch(path, named), 404)
            assert path in message_of(path, server.fetch(path, method="PUT"), 405)


@pytest.mark.parametrize("path", GENERATING)
def test_the_queue_is_shared_and_a_client_that_leaves_frees_its_place(path):
    rig = Rig(LETTERS)
    with serving(rig.llm, max_queue=1) as server, Turnstile(rig.target) as turnstile:
        with closing(server.send(path, GENERATING[path] | {"stream": True})):
            turnstile.wait()
            for other, fields in GENERATING.items():
                assert "queue is full" in message_of(other, server.fetch(other, fields), 429)
        eventually(lambda: server.fetch(CHAT, {"messages": [{"role": "user"}]}).status == 400)
        turnstile.open()
        eventually(lambda: server.metrics().get("request_success_total abort") == 1)


@pytest.mark.parametrize(
    ("path", "sign"), [(RESPONSES, b": keep-alive"), (MESSAGES, b"event: ping"), ("/api/chat", b'"content":""')]
)
def test_a_silent_stream_is_kept_alive_in_a_way_that_its_client_reads(path, sign):
    rig = Rig(LETTERS)
    with served(rig.llm, keep_alive_seconds=0.01) as server:
        with Turnstile(rig.target), closing(server.send(path, GENERATING[path] | {"stream": True})) as connection:
            response = connection.getresponse()
            assert any(sign in line for line in iter(response.readline, b""))
        rig.target.before_pass = lambda: time.sleep(0.03)
        name = {RESPONSES: "responses", MESSAGES: "messages", "/api/chat": "ollama chat"}[path]
        assert len(texts(server, True, limit=3)[name]()) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_in_mid_reply_is_raised_by_each_client(stream):
    length = len(Rig(LETTERS).llm.tokenize(HELLO))
    rig = Rig(lambda history: LETTERS(history) * (1 if len(history) < length + 3 else np.nan))
    raised = {"chat": openai.APIError, "responses": openai.APIError, "messages": anthropic.APIStatusError}
    with served(rig.llm) as server:
        for name, ask in texts(server, stream).items():
            with pytest.raises(raised.get(name, ollama.ResponseError), match="NaN"):
                ask()
        *_, notice, failed = named_events(server.fetch(RESPONSES, GENERATING[RESPONSES] | {"stream": True}))
        assert EVENT.validate_json(json.dumps(notice), strict=True).type == "error"
        response = EVENT.validate_json(json.dumps(failed), strict=True).response
        assert (response.status, response.error.code, len(response.output_text)) == ("failed", "server_error", 3)
        *_, last = named_events(server.fetch(MESSAGES, GENERATING[MESSAGES] | {"stream": True}))
        assert ErrorResponse.model_validate(last, strict=True).error.type == "api_error"
