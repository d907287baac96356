"""Parses a reply, as it arrives, into reasoning, content and tool calls."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from foredraft.chat.calls import CallFormat, CallParser
from foredraft.chat.offers import Offer
from foredraft.chat.splitting import BLANKS, THINKING, Phase, Piece, Split, Splitter, unmarked
from foredraft.results import Answer, CallArguments, CallStart, Delta, Part, Thought, ToolCall

_NO_WORDS = BLANKS + "\N{REPLACEMENT CHARACTER}"
"""Characters that a thought may gain from its closing tokens. Alone, they do not count as reasoning."""


@dataclass
class Parsed:
    """A reply, or a stretch of one."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)


class ReplyParser:
    """Only the answer is searched for calls, so none is made from inside a thought."""

    def __init__(self, splitter: Splitter, start: Phase, offer: Offer, call_format: CallFormat | None) -> None:
        """`start` is where the prompt leaves the reply. Without a `call_format`, nothing is a call."""
        self._splitter = splitter
        self._split = Split(start)
        self._format = call_format
        self._calls = CallParser(call_format, offer.tools, offer.parallel) if call_format else None
        self._spelt: set[str] = set()
        """The special tokens that the call parser has seen."""
        self._parts: list[Part] = []
        self._call: CallStart | None = None
        self._arguments: list[str] = []
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._tool_calls: list[ToolCall] = []

    @property
    def thinking(self) -> bool:
        return self._split.phase in THINKING

    def push(self, text: str) -> bool:
        """Read text in which special tokens are `marked`, and say whether it added words to a thought."""
        self._split, pieces = self._splitter.step(self._split, text)
        return self._sort(pieces)

    def finish(self, *, cut: bool) -> bool:
        """As `push`, for the end of the reply. `cut` says that it ran out of tokens."""
        thought = self._sort(self._splitter.finish(self._split))
        if self._calls:
            self._add_from_calls(self._calls.push("", last=True, cut=cut))
        return thought

    def take(self) -> Parsed:
        """What has become certain since this was last called."""
        parsed, self._parts = Parsed(parts=self._parts), []
        for part in parsed.parts:
            if isinstance(part, Thought):
                parsed.reasoning += part.text
            elif isinstance(part, Answer):
                parsed.content += part.text
            elif isinstance(part, CallStart):
                self._call, self._arguments = part, []
            elif isinstance(part, CallArguments):
                self._arguments.append(part.text)
                if self._call and part.ending == "whole":
                    arguments = json.loads("".join(self._arguments))
                    parsed.tool_calls.append(ToolCall(self._call.id, self._call.name, arguments))
        self._reasoning.append(parsed.reasoning)
        self._content.append(parsed.content)
        self._tool_calls += parsed.tool_calls
        return parsed

    def whole(self) -> Parsed:
        """All that has been taken, without its parts."""
        return Parsed("".join(self._reasoning), "".join(self._content), self._tool_calls)

    def _sort(self, pieces: list[Piece]) -> bool:
        thought = False
        for piece in pieces:
            if self._calls and isinstance(piece, Answer):
                self._add_from_calls(self._calls.push(unmarked(piece.text, self._belongs_to_calls)))
            elif text := unmarked(piece.text):
                self._add(type(piece)(text))
                thought |= isinstance(piece, Thought) and bool(text.strip(_NO_WORDS))
        return thought

    def _belongs_to_calls(self, special_token: str) -> bool:
        if used := bool(self._format and self._format.uses(special_token)):
            self._spelt.add(special_token)
        return used

    def _add_from_calls(self, parts: list[Part]) -> None:
        for part in parts:
            if not isinstance(part, Answer):
                self._add(part)
                continue
            text = part.text  # what began like a call may not have been one, and text never shows special tokens
            for special_token in self._spelt:
                text = text.replace(special_token, "")
            if text:
                self._add(Answer(text))

    def _add(self, part: Part) -> None:
        last = self._parts[-1] if self._parts else None
        if isinstance(last, CallStart | None) or isinstance(part, CallStart) or type(last) is not type(part):
            self._parts.append(part)
        else:
            self._parts[-1] = replace(part, text=last.text + part.text)


def without_broken_calls(deltas: Sequence[Delta]) -> Sequence[Delta]:
    """A whole reply's deltas, less the parts of any call that went wrong after it was announced."""
    pieces = (part for delta in deltas for part in delta.parts if isinstance(part, CallArguments))
    if not (broken := {piece.index for piece in pieces if piece.ending == "broken"}):
        return deltas

    def kept(part: Part) -> bool:
        return not (isinstance(part, CallStart | CallArguments) and part.index in broken)

    return [replace(delta, parts=list(filter(kept, delta.parts))) for delta in deltas]
