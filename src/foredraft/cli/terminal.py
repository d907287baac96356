"""Writing replies to stdout and messages to stderr, with control characters escaped on a terminal."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import typer

from foredraft.cli.process import PIPE_CLOSED
from foredraft.errors import ForedraftError

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"} | {ord("\r"): ""}


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def has_colour(stream: TextIO | None) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class Output:
    """Standard output. A pipe or a file gets exactly the text, in UTF-8; a terminal gets what it can safely show."""

    def __init__(self) -> None:
        if sys.stdout is None:
            raise ForedraftError("standard output is closed; redirect it to a file instead")
        self._terminal = is_terminal(sys.stdout)
        self._mid_line = False

    def write(self, text: str, colour: str | None = None, *, dim: bool = False) -> None:
        if not text:
            return
        self._mid_line = not text.endswith("\n")
        if self._terminal:
            text = text.translate(_VISIBLE)
        if colour or dim:
            text = typer.style(text, fg=colour, dim=dim or None)
        try:
            sys.stdout.buffer.write(text.encode(sys.stdout.encoding if self._terminal else "utf-8", "replace"))
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            raise typer.Exit(PIPE_CLOSED) from None
        except OSError as error:
            raise ForedraftError(f"cannot write the output: {error.strerror}") from error

    def end_line(self) -> None:
        """Give the next message a line of its own, without adding to text that goes to a pipe or a file."""
        if not self._mid_line:
            return
        if self._terminal:
            self.write("\n")
        elif is_terminal(sys.stderr) or _shares_stdout(sys.stderr):
            write_stderr("\n")
        self._mid_line = False


def _shares_stdout(stream: TextIO | None) -> bool:
    try:
        return stream is not None and os.path.sameopenfile(stream.fileno(), sys.stdout.fileno())
    except OSError:
        return False


def write_stderr(text: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError):  # there is nowhere left to report it
            sys.stderr.write(text)
            sys.stderr.flush()


def write_aside(text: str) -> None:
    """Write a model's text that is not part of its answer to stderr, dimmed where that can be done."""
    text = text.translate(_VISIBLE)
    write_stderr(typer.style(text, dim=True) if has_colour(sys.stderr) else text)


def note(message: str) -> None:
    write_stderr(" ".join(message.split()).translate(_VISIBLE) + "\n")


def report_error(message: str) -> None:
    note(f"error: {message}")


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def showing_notices() -> Iterator[None]:
    """Show what the library logs, such as which draft it picked."""
    logger, handler = logging.getLogger("foredraft"), _NoticeHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
