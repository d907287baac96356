"""Reads text however it was saved."""

import codecs
import logging
import re
from pathlib import Path

from foredraft.errors import RequestError

logger = logging.getLogger("foredraft")

MAX_BYTES = 16 * 2**20

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Control characters that not even a terminal's log holds.
_BINARY = re.compile("[\x00-\x06\x10-\x19]")


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    """At most one byte more than `limit`, which is enough for `decode` to refuse."""
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from error


def decode(data: bytes, source: str, limit: int = MAX_BYTES, *, keep_damage: bool = False) -> str:
    """The text in `data`, with Unix line ends, less its byte order mark and the line end that closes a file.

    With `keep_damage`, stray bytes in what is mostly UTF-8 become surrogates, so that the caller can tell where.
    """
    if len(data) > limit:
        raise RequestError(f"{source} is larger than {limit // 2**20} MiB; pass a shorter text")
    not_text = RequestError(f"{source} is not text; save it as plain UTF-8")
    wide = wide_encoding(data)
    try:
        text, guessed = data.decode(wide or "utf-8"), False
    except UnicodeDecodeError:
        if keep_damage and not wide and _is_mostly_utf8(data):
            text, guessed = data.decode("utf-8", "surrogateescape"), False
        elif wide or data.startswith(codecs.BOM_UTF8):
            raise not_text from None
        else:
            text, guessed = data.decode("cp1252", "replace"), True
    if _BINARY.search(text) or (guessed and "\N{REPLACEMENT CHARACTER}" in text):
        raise not_text
    if guessed:
        logger.warning("%s is not UTF-8, so it was read as Windows-1252", source)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


def wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by its ASCII characters, whose zero bytes all fall on one side.
    even, odd = data[0:1024:2], data[1:1024:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) // 2 and low.count(0) <= len(low) // 16:
            return encoding
    return None


def _is_mostly_utf8(data: bytes) -> bool:
    """Whether at least half of the bytes beyond ASCII make up valid characters."""
    valid = len(data.decode("utf-8", "ignore").encode())
    return valid - len(data.decode("ascii", "ignore")) >= len(data) - valid
