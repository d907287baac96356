"""Reads text that is still arriving.

Parsers are generators that yield when they need more text, so a result cannot depend on how the reply was cut up. They
look ahead by a bounded amount and never go back, so the time they take is linear in the reply.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias, TypeVar

from foredraft.chat.calls.formats import KEY, NAME, WORD

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]

LOOKAHEAD = 512

SPACES = re.compile(r"\s*")
_WORD = re.compile(r"[\w.:-]*")


class MalformedError(Exception):
    """What began like a call is not one."""


@dataclass(frozen=True)
class Match:
    end: int
    """How far ahead of the cursor it ends."""
    word: str = ""
    """What filled the hole for a name or a key."""


class Cursor:
    def __init__(self, text: str | None = None) -> None:
        """A cursor over a whole `text`, or else over what will be fed to it."""
        self._text, self._at = text or "", 0
        self._ended = text is not None
        self._taken: list[str] = []
        self.cut = False
        """Whether the text ended because the reply ran out of tokens."""

    def feed(self, text: str, last: bool, cut: bool) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        self._ended, self.cut = last, last and cut

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self._taken.append(text)
        return text

    def take_run(self, characters: re.Pattern[str]) -> str:
        """Take the next character, which must have arrived, and as much of a run after it as has."""
        return self.take(self._run_end(characters, self._at + 1, len(self._text)) - self._at)

    def release(self) -> str:
        """All that was taken since the last release."""
        text, self._taken = "".join(self._taken), []
        return text

    def peek(self, offset: int = 0) -> Parsing[str]:
        """The character that far ahead, or nothing if the text ends before it."""
        while self._at + offset >= len(self._text) and not self._ended:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def skip_spaces(self) -> Parsing[str]:
        """Take any white space, and return the character after it."""
        while (char := (yield from self.peek())).isspace():
            self.take_run(SPACES)
        return char

    def sees(self, literal: str, offset: int = 0) -> Parsing[bool]:
        while True:
            ahead = self._text[self._at + offset : self._at + offset + len(literal)]
            if ahead == literal or self._ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def run(self, characters: re.Pattern[str], offset: int = 0) -> Parsing[str]:
        """The run of `characters` that starts that far ahead, or its first `LOOKAHEAD`."""
        length = 0
        while True:
            start = self._at + offset
            length = self._run_end(characters, start + length, start + LOOKAHEAD) - start
            if start + length < len(self._text) or length == LOOKAHEAD or self._ended:
                return self._text[start : start + length]
            yield

    def past_spaces(self, offset: int) -> Parsing[int]:
        return offset + len((yield from self.run(SPACES, offset)))

    def match(self, pattern: str, offset: int = 0, names: Collection[str] = ()) -> Parsing[Match | None]:
        """Look for a format's pattern, with any white space in place of its own. That at its end is left unread."""
        word = ""
        for piece, characters in _pieces(pattern):
            offset = yield from self.past_spaces(offset)
            if characters is None:
                if not (yield from self.sees(piece, offset)):
                    return None
                offset += len(piece)
                continue
            filling = yield from self.run(characters, offset)
            if piece == NAME and filling not in names:  # Kimi's names are followed by a colon and a number
                filling = filling.rpartition(":")[0]
            if (piece == NAME and filling not in names) or (piece == KEY and filling[:1] in ("", "/")):
                return None
            word = word if piece == WORD else filling.strip()
            offset += len(filling)
        return Match(offset, word)

    def match_any(self, patterns: Iterable[str], offset: int = 0, names: Collection[str] = ()) -> Parsing[Match | None]:
        for pattern in patterns:
            if found := (yield from self.match(pattern, offset, names)):
                return found
        return None

    def _run_end(self, characters: re.Pattern[str], start: int, limit: int) -> int:
        found = characters.match(self._text, start, limit)
        return max(found.end(), start) if found else start


def finish(parsing: Parsing[T]) -> T:
    """The result of parsing a text that is all there."""
    try:
        next(parsing)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a parser waited for more of a whole text")


@lru_cache(maxsize=256)
def any_but(characters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(characters)}]*")


@lru_cache(maxsize=1024)
def _pieces(pattern: str) -> list[tuple[str, re.Pattern[str] | None]]:
    """A pattern's words, punctuation and holes, the last with the characters that may fill them."""
    pieces = re.findall(r"\w+|\S", pattern)
    return [
        (piece, any_but(f"<\n{following[:1]}") if piece == KEY else _WORD if piece in (NAME, WORD) else None)
        for piece, following in zip(pieces, [*pieces[1:], ""], strict=False)
    ]
