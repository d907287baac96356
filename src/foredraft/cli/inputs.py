"""Reads text from arguments, files and standard input."""

import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from foredraft.errors import RequestError
from foredraft.files.decoding import MAX_BYTES, decode, read_bytes, wide_encoding

STDIN = "standard input"


def argument_text(text: str, what: str) -> str:
    """Python keeps the bytes that the locale cannot decode as surrogates. They are UTF-8 more often than not."""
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


def read_stdin_lines() -> Iterator[str]:
    """Each line as soon as it arrives, so that another program can hold a conversation through a pipe."""
    if not sys.stdin:
        return
    buffer = cast(io.BufferedReader, sys.stdin.buffer)
    wide = wide_encoding(buffer.peek())
    lines = io.TextIOWrapper(buffer, wide or "utf-8", "replace" if wide else "surrogateescape")
    while line := lines.readline(MAX_BYTES + 1):
        yield decode(line.encode("utf-8", "surrogateescape"), STDIN)
