"""Slow clients, requests that are slow to prepare, other sites' pages, and an engine that stops."""

import json
import socket
import threading
from contextlib import ExitStack, closing, contextmanager
from unittest import mock

import pytest

from foredraft.server import intake
from foredraft.server.connections import LEAST_BYTES, PATIENCE_SECONDS
from foredraft.server.watchdog import Watchdog
from tests.server.servers import CHAT, COMPLETIONS, HELLO, HOST, PATIENCE, Turnstile, eventually, serving
from tests.server.test_concurrency import ENDLESS, LETTERS, held
from tests.support.scripted import Meter, Rig, ScriptedModel

BRIEF = {"prompt": "Go", "max_tokens": 1}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def scripted():
    with serving(Rig(LETTERS).llm) as server:
        yield server


def received(server, count):
    eventually(lambda: sum(connection._received for connection in list(server.connections)) == count)


@pytest.mark.parametrize(
    "start",
    [b"", b"POST /v1/comp", HEAD % 100 + b"{", HEAD % 10**9, HEALTH + HEAD % 100],
    ids=["nothing", "some headers", "some of a body", "a refused body", "a second request"],
)
def test_a_client_that_never_finishes_sending_is_dropped(scripted, start):
    with socket.create_connection((HOST, scripted.port), PATIENCE) as client:
        client.sendall(start)
        eventually(lambda: scripted.connections)
        received(scripted, len(start))
        client.sendall(b"x" if start else b"")  # a trickle does not help
        for _ in range(3):  # longer than an idle connection is kept, too
            scripted.skip(PATIENCE_SECONDS)
        eventually(lambda: not scripted.connections)


def test_a_slow_upload_is_served(scripted):
    body = json.dumps(BRIEF).encode()
    with socket.create_connection((HOST, scripted.port), PATIENCE) as client:
        client.sendall(head := HEAD % (3 * LEAST_BYTES + len(body)))
        for parts in 1, 2, 3:
            client.sendall(b" " * LEAST_BYTES)
            received(scripted, len(head) + parts * LEAST_BYTES)
            scripted.skip(PATIENCE_SECONDS)
        client.sendall(body)
        assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_may_wait_for_the_server_as_long_as_it_takes(stream):
    with held() as (server, _, turnstile), closing(server.send(COMPLETIONS, BRIEF | {"stream": stream})) as waiting:
        turnstile.wait()
        for _ in range(4):
            server.skip(PATIENCE_SECONDS)
        turnstile.open()
        assert b'"finish_reason":"length"' in waiting.getresponse().read()


def backed_up(server):
    return any(connection.flow.write_paused for connection in list(server.connections))


def test_a_client_that_never_reads_loses_its_place_and_its_caches(caplog):
    caplog.set_level("INFO")
    rig = Rig(ScriptedModel(LETTERS, max_context=100_000))
    fields = ENDLESS | {"stream": True, "n": 8, "logprobs": 5, "max_tokens": 90_000}
    with serving(rig.llm) as server, closing(server.send(COMPLETIONS, fields)):
        eventually(lambda: backed_up(server) and (server.skip(PATIENCE_SECONDS) or not server.connections))
        eventually(lambda: server.metrics().get("request_success_total abort") == 8)
        assert not rig.meter.caches and "stopped reading" in caplog.text


def test_a_client_that_falls_behind_gets_all_of_its_stream(scripted):
    with closing(scripted.send(COMPLETIONS, ENDLESS | {"stream": True, "n": 4, "logprobs": 5})) as connection:
        eventually(lambda: scripted.metrics().get("request_success_total length") == 4)
        *events, last = connection.getresponse().read().decode().strip().split("\n\n")
    choices = [json.loads(event[6:])["choices"][0] for event in events if event.startswith("data: ")]
    assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == 4000 and last == "data: [DONE]"


@contextmanager
def slow_to_prepare():
    """A server whose session holds prompts that start with "slow". Yields it, those prompts, and their gate."""
    rig, inside, gate = Rig(LETTERS), [], threading.Event()
    choices = rig.session.choices

    def slowly(prompt, *arguments, **keywords):
        if isinstance(prompt, str) and prompt.startswith("slow"):
            inside.append(prompt)
            assert gate.wait(PATIENCE)
        return choices(prompt, *arguments, **keywords)

    with mock.patch.object(rig.session, "choices", slowly), serving(rig.llm) as server:
        try:
            yield server, inside, gate
        finally:
            gate.set()


def slow(name, size=0):
    return json.dumps(BRIEF | {"prompt": f"slow {name}"}).encode().ljust(size)


def test_requests_that_are_slow_to_prepare_keep_no_other_out():
    with slow_to_prepare() as (server, inside, gate), ExitStack() as stack:
        bodies = [slow("large", intake.LARGE_BYTES + 1)] * 5 + [slow("small")] * (intake.SMALL_AT_ONCE - 1)
        connections = [stack.enter_context(closing(server.send(COMPLETIONS, body))) for body in bodies]
        eventually(lambda: len(inside) == intake.LARGE_AT_ONCE + intake.SMALL_AT_ONCE - 1)
        assert server.complete().usage.completion_tokens == 16
        assert inside.count("slow large") == intake.LARGE_AT_ONCE
        gate.set()
        assert {connection.getresponse().status for connection in connections} == {200}


