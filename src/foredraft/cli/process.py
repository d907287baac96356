"""How the process ends on Ctrl-C or a closed pipe."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# What a shell reports for a process killed by SIGINT and by SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141


def exit_on_interrupt() -> None:
    """Make Ctrl-C end the process on the spot.

    A KeyboardInterrupt will not do before generation starts: an import can swallow it or turn it into an ImportError,
    and a download's threads would keep the process alive after it.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job inherits "ignore"
        signal.signal(signal.SIGINT, _exit_now)


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C raise KeyboardInterrupt, for code that has a terminal to restore or a conversation to keep."""
    if signal.getsignal(signal.SIGINT) is not _exit_now:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, _exit_now)


def flush_or_discard_output() -> None:
    """Flush the output, or discard it if that fails. Python would try again as it exits, and print an error."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _exit_now(signal_number: int, frame: object) -> None:
    os._exit(INTERRUPTED)
