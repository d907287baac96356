"""Runs chat templates in child processes, with limits on time and memory.

A template is a checkpoint's code. Jinja's sandbox keeps it from Python's objects, but not from looping for ever or
from filling memory in a single operation, and a thread cannot be stopped. A process can, and it does not hold our GIL.
"""

from __future__ import annotations

import atexit
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import LifoQueue
from typing import Any

from foredraft.errors import ModelError, RequestError, one_line

BASE_SECONDS = 3
"""The limit on a short chat's rendering. It is processor time, so a busy machine fails no template."""
MAX_SECONDS = 20
_MESSAGES_PER_SECOND = 200
"""A long chat gets more, since some templates read the whole history again for each message."""
MAX_MEMORY_BYTES = 512 * 2**20
MAX_CHARS = 32_000_000
_PROCESSES = 4


def render(source: str, variables: Mapping[str, Any], model: str, chars: int = MAX_CHARS) -> str:
    """The text that a template writes, or its first `chars` characters. Errors name the template's `model`."""
    seconds = min(BASE_SECONDS + len(variables["messages"]) // _MESSAGES_PER_SECOND, MAX_SECONDS)
    try:
        request = json.dumps([source, variables, min(chars, MAX_CHARS), seconds], default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"messages and chat_template_kwargs must be JSON data ({one_line(error)})") from error
    outcome, text = _renderers.ask(request)
    template = f"the chat template of {model}"
    if outcome == "text" and len(text) < MAX_CHARS:
        return text
    if outcome == "invalid":
        raise ModelError(f"{template} is not valid ({one_line(text)}); use a raw prompt")
    if outcome == "lost":
        raise ModelError(f"the process that renders {template} failed ({one_line(text)}); try again")
    if outcome == "refused":
        raise RequestError(f"{template} refused the messages: {one_line(text)}")
    excess = {
        "time": f"ran for over {seconds} seconds",
        "memory": f"needed over {MAX_MEMORY_BYTES // 2**20} MiB",
        "text": f"wrote over {MAX_CHARS} characters",
    }
    raise RequestError(f"{template} {excess[outcome]} on these messages; change them, or use a raw prompt")


def _as_dict(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"found {type(value).__name__}")


class _Renderers:
    """A few processes that run `renderer.py`. They keep nothing but compiled templates, so all models share them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # None is a process not yet started. Last in, first out: another starts only if the rest are all busy.
        self._idle: LifoQueue[subprocess.Popen[bytes] | None] = LifoQueue()
        for _ in range(_PROCESSES):
            self._idle.put(None)

    def ask(self, request: str) -> tuple[str, str]:
        """Send a request to an idle process, and return its outcome and text."""
        answer = b""
        process = self._idle.get()
        try:
            if process is None or process.poll() is not None:
                _stop(process)
                process = _start()
            assert process.stdin
            assert process.stdout
            process.stdin.write(f"{request}\n".encode())
            process.stdin.flush()
            answer = process.stdout.readline()
            if answer.endswith(b"\n"):
                outcome, text = json.loads(answer)
                return outcome, text
            return ("time", "") if process.wait() == -signal.SIGPROF else ("lost", f"status {process.returncode}")
        except OSError as error:
            return "lost", str(error)
        finally:
            if not answer.endswith(b"\n"):  # after Ctrl-C, say, its late answer would go to the next caller
                _stop(process)
            self._idle.put(process)

    def close(self) -> None:
        for process in list(self._idle.queue):
            _stop(process)


def _start() -> subprocess.Popen[bytes]:
    program = Path(__file__).with_name("renderer.py")
    return subprocess.Popen(
        [sys.executable, "-S", program, str(MAX_MEMORY_BYTES)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
        start_new_session=True,  # out of Ctrl-C's reach; it ends when its input closes
    )


def _stop(process: subprocess.Popen[bytes] | None) -> None:
    if process is not None:
        with suppress(BrokenPipeError), process:
            process.kill()


_renderers = _Renderers()
atexit.register(_renderers.close)
os.register_at_fork(after_in_child=_renderers.reset)
