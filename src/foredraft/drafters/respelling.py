"""Lookup through escaping: guessing text that the conversation holds in another spelling.

A file that is written into a JSON string, or copied out of one, has other tokens than its original. So this search is
over bytes, in *views* of the text that each spell it another way, and what follows a match is tokenised afresh.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice

from foredraft.drafters.calibration import Prior
from foredraft.drafters.generation import Generation, Mode
from foredraft.drafters.lookup import Match, longest_match
from foredraft.drafters.source import Branch, DraftSource, Guess, Price
from foredraft.errors import RequestError
from foredraft.text import Tokenizer

# Lengths in bytes.
_LONGEST_SEARCH = 512
_SHORTEST_MATCH = 4
_TELLING_MATCH = 16
"""A match this long shows which view the reply is copying from."""
_LONG_MATCH = 256
"""Past this, a longer match is no surer."""
_CONTINUATION = 256

_LEAD_TOKENS = 8
"""A continuation is tokenised after this many of the text's own tokens, as where it splits depends on them."""

_ESCAPES = {b"\\n": b"\n", b"\\t": b"\t", b"\\r": b"\r", b'\\"': b'"', b"\\'": b"'", b"\\/": b"/"}
_CODE_POINTS = re.compile(rb"(?:\\u[0-9a-fA-F]{4})+")
_NOT_UTF8 = b"\xff"
_NUMBERED_LINE = re.compile(r"\n *\d+(?:\t|→|: ?| ?\| ?)(.*)".encode())


def _unchanged(text: bytes) -> bytes:
    return text


def _unescaped(text: bytes) -> bytes:
    """Only the lines that have a backslash, with the escapes of JSON's and Python's strings undone."""
    text = b"".join(line + b"\n" for line in text.split(b"\n") if b"\\" in line).replace(b"\\\\", _NOT_UTF8)
    for escape, character in _ESCAPES.items():
        text = text.replace(escape, character)
    text = _CODE_POINTS.sub(lambda run: json.loads(b'"%b"' % run[0]).encode(errors="replace"), text)
    return text.replace(_NOT_UTF8, b"\\")


def _unnumbered(text: bytes) -> bytes:
    """Only the lines that start with a number, as many tools show a file, and without it."""
    return b"".join(line + b"\n" for line in _NUMBERED_LINE.findall(b"\n" + text + _unescaped(text)))


def _escaped(text: bytes) -> bytes:
    return json.dumps(text.decode("latin-1"), ensure_ascii=False)[1:-1].encode("latin-1")


def _escaped_to_ascii(text: bytes) -> bytes:
    return json.dumps(text.decode(errors="replace"))[1:-1].encode()


_READINGS = (_unchanged, _unescaped, _unnumbered)
"""The ways in which the conversation may hold a text."""
_WRITINGS = ((_unchanged, b""), (_escaped, b"\\"), (_escaped_to_ascii, b"\\u"))
"""The ways in which a reply may write it, each with a cue: what the reply's last line has if it is written so."""


@dataclass(eq=False)
class _View:
    """A text as it would be after one reading and one writing."""

    read: Callable[[bytes], bytes]
    write: Callable[[bytes], bytes]
    cue: bytes
    text: bytearray = field(default_factory=bytearray)
    covered: int = 0

    def grow_to(self, original: bytearray, end: int) -> None:
        if self.covered < end:
            self.text += self.write(self.read(bytes(original[self.covered : end])))
            self.covered = end


