"""Taking measurements in a child process, so that one that fails, crashes or hangs costs only its own figures."""

import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

_EXIT_SECONDS = 5


class Measurement(NamedTuple):
    name: str
    function: str
    """As "module:name", since only the child imports it. It returns a dictionary of figures."""
    arguments: tuple[Any, ...] = ()


class Runner:
    """Each measurement has `limit` seconds, and all of them together have `total`."""

    def __init__(self, limit: float, total: float) -> None:
        self.figures: dict[str, Any] = {}
        self.failures: dict[str, str] = {}
        self._limit, self._deadline = limit, time.monotonic() + total

    def take(self, measurements: Sequence[Measurement]) -> None:
        """They share a process, and so their models. A failure may have spoilt it, so the rest then get another."""
        left = list(measurements)
        while left and time.monotonic() < self._deadline:
            self._until_one_fails(left)
        self.failures |= {each.name: "no time was left; raise --total" for each in left}

    def _until_one_fails(self, left: list[Measurement]) -> None:
        context = multiprocessing.get_context("spawn")
        answers, sender = context.Pipe(duplex=False)
        child = context.Process(target=_measure, args=(list(left), sender))
        child.start()
        sender.close()
        try:
            while left:
                name, began = left.pop(0).name, time.monotonic()
                answer = self._answer(answers)
                if isinstance(answer, str):
                    self.failures[name] = answer
                    print(f"{name}: {answer}", file=sys.stderr)
                    return
                self.figures |= answer
                print(f"{name}: {answer}, after {time.monotonic() - began:.0f} s", file=sys.stderr)
            child.join(_EXIT_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with torch.compile's workers
            child.kill()
            child.join()

    def _answer(self, answers: Connection) -> dict[str, Any] | str:
        allowed = max(min(self._limit, self._deadline - time.monotonic()), 0)
        if not answers.poll(allowed):
            return f"stopped after {allowed:.0f} s; raise {'--limit' if allowed == self._limit else '--total'}"
        try:
            return answers.recv()
        except EOFError:
            return "its process died"


def _measure(measurements: Sequence[Measurement], sender: Connection) -> None:
    os.setsid()
    try:
        for each in measurements:
            sender.send(pkgutil.resolve_name(each.function)(*each.arguments))
    except Exception as error:
        traceback.print_exc()
        sender.send(f"{type(error).__name__}: {error}".splitlines()[0])
