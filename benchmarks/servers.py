"""Running `foredraft serve` or llama-server on a free loopback port, and llama-server's fixed settings."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from benchmarks.workloads import Request
from foredraft import ForedraftError

HOST = "127.0.0.1"
LLAMA_SAMPLERS = {"samplers": ["temperature", "top_p"]}
"""Its default chain adds top-k and min-p, and applies the temperature last."""

_SPARE_CONTEXT = 128
"""Room for a draft that reaches past the last token."""


def add_llama_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("llama.cpp, which is left out without --gguf").add_argument
    add("--gguf", type=Path, help="the model")
    add("--draft-gguf", type=Path, help="its draft model, in Q8_0")
    add("--gguf-bits", type=int, choices=[16, 8, 4], help="which settings suit the model (default: as --weights)")
    add("--llama-server", default="llama-server", metavar="PROGRAM")


def llama_settings(workload: str, flags: argparse.Namespace) -> dict[str, list[object]]:
    """The settings that docs/performance.md lists, by name. Each is a list of llama-server's arguments."""
    if not flags.gguf:
        return {}
    bits = flags.gguf_bits or {"original": 16, "int8": 8, "int4": 4}[flags.weights]
    copies = workload in ("edit", "agent")
    settings: dict[str, list[object]] = {
        "plain": [],
        "plain, no flash attention": ["--flash-attn", "off"],
        "lookup": ["--spec-type", "ngram-simple", *(_lookup(4, 15) if copies else _lookup(3, 3))],
    }
    if workload == "agent":
        settings["lookup, no flash attention"] = [*settings["lookup"], "--flash-attn", "off"]
    if flags.draft_gguf:
        draft = ["--spec-draft-model", flags.draft_gguf, "--spec-draft-n-max", 3]
        draft += ["--spec-draft-sampling", "probabilistic", *(["--spec-draft-p-min", 0.4] if bits < 16 else [])]
        settings["draft"] = ["--spec-type", "draft-simple", *draft]
        if copies:
            lookup = _lookup(3, 7) if bits == 4 else _lookup(4, 15)
            settings["draft and lookup"] = ["--spec-type", "draft-simple,ngram-simple", *draft, *lookup]
    return settings


def _lookup(matched: int, drafted: int) -> list[object]:
    return ["--spec-ngram-simple-size-n", matched, "--spec-ngram-simple-size-m", drafted]


def llama_server(
    flags: argparse.Namespace, requests: Sequence[Request], *arguments: object
) -> AbstractContextManager[int]:
    """A server with a slot for each of the requests."""
    longest = max(len(each.prompt) + each.max_tokens for each in requests)
    return llama_slots(flags, len(requests), longest, *arguments)


def llama_slots(flags: argparse.Namespace, slots: int, tokens: int, *arguments: object) -> AbstractContextManager[int]:
    """A server whose slots each hold a text of this many tokens."""
    command = [flags.llama_server, "--model", flags.gguf, "--threads", flags.threads, "--offline", "--no-ui"]
    command += ["--parallel", slots, "--ctx-size", slots * (tokens + _SPARE_CONTEXT), "--cache-ram", 0]
    # Foredraft asks for huge pages. llama.cpp gets them from malloc, and only for weights that it reads, not maps.
    return _serving([*command, "--load-mode", "none", *arguments], {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})


def foredraft_server(*arguments: object, on_start: Callable[[int], None] | None = None) -> AbstractContextManager[int]:
    """`on_start` is given the process's id, before the model has loaded."""
    return _serving([sys.executable, "-m", "foredraft", "serve", *arguments], {}, on_start)


@contextmanager
def _serving(
    command: Sequence[object], variables: Mapping[str, str], on_start: Callable[[int], None] | None = None
) -> Iterator[int]:
    """Yields the port once the server is healthy. If it fails, the error quotes the end of its log."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", HOST, "--port", str(port)]
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(("LLAMA_", "FOREDRAFT_API"))}
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=inherited | variables) as process,
    ):
        try:
            if on_start:
                on_start(process.pid)
            while not _is_healthy(port):
                if process.poll() is not None:
                    raise ChildProcessError(f"exit status {process.returncode}")
                time.sleep(0.01)
            yield port
        except (OSError, HTTPException) as error:
            log.seek(0)
            raise ForedraftError(f"a server failed ({error}). Its log ends:\n{''.join(log.readlines()[-5:])}") from None
        finally:
            process.kill()


def _is_healthy(port: int) -> bool:
    with suppress(ConnectionError, HTTPException):
        return bool(ask(port, "/health"))
    return False


def ask(port: int, path: str, body: Any = None) -> str:
    """The reply to a GET, or to a POST of `body` as JSON."""
    with closing(HTTPConnection(HOST, port)) as connection:  # unlike urllib, it never goes through a proxy
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, data, {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read().decode(errors="replace")
    if response.status != 200:
        raise HTTPException(f"{path} answered {response.status}: {text}")
    return text