class _Search:
    """One generation's text, its views, and the guesses of the current round."""

    def __init__(self, text: bytes, tokens: int) -> None:
        self._text = bytearray(text)
        self.tokens = tokens
        self._line_start = len(text)
        """Views stop here, so that no escape is cut in two and the string being written does not match itself."""
        self._views = [_View(read, write, cue) for write, cue in _WRITINGS for read in _READINGS]
        self._verbatim = self._favourite = self._views[0]
        self.guesses: dict[Branch, Guess] = {}
        """Those made so far in this round, each under the branch that it follows."""
        self.further: Iterator[tuple[Branch, Guess]] | None = None

    def extend(self, text: bytes, tokens: int) -> None:
        if b"\n" in text:
            self._line_start = len(self._text) + text.rindex(b"\n") + 1
        self._text += text
        self.tokens, self.guesses, self.further = tokens, {}, None

    def best_match(self) -> tuple[bytearray, Match] | None:
        """The view with the longest match, unless that is the text as it stands, which plain lookup has."""
        cued = (view for view in self._views[1:] if self._text.find(view.cue, self._line_start) >= 0)
        matches = {view: self._match(view) for view in cued}
        if all(match.length < _SHORTEST_MATCH for match in matches.values()):
            return None
        matches = {self._verbatim: self._match(self._verbatim), **matches}
        # Views agree up to their next escape, so after an edit they tie, and the one that was being copied goes on.
        best = max(matches, key=lambda view: (matches[view].length, view is self._favourite))
        if matches[best].length >= _TELLING_MATCH:
            self._favourite = best
        return None if best is self._verbatim else (best.text, matches[best])

    def _match(self, view: _View) -> Match:
        view.grow_to(self._text, self._line_start)
        return longest_match(view.text, self._text[-_LONGEST_SEARCH:])


class RespellingSource(DraftSource):
    """Continues text that occurs earlier with more or less escaping, or with line numbers. It searches once a round."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._bytes = cache(tokenizer.token_bytes)
        self._searches: dict[Generation, _Search] = {}

    def prior(self, mode: Mode) -> Prior:
        return Prior(0.7, (-1.0, 0.9, -1.3))

    def open(self, generation: Generation) -> None:
        tokens = generation.tokens
        self._searches[generation] = _Search(b"".join(map(self._bytes, tokens)), len(tokens))

    def close(self, generation: Generation, *, keep: bool) -> None:
        self._searches.pop(generation, None)

    def price(self, generation: Generation, batch: int) -> Price | None:
        return Price() if generation in self._searches else None

    def hint(self, generation: Generation, branch: Branch) -> Guess | None:
        search, tokens = self._searches[generation], generation.tokens
        if search.tokens < len(tokens):
            search.extend(b"".join(map(self._bytes, tokens[search.tokens :])), len(tokens))
        if search.further is None:
            search.further = self._chain(search, b"".join(map(self._bytes, tokens[-_LEAD_TOKENS:])))
        search.guesses.update(islice(search.further, max(len(branch) + 1 - len(search.guesses), 0)))
        return search.guesses.get(branch)

    def _chain(self, search: _Search, lead: bytes) -> Iterator[tuple[Branch, Guess]]:
        """The guesses that go on from the best match's latest place."""
        if (found := search.best_match()) is None:
            return
        text, (length, places) = found
        branch: Branch = ()
        for token in self._tokens_after(lead, _continuation(text, places[0])):
            piece = self._bytes(token)
            alternatives = len({bytes(text[at : at + len(piece)]) for at in places})
            yield branch, Guess(token, (math.log(min(length, _LONG_MATCH)), math.log(alternatives)))
            branch, length = (*branch, token), length + len(piece)
            places = [at + len(piece) for at in places if text.startswith(piece, at)]

    def _tokens_after(self, lead: bytes, continuation: bytes) -> list[int]:
        """Empty if a token would span the two: the model would most likely have written that one, had it meant to."""
        with suppress(RequestError):
            tokens = self._tokenizer.encode((lead + continuation).decode(errors="ignore"), add_special_tokens=False)
            # From the end, since a tokenizer may put a space at the start.
            for start in reversed(range(len(tokens))):
                if tokens[start] >= self._vocab_size or not continuation.endswith(piece := self._bytes(tokens[start])):
                    break
                if not (continuation := continuation.removesuffix(piece)):
                    return tokens[start:]
        return []


def _continuation(text: bytearray, start: int) -> bytes:
    """The text from `start`, up to the end of a character."""
    end = start + _CONTINUATION
    while end < min(len(text), start + _CONTINUATION + 3) and text[end] & 0xC0 == 0x80:
        end += 1
    return bytes(text[start:end])
