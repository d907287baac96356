"""Splits a reply into its text and its tool calls, as it arrives.

One parser reads both formats. A call is a JSON object that names an offered tool, and that follows `<tool_call>`, the
start of the reply or another call. Anything else is text, unchanged. The parser is a generator that is given one
character at a time, so its result cannot depend on how the reply was cut up.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from foredraft.chat.calls.formats import CLOSE, OPEN, CallFormat, Json
from foredraft.results import Answer, CallArguments, CallStart, Part

_ARGUMENT_KEYS = ("arguments", "parameters")
_FIRST_KEYS = tuple(f'"{key}"' for key in ("name", "type", *_ARGUMENT_KEYS))
_SEPARATORS = (",", ";", "]")
_LONGEST_HEAD = 512
"""Arguments that start later than this in a call are not streamed, but given whole."""

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]
"""A parsing coroutine. It reads the current character, and yields to get the next, which is empty at the end."""


@dataclass
class CallPart:
    index: int
    name: str | None
    """Set in a call's first part only."""
    arguments: str


class _Reader:
    def __init__(self, names: Collection[str], *, parallel: bool = True) -> None:
        """Unless `parallel`, calls after the first are dropped."""
        self.calls = 0
        self._names = names
        self._parallel = parallel
        self._char = ""
        self._text: list[str] = []
        self._parts: list[CallPart] = []
        self._reader = self._reply()

    def push(self, text: str, *, last: bool = False) -> tuple[str, list[CallPart]]:
        """The text and the parts of calls that are now certain."""
        for char in [*text, ""] if last else text:
            self._char = char
            next(self._reader, None)
        certain = "".join(self._text), [part for part in self._parts if self._parallel or part.index == 0]
        self._text, self._parts = [], []
        return certain

    def _reply(self) -> Parsing[None]:
        at_start, after_call = True, False
        while self._char:
            lead = yield from self._spaces()
            tag = yield from self._start_of(OPEN, CLOSE)
            if after_call and tag == CLOSE:
                continue
            if after_call and not tag and self._char in ("", *_SEPARATORS):
                yield
                continue
            lead += tag
            if tag == OPEN:
                lead += yield from self._spaces()
                lead += yield from self._start_of("[")  # some models put a list of calls in one tag
                lead += yield from self._spaces()
            if self._char == "{" and (tag == OPEN or (not tag and (at_start or after_call))):
                after_call = yield from self._object(lead)
            else:
                after_call = False
                self._text.append(lead or self._char)
                if not lead:
                    yield
            at_start = False

    def _object(self, lead: str) -> Parsing[bool]:
        """Whether the object here is a call. If not, it is text, and so is the `lead` that came before it."""
        source = yield from self._start_of("{")
        source += yield from self._spaces()
        key = yield from self._start_of(*_FIRST_KEYS)
        source += key
        nesting = _Nesting()
        while key in _FIRST_KEYS and nesting.takes(self._char):
            source += self._char
            if nesting.depth == 0:
                called = self._whole_call(source)
                self._text.append("" if called else lead + source)
                yield
                return called
            if self._char == "{" and len(source) <= _LONGEST_HEAD and (name := self._name_in(source)):
                yield from self._arguments(name, nesting)
                return True
            yield
        self._text.append(lead + source)
        return False

    def _arguments(self, name: str, nesting: _Nesting) -> Parsing[None]:
        """Pass on the arguments from their opening brace, and then skip the rest of the call."""
        self._begin(name, "{")
        yield
        while nesting.depth > 1 and nesting.takes(self._char):
            if not self._parts:
                self._parts.append(CallPart(self.calls - 1, None, ""))
            self._parts[-1].arguments += self._char
            yield
        while nesting.depth > 0 and nesting.takes(self._char):
            yield

    def _name_in(self, head: str) -> str | None:
        """The tool's name, if `head` is a call as far as the opening brace of its arguments."""
        fields = _parsed(head + "}}")
        return self._offered(fields) if fields and list(fields)[-1] in _ARGUMENT_KEYS else None

    def _whole_call(self, source: str) -> bool:
        """Parse a call that cannot be streamed: its arguments come before its name, or in a string, or not at all."""
        fields = _parsed(source)
        keys = [key for key in _ARGUMENT_KEYS if key in fields]
        name = self._offered(fields)
        if name is None or not (keys or len(fields) == 1):
            return False
        arguments = (fields[keys[0]] if keys else None) or {}
        self._begin(name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        return True

    def _offered(self, fields: dict[str, Any]) -> str | None:
        name = fields.get("name")
        return name if isinstance(name, str) and name in self._names else None

    def _begin(self, name: str, arguments: str) -> None:
        self._parts.append(CallPart(self.calls, name, arguments))
        self.calls += 1

    def _spaces(self) -> Parsing[str]:
        spaces = ""
        while self._char.isspace():
            spaces += self._char
            yield
        return spaces

    def _start_of(self, *words: str) -> Parsing[str]:
        """Consume characters for as long as they begin one of the words, and return them."""
        read = ""
        while self._char and any(word.startswith(read + self._char) for word in words):
            read += self._char
            yield
        return read


class _Nesting:
    """Follows the brackets and strings of JSON, from just inside an object."""

    def __init__(self) -> None:
        self.depth = 1
        self._in_string = self._escaped = False

    def takes(self, char: str) -> bool:
        """Whether the character belongs to the JSON. The end of the reply does not, nor a tag that cuts it short."""
        if not char or (char == "<" and not self._in_string):
            return False
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = char == "\\", char != '"'
        else:
            self._in_string = char == '"'
            self.depth += (char in "{[") - (char in "}]")
        return True


def _parsed(source: str) -> dict[str, Any]:
    try:
        return dict(json.loads(source, strict=False))
    except (ValueError, RecursionError):
        return {}


class CallParser:
    def __init__(self, call_format: CallFormat, tools: Sequence[Json], parallel: bool = True) -> None:
        self._reader = _Reader({tool["function"]["name"] for tool in tools}, parallel=parallel)

    def push(self, text: str, *, last: bool = False, cut: bool = False) -> list[Part]:
        """The parts that are now certain. With `last`, `cut` says that the reply ran out of tokens."""
        answer, pieces = self._reader.push(text, last=last)
        parts: list[Part] = [Answer(answer)] if answer else []
        for piece in pieces:
            if piece.name is not None:
                parts.append(CallStart(piece.index, f"call_{secrets.token_hex(12)}", piece.name))
            parts.append(CallArguments(piece.index, piece.arguments))
        return parts
