"""Following one text through a grammar, and looking ahead along drafted branches."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from foredraft.errors import GenerationError, one_line

if TYPE_CHECKING:
    from llguidance import LLMatcher

_REGEX_FAULT = re.compile(r"^error: (.*)|lookarounds not supported yet", re.MULTILINE)


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar, which any number of requests may share."""

    start: LLMatcher
    """A parser at the start of the text. Each request advances a copy."""
    vocab_size: int


@dataclass(frozen=True)
class _Place:
    """The grammar's state after some text: which tokens may follow, and whether the text is complete."""

    allowed: int = 0
    """Bit n is set if token n may come next."""
    finished: bool = False
    """Whether the text is complete, and nothing can be added to it."""
    fault: str = "no token can continue the text"
    """Why none is allowed, if none is."""


class Matcher:
    """One request's position in its grammar, which gives the logits pipeline its token masks.

    An answer depends only on the text, however much of that is a drafted `branch`.

    A place where the grammar fails allows no token. That is an error only for whoever needs a distribution there, so a
    wrong guess cannot fail a request.
    """

    def __init__(self, grammar: Grammar, stop_ids: frozenset[int]) -> None:
        self._grammar = grammar
        self._stop_bits = sum(1 << token for token in stop_ids if 0 <= token < grammar.vocab_size)
        self._parser = grammar.start.deep_copy()
        """The parser that has read the emitted text."""
        self._scout: tuple[LLMatcher, tuple[int, ...]] | None = None
        """A copy of the parser that has read on along a drafted branch, with that branch."""
        self._places: dict[tuple[int, ...], _Place] = {}

    def extend(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._parser.consume_tokens(list(tokens))
            self._scout, self._places = None, {}

    def ruled_out(self, branch: Sequence[int]) -> NDArray[np.bool_]:
        place, size = self._place(tuple(branch)), self._grammar.vocab_size
        if not place.allowed:
            raise GenerationError(f"the grammar cannot be followed further ({place.fault}); simplify it")
        packed = np.frombuffer(place.allowed.to_bytes(size // 8 + 1, "little"), np.uint8)
        return np.unpackbits(~packed, count=size, bitorder="little").view(np.bool_)

    def allows(self, branch: Sequence[int], token: int) -> bool:
        return bool(self._place(tuple(branch)).allowed >> token & 1)

    def forced(self, branch: Sequence[int]) -> int | None:
        """The next token, if only one is allowed."""
        allowed = self._place(tuple(branch)).allowed
        return allowed.bit_length() - 1 if allowed.bit_count() == 1 else None

    def finished(self, branch: Sequence[int] = ()) -> bool:
        return self._place(tuple(branch)).finished

    def _place(self, branch: tuple[int, ...]) -> _Place:
        if branch not in self._places:
            possible = not branch or self.allows(branch[:-1], branch[-1])
            self._places[branch] = self._visit(branch) if possible else _Place()
        return self._places[branch]

    def _visit(self, branch: tuple[int, ...]) -> _Place:
        parser = self._parser_after(branch)
        bits = int.from_bytes(parser.compute_bitmask(), "little")
        if parser.is_error():
            return _Place(fault=reason(parser.get_error()))
        end = 1 << self._grammar.vocab_size
        complete, continuing = bool(bits & end), bits & (end - 1)
        return _Place(continuing | (self._stop_bits if complete else 0), finished=complete and not continuing)

    def _parser_after(self, branch: tuple[int, ...]) -> LLMatcher:
        """A parser that has read `branch`. None is rolled back: llguidance 1.9 can then give another branch's mask."""
        if not branch:
            return self._parser
        scout, taken = self._scout or (None, ())
        if scout is None or branch[: len(taken)] != taken:
            scout, taken = self._parser.deep_copy(), ()
        scout.consume_tokens(list(branch[len(taken) :]))
        self._scout = scout, branch
        return scout


def reason(message: str) -> str:
    """The gist of one of llguidance's messages, without its excerpts of the grammar."""
    if fault := _REGEX_FAULT.search(message):
        return one_line(fault[1] or "word boundaries and inner anchors are not supported")
    return "no text matches it" if message.startswith("NoExtension") else one_line(message.partition("\n")[0])
