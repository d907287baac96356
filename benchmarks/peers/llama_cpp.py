"""llama.cpp, through a llama-server for each setting. A setting is a set of its flags."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from benchmarks.peers.engine import Mode, Models, PeerError, Request, Run, Setting, peer_environment, require

TARGET_TYPES = {"original": "f16", "int8": "Q8_0", "int4": "Q4_0"}
DRAFT_TYPE = "Q8_0"

_HOST = "127.0.0.1"
_START_SECONDS = 300
_CONTEXT_STEP = 1024
_SPARE_CONTEXT = 128
"""Room for a draft that reaches past the last token."""
_MOST_SERVERS = 3
"""Each may hold its own copy of the weights. A comparison needs one for each mode, and tuning restarts the rest."""


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, build: Path, models: Models, weights: Sequence[str], threads: int) -> None:
        self._server = build / "bin" / "llama-server"
        self._targets = {name: models.gguf(models.target, TARGET_TYPES[name]) for name in weights}
        self._draft = models.gguf(models.draft, DRAFT_TYPE)
        self._threads = threads
        self._running: dict[str, tuple[int, ExitStack]] = {}
        require(self._server, self._draft, *self._targets.values())

    def choices(self, weights: str, mode: Mode, workload: str, *, greedy: bool) -> list[list[Setting]]:
        attention = [{"flash-attn": "on"}, {"flash-attn": "off"}]
        # Only weights that are read rather than mapped get huge pages.
        loading = [{"load-mode": "none"}, {"load-mode": "mmap"}]
        if mode != "speculative":
            return [attention, loading]
        both = "draft-simple,ngram-simple"
        model_alone: list[Setting] = [{"spec-type": "draft-simple"}]
        # With the target's own row, these lengths fill whole tiles of its kernels.
        lookups = [_lookup(both, *sizes) for sizes in ((4, 15), (4, 7), (3, 7), (4, 31), (12, 47))]
        lookups += [_lookup("ngram-simple", *sizes) for sizes in ((4, 15), (3, 7), (3, 3), (2, 3))]
        lengths: list[Setting] = [{"spec-draft-n-max": most} for most in (3, 1, 2, 4, 5, 7)]
        cutoffs = (3, 0.4), (3, 0.6), (5, 0.4), (11, 0.6)
        lengths += [{"spec-draft-n-max": most, "spec-draft-p-min": least} for most, least in cutoffs]
        sampling = [{"spec-draft-sampling": "probabilistic"}, {"spec-draft-sampling": "greedy"}]
        drafting = [lookups + model_alone, lengths] if workload == "edit" else [lengths, model_alone + lookups]
        return [attention, *drafting, *([] if greedy else [sampling]), loading]

    def run(self, weights: str, setting: Setting, request: Request, warm_up: Request) -> Run:
        context = max(len(each.prompt) + each.max_tokens for each in (request, warm_up)) + _SPARE_CONTEXT
        flags = {
            "model": self._targets[weights],
            "threads": self._threads,
            "ctx-size": context + -context % _CONTEXT_STEP,
            "parallel": 1,
            "cache-ram": 0,
            **setting,
        }
        if "draft-simple" in setting.get("spec-type", ""):
            flags["spec-draft-model"] = self._draft
        try:
            port = self._port(flags, warm_up)
            version = _ask(port, "/props")["build_info"]
            reply = _ask(port, "/completion", _body(request))
        except HTTPException as error:
            raise PeerError(f"llama-server failed: {error}") from None
        # The server's own clock leaves HTTP out, and its first output is always one token.
        timings = reply["timings"]
        if timings["prompt_n"] != len(request.prompt):
            raise PeerError(f"llama-server read {timings['prompt_n']} of {len(request.prompt)} prompt tokens")
        return Run(
            version=version,
            token_ids=reply["tokens"],
            prompt_tokens=timings["prompt_n"],
            first_token_seconds=timings["prompt_ms"] / 1e3,
            decode_seconds=timings["predicted_ms"] / 1e3,
            decode_tokens=timings["predicted_n"] - 1,
        )

    def close(self) -> None:
        while self._running:
            self._stop_newest()

    def _port(self, flags: dict[str, Any], warm_up: Request) -> int:
        key = repr(flags)
        if key not in self._running:
            if len(self._running) == _MOST_SERVERS:
                self._stop_newest()
            stack = ExitStack()
            port = stack.enter_context(llama_server(self._server, flags))
            self._running[key] = port, stack
            _ask(port, "/completion", _body(warm_up))
        return self._running[key][0]

    def _stop_newest(self) -> None:
        _, (_, stack) = self._running.popitem()
        stack.close()


def _lookup(sources: str, matched: int, drafted: int) -> Setting:
    return {"spec-type": sources, "spec-ngram-simple-size-n": matched, "spec-ngram-simple-size-m": drafted}


def _body(request: Request) -> dict[str, Any]:
    return {
        "prompt": request.prompt,
        "seed": request.seed,
        "n_predict": request.max_tokens,
        # The default chain adds top-k and min-p, and applies the temperature last.
        "samplers": ["temperature", "top_p"],
        "temperature": request.temperature,
        "top_p": request.top_p,
        "stop": request.stop,
        "cache_prompt": False,
        "return_tokens": True,
    }


@contextmanager
def llama_server(server: Path, flags: dict[str, Any]) -> Iterator[int]:
    """Run the server on a free loopback port. If anything fails, the error quotes the end of its log."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(server), "--host", _HOST, "--port", str(port), "--offline", "--no-ui"]
    command += [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
    environment = {name: value for name, value in peer_environment().items() if not name.startswith("LLAMA_")}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            _wait_until_ready(process, port)
            yield port
        except (OSError, HTTPException) as error:
            log.seek(0)
            raise PeerError(f"llama-server failed ({error}). Its log ends:\n{''.join(log.readlines()[-10:])}") from None
        finally:
            process.kill()


def _wait_until_ready(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        if process.poll() is not None:
            raise ChildProcessError(f"exit status {process.returncode}")
        with suppress(ConnectionError, HTTPException):
            _ask(port, "/health")
            return
        time.sleep(0.1)
    raise TimeoutError(f"not ready after {_START_SECONDS} s")


def _ask(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    with closing(HTTPConnection(_HOST, port)) as connection:  # unlike urllib, it never goes through a proxy
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read().decode(errors="replace")
    if response.status != 200:
        raise HTTPException(f"{path} answered {response.status}: {text}")
    return json.loads(text)
