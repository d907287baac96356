"""Servers on loopback for the tests to talk to: the real command, or scripted models behind the real server."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from unittest import mock

import openai
from prometheus_client.parser import text_string_to_metric_families

from foredraft.server import Server, Settings, SingleHost, bind
from tests.support import scripted

HOST = "127.0.0.1"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]

# Only ever waited for in full when a test is failing.
PATIENCE = 60


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)
    return value


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Endpoint:
    def __init__(self, port, key="unused"):
        self.port = port
        self.url = f"http://{HOST}:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)
        self._headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(**{"model": "tiny", "messages": messages, **fields})

    def complete(self, prompt="Hello", **fields):
        return self.client.completions.create(**{"model": "tiny", "prompt": prompt, **fields})

    def send(self, path, body=None, headers=None, method=None):
        """A connection on which the request has been sent and nothing read. A header of None is left out."""
        connection = HTTPConnection(HOST, self.port, timeout=PATIENCE)
        headers = {name: value for name, value in (self._headers | (headers or {})).items() if value is not None}
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        return connection

    def fetch(self, *arguments, **keywords):
        """The response, with its body as `text`."""
        with closing(self.send(*arguments, **keywords)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def metrics(self):
        """Each sample by its name without the prefix, followed by its labels' values."""
        samples = (s for family in text_string_to_metric_families(self.fetch("/metrics").text) for s in family.samples)
        return {" ".join([s.name.removeprefix("foredraft:"), *s.labels.values()]): s.value for s in samples}


class Command(Endpoint):
    """`foredraft serve` in a process of its own."""

    def __init__(self, model, *flags, key="unused", env=None, launcher=()):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - closed on exit
        arguments = ["-m", model, "--port", 0, "--threads", 1, "--served-model-name", "tiny", *flags]
        self.process = subprocess.Popen(
            [sys.executable, *launcher, "-m", "foredraft", "serve", *map(str, arguments)],
            stdout=self._log,
            stderr=self._log,
            env=os.environ | (env or {}),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        try:
            super().__init__(int(self.logged(r"Serving .+ at http://127.0.0.1:(\d+)/v1")[1]), key)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def logged(self, pattern):
        eventually(lambda: re.search(pattern, self.log) or self.process.poll() is not None)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def answer_across(self, signal_number, fields):
        """The text of a completion whose request had begun before the signal, and ran wholly after it."""
        body = json.dumps(fields).encode()
        with closing(self.send(COMPLETIONS, body[:1], {"Content-Length": str(len(body))})) as connection:
            self.fetch("/health")  # by then the server has seen the first request
            self.process.send_signal(signal_number)
            self.logged("Stopping")
            connection.send(body[1:])
            return connection.getresponse().read().decode()


@contextmanager
def serving(llm, names=("tiny",), **settings):
    """A server of one model in this process."""
    settings = Settings(**{"max_queue": 256, "drain_seconds": PATIENCE, **settings})
    with hosting(SingleHost(llm._session, names, settings), settings) as endpoint:
        yield endpoint


@contextmanager
def hosting(host, settings):
    """A server in this process. Its `stop` does what a signal does, and `stopped` is set once it has ended.

    `skip` moves its event loop's clock on, and returns when the timers that fell due have run.
    """
    server = Server(host, settings)
    loop, stopped = asyncio.new_event_loop(), threading.Event()

    def skip(seconds):
        earlier = loop.time
        loop.time = lambda: earlier() + seconds
        asyncio.run_coroutine_threadsafe(asyncio.sleep(1e-6), loop).result(PATIENCE)

    def run():
        loop.run_until_complete(server.serve_on(listener))
        stopped.set()

    with bind(HOST, 0) as listener, closing(loop):
        endpoint = Endpoint(listener.getsockname()[1])
        endpoint.stop, endpoint.stopped = lambda: loop.call_soon_threadsafe(server.stop), stopped
        endpoint.skip, endpoint.connections = skip, server.server_state.connections
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        eventually(lambda: server.started)
        try:
            yield endpoint
        finally:
            endpoint.client.close()
            endpoint.stop()
            endpoint.stop()
            thread.join(PATIENCE)
            assert stopped.is_set()


class Turnstile:
    """Holds a scripted model at the start of each pass until the test lets it go on."""

    def __init__(self, model):
        self.arrivals = 0
        self._permits = threading.Semaphore(0)
        model.before_pass = self._arrive

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.open()

    def wait(self):
        eventually(lambda: self.arrivals)

    def let_through(self, passes=1):
        """Returns when the pass after those is held."""
        expected = self.arrivals + passes
        self._permits.release(passes)
        eventually(lambda: self.arrivals == expected)

    def open(self):
        self._permits.release(10**5)

    def _arrive(self):
        self.arrivals += 1
        assert self._permits.acquire(timeout=PATIENCE)


class Parrot:
    """A scripted LLM that gives `reply` to any chat, with a draft that is wrong at every fifth token."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.reply = ""
        self.prompt = None
        """The latest, as text."""
        sizes = {"vocab_size": tokenizer.vocab_size, "max_context": 4096}
        draft = scripted.small(lambda history: self._rule(history, wrong=len(history) % 5 == 0), **sizes)
        with mock.patch.object(scripted, "tokenizer", lambda: tokenizer):
            self.llm = scripted.Rig(scripted.ScriptedModel(self._rule, **sizes), draft, lookahead=6).llm

    def _rule(self, history, wrong=False):
        header = self.tokenizer.encode("<|turn|>assistant\n")
        start = max((at for at, token in enumerate(history) if token == scripted.TURN), default=0) + len(header)
        self.prompt = b"".join(map(self.tokenizer.token_bytes, history[:start])).decode(errors="replace")
        reply, position = self.tokenizer.encode(self.reply), len(history) - start
        token = reply[position] if 0 <= position < len(reply) else scripted.EOS
        return scripted.favouring(scripted.other_than(token) if wrong else token, size=self.tokenizer.vocab_size)
