"""Splits a reply into thoughts, their markup and the answer, as a pure function of the text so far.

The reply parser and the constraint on thinking both step through it, so they agree on where a thought ends.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from foredraft.results import Answer, Markup, Thought

BLANKS = " \t\r\n"
# Decoded text holds no surrogates, so text that only spells a special token cannot pass for one.
_BEFORE_SPECIAL, _AFTER_SPECIAL = "\ud800", "\ud801"
_SPECIAL = re.compile(f"{_BEFORE_SPECIAL}(.*?){_AFTER_SPECIAL}", re.DOTALL)

Piece: TypeAlias = Thought | Markup | Answer


def marked(special_token: str) -> str:
    """How a special token appears in the text that a splitter reads."""
    return _BEFORE_SPECIAL + special_token + _AFTER_SPECIAL


def unmarked(text: str, keep: Callable[[str], bool] | None = None) -> str:
    """The text without its special tokens. Those to `keep` are spelt out."""
    if _BEFORE_SPECIAL not in text:
        return text
    return _SPECIAL.sub(lambda found: found[1] if keep and keep(found[1]) else "", text)


def starts_special(text: str) -> bool:
    return text.startswith(_BEFORE_SPECIAL)


@dataclass(frozen=True)
class ThoughtTags:
    """What a model writes around its thoughts. The tags hold no outer white space; the last three fields do."""

    open: str
    close: str
    resume: str = ""
    """The header that comes before each later message, in models that make a message of each thought."""
    answer_opens: tuple[str, ...] = ()
    answer_close: str = ""
    before_open: str = ""
    after_open: str = "\n"
    before_close: str = "\n"
    """This and `after_open` are empty if the template neither pads nor trims a thought, which then keeps its spaces."""

    def respelt(self, spell: Callable[[str], str]) -> ThoughtTags:
        return replace(
            self,
            open=spell(self.open),
            close=spell(self.close),
            resume=spell(self.resume),
            answer_opens=tuple(map(spell, self.answer_opens)),
            answer_close=spell(self.answer_close),
        )


class Phase(enum.Enum):
    START = enum.auto()
    OPENED = enum.auto()
    """In a thought that has no text yet."""
    THOUGHT = enum.auto()
    CLOSED = enum.auto()
    """After a thought, and before whatever follows it."""
    ANSWER = enum.auto()
    WRAPPED = enum.auto()
    """In an answer that has tags of its own."""
    VERBATIM = enum.auto()
    """In a reply that cannot hold a thought."""


THINKING = (Phase.OPENED, Phase.THOUGHT)
UNDECIDED = (Phase.START, Phase.CLOSED)


class Split(NamedTuple):
    """A splitter's state."""

    phase: Phase
    held: str = ""
    """Text that may yet turn out to be markup."""


class Splitter:
    """A thought opens at the start of a reply or after another.

    A tag that is a special token opens one anywhere, unless it is part of a message's header.
    """

    def __init__(self, tags: ThoughtTags) -> None:
        self.tags = tags
        opening = {tags.open: Phase.OPENED}
        starts = opening | dict.fromkeys(tags.answer_opens, Phase.WRAPPED)
        anywhere = opening if starts_special(tags.open) and not tags.resume else {}
        exits = {
            Phase.START: starts,
            Phase.CLOSED: starts | {tags.resume: Phase.CLOSED},
            Phase.THOUGHT: {tags.close: Phase.CLOSED},
            Phase.ANSWER: anywhere,
            Phase.WRAPPED: anywhere | {tags.answer_close: Phase.CLOSED},
            Phase.VERBATIM: {},
        }
        self._exits = {phase: {tag: to for tag, to in ways.items() if tag} for phase, ways in exits.items()}
        """The tags that end each phase, and the phase that each begins."""

    def step(self, split: Split, text: str) -> tuple[Split, list[Piece]]:
        """The state after more text, and the pieces that are now certain."""
        phase, text, pieces = split.phase, split.held + text, list[Piece]()
        while True:
            read = self._start if phase in UNDECIDED else self._opened if phase is Phase.OPENED else self._body
            following, text = read(phase, text, pieces)
            if following is None:
                return Split(phase, text), [piece for piece in pieces if piece.text]
            phase = following

    def finish(self, split: Split) -> list[Piece]:
        """What the held text is, now that the reply has ended."""
        phase, held = split
        if phase is Phase.THOUGHT:
            thought = self._trimmed(held)
            return [Thought(thought), Markup(held[len(thought) :])]
        return [Markup(held) if starts_special(held) else Answer(held)]

    # Each of these returns the next phase and the text that is left for it, or None and the text to hold.

    def _start(self, phase: Phase, text: str, pieces: list[Piece]) -> tuple[Phase | None, str]:
        body = text.lstrip(BLANKS)
        if phase is Phase.CLOSED:
            pieces.append(Markup(text.removesuffix(body)))
            text = body
        for tag, following in self._exits[phase].items():
            if body.startswith(tag):
                pieces.append(Markup(text.removesuffix(body) + tag))
                return following, body[len(tag) :]
        return None if any(tag.startswith(body) for tag in self._exits[phase]) else Phase.ANSWER, text

    def _opened(self, phase: Phase, text: str, pieces: list[Piece]) -> tuple[Phase | None, str]:
        body = text.lstrip(BLANKS) if self.tags.after_open else text
        pieces.append(Markup(text.removesuffix(body)))
        return Phase.THOUGHT if body else None, body

    def _body(self, phase: Phase, text: str, pieces: list[Piece]) -> tuple[Phase | None, str]:
        exits = self._exits[phase]
        end, tag = min(((_start_of(tag, text), tag) for tag in exits), default=(len(text), ""))
        body = self._trimmed(text[:end]) if phase is Phase.THOUGHT else text[:end]
        pieces.append(Thought(body) if phase is Phase.THOUGHT else Answer(body))
        if not (tag and text.startswith(tag, end)):
            return None, text[len(body) :]
        pieces.append(Markup(text[len(body) : end + len(tag)]))
        return exits[tag], text[end + len(tag) :]

    def _trimmed(self, thought: str) -> str:
        return thought.rstrip(BLANKS) if self.tags.before_close else thought


def _start_of(tag: str, text: str) -> int:
    """Where the tag first starts, even if the end of the text cuts it short. Without one, the text's length."""
    start = text.find(tag[0])
    while start >= 0 and not tag.startswith(text[start : start + len(tag)]):
        start = text.find(tag[0], start + 1)
    return len(text) if start < 0 else start
