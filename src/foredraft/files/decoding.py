"""Turns the bytes of a user's file into text. chardet tells which encoding they are in."""

import codecs
import logging
import re
from pathlib import Path

from foredraft.errors import RequestError

logger = logging.getLogger("foredraft")

MAX_BYTES = 16 * 2**20

_ENCODINGS = ("ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SHORTEST_SAMPLE = 16
# Control characters that not even a terminal's log holds.
_BINARY = re.compile("[\x00-\x06\x10-\x19]")


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    """A file's bytes, up to one more than `limit`, so that `decode` can tell that it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from error


def decode(data: bytes, source: str, limit: int = MAX_BYTES, *, keep_damage: bool = False) -> str:
    """The text in `data`, with Unix line ends, less its byte order mark and the line end that closes a file.

    With `keep_damage`, stray bytes in what is mostly UTF-8 become surrogates, so that they spoil only their own line.
    """
    if len(data) > limit:
        raise RequestError(f"{source} is larger than {limit // 2**20} MiB; pass a shorter text")
    not_text = RequestError(f"{source} is not text; save it as plain UTF-8")
    encoding = encoding_of(data)
    damaged = keep_damage and encoding in ("utf-8", "cp1252") and _is_mostly_utf8(data)
    try:
        text = data.decode("utf-8", "surrogateescape") if damaged else data.decode(encoding)
    except UnicodeDecodeError:
        raise not_text from None
    if _BINARY.search(text):
        raise not_text
    if encoding == "cp1252" and not damaged:
        logger.warning("%s is not UTF-8, so it was read as Windows-1252", source)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


def encoding_of(data: bytes) -> str:
    import chardet  # slow to import, and --help does without

    if data.startswith(codecs.BOM_UTF8):  # after one stray byte, chardet would read even the mark as Windows-1252
        return "utf-8"
    sample = data * (1 + _SHORTEST_SAMPLE // (len(data) or 1))  # chardet needs several characters to see UTF-16
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False)
    # It names none for text that starts like a PDF, or for a terminal's log.
    return found["encoding"] or ("utf-8" if _is_mostly_utf8(data) else "cp1252")


def _is_mostly_utf8(data: bytes) -> bool:
    """Whether at least half of the bytes beyond ASCII make up valid characters."""
    valid = len(data.decode("utf-8", "ignore").encode())
    return valid - len(data.decode("ascii", "ignore")) >= len(data) - valid