def test_large_bodies_wait_within_a_bound_and_one_whose_client_left_is_not_prepared(monkeypatch):
    size = intake.LARGE_BYTES + 1
    monkeypatch.setattr(intake, "MAX_HELD_BYTES", 3 * size)
    with slow_to_prepare() as (server, inside, gate), ExitStack() as stack:
        kept = [stack.enter_context(closing(server.send(COMPLETIONS, slow("kept", size)))) for _ in range(2)]
        eventually(lambda: len(inside) == 2)
        with closing(server.send(COMPLETIONS, slow("left", size))):
            eventually(lambda: sum(each._received > size for each in list(server.connections)) == 3)
            assert server.fetch(COMPLETIONS, BRIEF).status == 200
            assert server.fetch(COMPLETIONS, slow("refused", size)).status == 429
        eventually(lambda: len(server.connections) == 2)
        gate.set()
        assert [connection.getresponse().status for connection in kept] == [200, 200]
        assert server.fetch(COMPLETIONS, slow("later", 2 * size)).status == 200
        assert inside == ["slow kept", "slow kept", "slow later"]


def test_an_echo_of_millions_of_entries_is_refused(scripted):
    response = scripted.fetch(COMPLETIONS, {"prompt": [[5] * 2000] * 8, "n": 32, "echo": True, "logprobs": 20})
    assert (response.status, json.loads(response.text)["error"]["param"]) == (400, "echo")


def status_from(server, origin):
    headers = {"Origin": origin, "Host": origin.partition("//")[2] or "localhost"}
    return server.fetch(CHAT, {"messages": HELLO, "max_tokens": 1}, headers).status


def test_a_keyless_loopback_server_refuses_other_sites_even_if_the_host_matches(scripted):
    sites = ["http://site.example:8000", "HTTPS://site.example", "http://localhost.example", "http://127.0.0.1.example"]
    assert {status_from(scripted, origin) for origin in [*sites, "http://10.0.0.1", "null", ""]} == {403}
    local = [scripted.url, "http://localhost:3000", "http://[::1]:80", "http://app.localhost", "moz-extension://a1"]
    assert {status_from(scripted, origin) for origin in local} == {200}
    assert scripted.fetch("/v1/models", headers={"Host": "site.example"}).status == 200
    assert "--cors-origin" in scripted.fetch("/metrics", headers={"Origin": sites[0]}).text


@pytest.mark.parametrize(
    ("settings", "other"),
    [
        ({"cors_origins": ("http://site.example",)}, 403),
        ({"cors_origins": ("*",)}, 200),
        ({"api_key": "unused"}, 200),
        ({"loopback": False}, 200),
    ],
)
def test_what_admits_another_site(settings, other):
    with serving(Rig(LETTERS).llm, **settings) as server:
        assert [status_from(server, f"http://{name}.example") for name in ("site", "other")] == [200, other]


@contextmanager
def watched(billions=1):
    """A server whose model waits at every pass, and the clock of its watchdog."""
    rig, clock = Rig(ScriptedModel(LETTERS, size=billions)), Meter()
    with (
        mock.patch("foredraft.server.worker.Watchdog", lambda parameters, _: Watchdog(parameters, clock)),
        serving(rig.llm) as server,
        Turnstile(rig.target) as turnstile,
    ):
        yield server, turnstile, clock


def health_after(server, clock, seconds):
    clock.now += seconds
    return server.fetch("/health").status


@pytest.mark.parametrize(("billions", "patience"), [(1, 60), (70, 700)])
def test_health_fails_while_a_pass_takes_too_long_for_the_models_size(billions, patience):
    with watched(billions) as (server, turnstile, clock):
        assert health_after(server, clock, 10**6) == 200, "an idle engine is well"
        with closing(server.send(COMPLETIONS, BRIEF)) as connection:
            turnstile.wait()
            assert [health_after(server, clock, seconds) for seconds in (patience - 1, 2)] == [200, 503]
            assert json.loads(server.fetch(COMPLETIONS, BRIEF).text)["error"]["code"] == "stalled"
            turnstile.open()
            assert connection.getresponse().status == 200
        eventually(lambda: server.fetch("/health").status == 200)


def test_health_allows_for_how_slow_passes_have_been():
    with watched() as (server, turnstile, clock), closing(server.send(COMPLETIONS, ENDLESS)):
        turnstile.wait()
        clock.now += 50
        turnstile.let_through()
        assert [health_after(server, clock, seconds) for seconds in (499, 2)] == [200, 503]


def test_steps_that_run_no_pass_are_not_progress():
    watchdog = Watchdog(0, clock := Meter())
    for clock.now in range(62):
        watchdog.report(0, busy=True)
    assert watchdog.seconds_left == -1


def test_a_server_whose_engine_is_stuck_still_stops():
    with watched() as (server, turnstile, clock), closing(server.send(COMPLETIONS, ENDLESS)) as connection:
        turnstile.wait()
        clock.now += 61
        server.stop()
        server.stop()
        assert connection.getresponse().status == 503 and server.stopped.wait(PATIENCE)
