"""The command: its flags, key, log, metrics and signals."""

import json
import re
import shlex
import signal
import socket
import sys
import time
from pathlib import Path

import openai
import pytest

from foredraft.cli.app import run
from foredraft.server import Settings
from foredraft.server.process import exposure_warning
from tests.server.servers import CHAT, COMPLETIONS, HELLO, HOST, PATIENCE, Command, eventually

KEY = "a-key-for-the-tests"
SITE = "http://localhost:3000"
BRIEF = {"messages": HELLO, "max_tokens": 1}


@pytest.fixture(scope="module")
def guarded(model):
    with Command(
        model, "--cors-origin", f"{SITE}/", "--log-prompts", key=KEY, env={"FOREDRAFT_API_KEY": KEY}
    ) as server:
        yield server
        assert KEY not in server.log


@pytest.mark.parametrize("header", [None, "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", "Bearer é"])
def test_a_missing_or_wrong_key_is_a_401(guarded, header):
    for path, body in [(CHAT, BRIEF), ("/v1/models", None), ("/metrics", None), ("/health/../metrics", None)]:
        response = guarded.fetch(path, body, {"Authorization": header})
        assert (response.status, json.loads(response.text)["error"]["code"]) == (401, "invalid_api_key")


def test_the_key_admits_and_health_and_the_page_need_none(guarded):
    assert guarded.chat(max_tokens=1).usage.completion_tokens == 1
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="wrong").models.list()
    assert [guarded.fetch(path, headers={"Authorization": None}).status for path in ("/health", "/")] == [200, 200]


def test_a_warning_only_beyond_loopback_without_a_key(server):
    keyless, keyed = (Settings(1, 0, api_key=key) for key in (None, KEY))
    assert all("--api-key" in exposure_warning(host, keyless) for host in ("0.0.0.0", "::"))
    assert not any([exposure_warning(HOST, keyless), exposure_warning("::1", keyless), exposure_warning("::", keyed)])
    assert "warning" not in server.log


def test_no_cors_unless_asked(server, guarded):
    def permitted(endpoint, origin):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-client"}
        preflight = endpoint.fetch(CHAT, None, {"Origin": origin, "Authorization": None, **asking}, "OPTIONS")
        actual = endpoint.fetch(CHAT, BRIEF, {"Origin": origin})
        return [response.headers["Access-Control-Allow-Origin"] for response in (preflight, actual)]

    assert permitted(guarded, SITE) == [SITE, SITE]
    assert permitted(server, SITE) == permitted(guarded, "http://localhost:4000") == [None, None]


def test_a_page_cannot_post_a_form_but_curl_can(server):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.fetch(CHAT, BRIEF, form | {"Origin": SITE}).status == 415
    assert server.fetch(CHAT, BRIEF, form).status == 200


def test_prompts_are_logged_only_when_asked(server, guarded):
    for endpoint in (server, guarded):
        endpoint.fetch(COMPLETIONS, {"prompt": "a", "lookahead": "a secret"})
        reply = endpoint.complete("a secret\x1b[2J\x9b\nplan", max_tokens=2, extra_body={"ignore_eos": True})
        endpoint.logged(rf"{reply.id}: \d+ prompt tokens \(\d+ cached\) and 2 new")
    assert "secret" not in server.log
    assert r'"a secret\u001b[2J\x9b\nplan"' in guarded.log


def test_metrics_count_what_was_served(server):
    before = server.metrics()
    reply = server.complete(max_tokens=64, seed=1, extra_body={"ignore_eos": True, "origins": True})
    server.fetch(CHAT, {})
    after = server.metrics()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    accepted = [token["origin"] for token in reply.choices[0].origins].count("accepted")
    assert grown["spec_decode_num_accepted_tokens_total"] == accepted > 0
    assert sum(grown[f"spec_decode_num_accepted_tokens_per_pos_total {position}"] for position in range(3)) == accepted
    assert accepted < grown["spec_decode_num_draft_tokens_total"] <= 3 * grown["spec_decode_num_drafts_total"] < 3 * 64
    assert (grown["prompt_tokens_total"], grown["generation_tokens_total"]) == (reply.usage.prompt_tokens, 64)
    for name in ("request_success_total length", "http_responses_total 400", "time_to_first_token_seconds_count"):
        assert grown[name] == 1
    assert after["prefix_cache_bytes"] > 0
    eventually(lambda: server.metrics()["kv_cache_bytes"] == 0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_server_never_wakes(server):
    def switches():
        statuses = [path.read_text() for path in Path(f"/proc/{server.process.pid}/task").glob("*/status")]
        return [re.findall(r"ctxt_switches:\s+(\d+)", status) for status in statuses]

    def still():
        before = switches()
        time.sleep(0.5)
        return before[0] and switches() == before

    server.fetch(CHAT, BRIEF | {"stream": True})
    eventually(still)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_lets_a_request_finish(model, number, status):
    with Command(model) as server:
        events = server.answer_across(number, {"prompt": "Go", "ignore_eos": True, "stream": True})
        assert '"finish_reason":"length"' in events and events.endswith("data: [DONE]\n\n")
        assert server.process.wait(PATIENCE) == status and "Traceback" not in server.log
        assert "requests in progress" in server.log


def test_an_idle_server_stops_without_speaking_of_requests(model):
    with Command(model) as server:
        server.fetch("/health")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 130 and "requests in progress" not in server.log


def test_a_taken_port_is_reported_before_the_model_is_looked_for(capsys, tmp_path):
    with socket.create_server((HOST, 0)) as taken:
        assert run(["serve", "-m", str(tmp_path), "--port", str(taken.getsockname()[1])]) == 1
    assert re.fullmatch(r"error: cannot listen on .*in use.*--port\n", capsys.readouterr().err)


@pytest.mark.parametrize("flags", [["--api-key", ""], ["--api-key", "a b"], ["--port", "65536"], ["--max-queue", "0"]])
def test_bad_flags(capsys, tmp_path, flags):
    assert run(["serve", "-m", str(tmp_path), *flags]) == 2
    assert flags[0] in capsys.readouterr().err


def test_without_the_extra_it_says_how_to_install(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert run(["serve", "-m", str(tmp_path)]) == 1
    assert capsys.readouterr().err == (
        f"error: serve needs fastapi; in Foredraft's folder, run: {shlex.quote(sys.executable)} -m pip install "
        '".[serve]"\n'
    )
