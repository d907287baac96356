"""Compiles a grammar in a child process first, under limits of time and memory.

llguidance cannot be interrupted, and a schema of a few kilobytes can cost it minutes or gigabytes, in too many ways to
foresee. This file is also the child's script, so it imports nothing of Foredraft's.
"""

import re
import resource
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

MAX_COMPILE_SECONDS = 2
MAX_COMPILE_BYTES = 2**30

_AT_ONCE = threading.Semaphore(2)


@lru_cache(maxsize=64)
def compiles_within_limits(source: str) -> bool:
    """Whether compiling ends in time, with a grammar or with an error."""
    command = [sys.executable, "-I", "-S", __file__, *sys.path]
    with _AT_ONCE:  # a session of its own keeps a terminal's Ctrl-C from looking like a verdict
        child = subprocess.run(command, input=source.encode(), capture_output=True, start_new_session=True, check=False)
    return child.returncode >= 0  # a limit ends it by a signal


def _compile_standard_input() -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: MAX_COMPILE_SECONDS, resource.RLIMIT_AS: MAX_COMPILE_BYTES}
    for kind, limit in limits.items():
        with suppress(ValueError):  # a lower limit is in force already, or macOS has none of this kind
            resource.setrlimit(kind, (limit, limit))
    sys.path += sys.argv[1:]
    from llguidance import LLMatcher, LLTokenizer

    # The work that has no bound does not depend on the vocabulary, so single bytes stand in for the model's tokens.
    source = re.sub(r"<\[[\d,-]+\]>", "<[0]>", sys.stdin.buffer.read().decode())
    LLMatcher(LLTokenizer("byte"), source, log_level=0)


if __name__ == "__main__":
    _compile_standard_input()
