"""Following one text through a grammar, and looking ahead along drafted branches."""

from __future__ import annotations

import math
import re
import time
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
    has_calls: bool = False
    """Whether it is a grammar of tool calls, which writes for itself whatever header an answer needs."""


@dataclass
class MaskAllowance:
    """The processor time that is left for masks in one step of the engine. All of the step's matchers share it."""

    seconds: float = 0.2


@dataclass(frozen=True)
class Place:
    """The grammar's state after some text: which tokens may follow, and whether the text is complete."""

    parser: LLMatcher | None = None
    allowed: int = 0
    """Bit n is set if token n may come next."""
    finished: bool = False
    """Whether the text is complete, and nothing can be added to it."""
    fault: str = "no token can continue the text"
    """Why none is allowed, if none is."""


class Matcher:
    """One request's position in its grammar, which gives the logits pipeline its token masks.

    An answer depends only on the text, however much of that is a drafted `branch`. That holds for llguidance's limits
    on work too, which count only what a parser has not cached: each place has its own parser, which has computed the
    mask of every place on the way to it and of no other.

    A place where the grammar fails allows no token. That is an error only for whoever needs a distribution there, so a
    wrong guess cannot fail a request.
    """

    def __init__(self, grammar: Grammar | None, stop_ids: frozenset[int], vocab_size: int = 0) -> None:
        """Only a subclass may do without a grammar, and it then gives the `vocab_size`."""
        self._grammar = grammar
        self._vocab_size = grammar.vocab_size if grammar else vocab_size
        self._stop_bits = sum(1 << token for token in stop_ids if 0 <= token < self._vocab_size)
        self._places: dict[tuple[int, ...], Place] = {(): self._first_place()}
        """The place after the emitted text, and after each drafted branch that has been asked about."""
        self._unread: tuple[int, ...] = ()
        """Emitted tokens that `_places` does not start from yet."""
        self.allowance = MaskAllowance(math.inf)
        self.seconds = 0.0
        """The processor time that its masks have taken so far."""

    def extend(self, tokens: Sequence[int]) -> None:
        """Record emitted tokens. The mask after them is computed only when it is needed."""
        self._catch_up()
        self._unread = tuple(tokens)

    def can_afford(self, branch: Sequence[int] = ()) -> bool:
        """Whether the mask after `branch` is known already, or there is time left to compute it."""
        return self.allowance.seconds > 0 or (*self._unread, *branch) in self._places

    def ruled_out(self, branch: Sequence[int]) -> NDArray[np.bool_]:
        place, size = self._place(tuple(branch)), self._vocab_size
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

    def _catch_up(self) -> None:
        if branch := self._unread:
            self._unread = ()
            self._places = {(): self._places.get(branch) or self._step(branch, copy=False)}

    def _place(self, branch: tuple[int, ...]) -> Place:
        self._catch_up()
        if branch not in self._places:
            self._places[branch] = self._step(branch, copy=True)
        return self._places[branch]

    def _step(self, branch: tuple[int, ...], *, copy: bool) -> Place:
        """Move on from the place before the branch's last token.

        No parser is rolled back, as llguidance 1.9 can then give another branch's mask.
        """
        before = self._place(branch[:-1])
        if not before.allowed >> branch[-1] & 1:
            return Place()
        start = time.thread_time()
        place = self._next_place(before, branch[-1], copy=copy)
        seconds = time.thread_time() - start
        self.seconds += seconds
        self.allowance.seconds -= seconds
        return place

    def _first_place(self) -> Place:
        assert self._grammar is not None
        return self._place_of(self._grammar.start.deep_copy())

    def _next_place(self, before: Place, token: int, *, copy: bool) -> Place:
        assert before.parser is not None
        parser = before.parser.deep_copy() if copy else before.parser
        parser.consume_token(token)
        return self._place_of(parser)

    def _place_of(self, parser: LLMatcher) -> Place:
        bits = int.from_bytes(parser.compute_bitmask(), "little")
        if parser.is_error():
            return Place(fault=reason(parser.get_error()))
        end = 1 << self._vocab_size
        complete, continuing = bool(bits & end), bits & (end - 1)
        return Place(parser, continuing | (self._stop_bits if complete else 0), finished=complete and not continuing)


def reason(message: str) -> str:
    """The gist of one of llguidance's messages, without its excerpts of the grammar."""
    if fault := _REGEX_FAULT.search(message):
        return one_line(fault[1] or "word boundaries and inner anchors are not supported")
    return "no text matches it" if message.startswith("NoExtension") else one_line(message.partition("\n")[0])
