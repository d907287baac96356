"""Reads text from arguments, files and standard input."""

import fcntl
import io
import os
import select
import stat
import sys
import termios
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from foredraft.cli.terminal import note
from foredraft.errors import RequestError
from foredraft.files.decoding import MAX_BYTES, decode, encoding_of, read_bytes

STDIN = "standard input"


def argument_text(text: str, what: str) -> str:
    """A command-line argument. Bytes that the locale could not decode arrive as surrogates, and are read as UTF-8."""
    try:
        return text.encode("utf-8", "surrogateescape").decode()
    except UnicodeError:
        raise RequestError(f"{what} is not valid UTF-8; check the terminal's encoding") from None


def read_file(path: Path) -> str:
    return decode(read_bytes(path), str(path))


def read_stdin() -> str:
    return decode(read_stdin_bytes(MAX_BYTES), STDIN)


def read_stdin_bytes(limit: int) -> bytes:
    return sys.stdin.buffer.read(limit + 1) if sys.stdin else b""


def note_unread_stdin(remedy: str) -> None:
    """Say so if a pipe or a file on standard input has, or may yet bring, text that the command will not read.

    Nothing is consumed: in `while read line; do foredraft ...; done`, the rest of the input is the loop's.
    """
    try:
        if sys.stdin is None or stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):  # a terminal, or /dev/null
            return
        readable = select.select([sys.stdin], [], [], 0)[0]
        ended = readable and not any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except OSError:
        return
    if not ended:
        note(f"Standard input is not read. {remedy}")


def read_stdin_lines() -> Iterator[str]:
    """Each line as soon as it arrives, so that another program can hold a conversation through a pipe."""
    if not sys.stdin:
        return
    buffer = cast(io.BufferedReader, sys.stdin.buffer)
    encoding = encoding_of(buffer.peek())
    wide = encoding.startswith(("utf-16", "utf-32"))  # any other line is passed on byte for byte
    lines = io.TextIOWrapper(buffer, encoding if wide else "utf-8", "replace" if wide else "surrogateescape")
    while line := lines.readline(MAX_BYTES + 1):
        yield decode(line.encode("utf-8", "surrogateescape"), STDIN)
