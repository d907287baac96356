"""Splits an answer into its text and its tool calls, as it arrives.

A call names an offered tool in the model's format, and has arguments whose meaning is plain. Anything else is text.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from foredraft.chat.calls.cursor import Cursor, MalformedError, Match, Parsing
from foredraft.chat.calls.formats import (
    HERMES_CLOSE,
    HERMES_OPEN,
    TAG,
    CallFormat,
    Envelope,
    Json,
    Keywords,
    Tags,
    only_at_start,
)
from foredraft.chat.calls.ids import new_id
from foredraft.chat.calls.literals import LiteralReader, converted
from foredraft.chat.calls.output import JsonOutput
from foredraft.chat.calls.schemas import Expected
from foredraft.chat.calls.tagged import TagReader
from foredraft.results import Answer, CallArguments, CallEnding, CallStart, Part

_ANYTHING = Expected()
_HERMES_OPENS = (HERMES_OPEN, f"{HERMES_OPEN}```json", f"{HERMES_OPEN}```")
_HERMES_CLOSES = (HERMES_CLOSE, f"```{HERMES_CLOSE}")
_REST = re.compile(".*", re.DOTALL)


@dataclass
class _Call:
    name: str
    arguments: JsonOutput = field(default_factory=JsonOutput)
    index: int | None = None
    """Set once the call has been announced."""


class CallParser:
    """Reads one reply. `tools` are in OpenAI's form. Unless `parallel`, calls after the first are dropped."""

    def __init__(self, call_format: CallFormat, tools: Sequence[Json], parallel: bool = True) -> None:
        self._format = call_format
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        self._parallel = parallel
        self._patterns = _Patterns(call_format)
        self._cursor = Cursor()
        self._call: _Call | None = None
        self._indices = count()
        self._full = False
        """Whether the reply has all the calls that it may."""
        self._parts: list[Part] = []
        self._words: list[str] = []
        self._reader = self._reply()

    def push(self, text: str, *, last: bool = False, cut: bool = False) -> list[Part]:
        """The parts that are now certain. With `last`, `cut` says that the reply ran out of tokens."""
        self._cursor.feed(text, last, cut)
        next(self._reader, None)
        if self._call and self._call.arguments.flowing:
            self._pass_on(self._call)
        self._flush_words()
        parts, self._parts = self._parts, []
        return parts

    def _reply(self) -> Parsing[None]:
        cursor, patterns = self._cursor, self._patterns
        at_start, after_call = True, False
        while char := (yield from cursor.skip_spaces()):
            if at_start or after_call or char in patterns.first_characters:
                openings = patterns.after_call if after_call else patterns.at_start if at_start else patterns.anywhere
                if found := (yield from self._beginning(openings)):
                    cursor.take(found.end)
                    at_start, after_call = False, (yield from self._try_call(found.word))
                    continue
                if found := (yield from cursor.match_any(patterns.leftovers if after_call else self._format.ignored)):
                    cursor.take(found.end)
                    cursor.release()
                    at_start = not after_call
                    continue
                if after_call and (yield from self._ends_inside(patterns.leftovers)):
                    return
                if at_start and (opening := self._format.answer_opening.lstrip()) and (yield from cursor.sees(opening)):
                    cursor.take(len(opening))
                    cursor.release()
                    continue
            cursor.take_run(patterns.plain)
            self._words.append(cursor.release())
            at_start = after_call = False
        if not after_call:
            self._words.append(cursor.release())

    def _ends_inside(self, texts: Sequence[str]) -> Parsing[bool]:
        """Whether the reply ran out of tokens part of the way through one of these."""
        rest = (yield from self._cursor.run(_REST)) if self._cursor.cut else ""
        return bool(rest) and any(text.lstrip().startswith(rest) for text in texts)

    def _beginning(self, openings: Sequence[str]) -> Parsing[Match | None]:
        """The text from here to a call's arguments, or to just inside its envelope."""
        for opening in openings:
            found = yield from self._cursor.match(opening, 0, self._schemas)
            if found and (head := (yield from self._cursor.match_any(self._patterns.heads, found.end, self._schemas))):
                return head
        return None

    def _try_call(self, name: str) -> Parsing[bool]:
        """Read a call, and say whether it was one. If not, what was read is text."""
        try:
            yield from self._enveloped(self._format.envelope) if self._format.envelope else self._arguments(name)
        except MalformedError:
            call = self._call
            cut = self._cursor.cut and not (yield from self._cursor.peek())
            if call and call.arguments.length and cut:
                self._end_call("cut")
            elif call and call.arguments.flowing:  # left open, so that no one acts on half of a file
                self._pass_on(call, "broken")
            self._call = None
            self._words.append(self._cursor.release())
            return False
        return True

    def _arguments(self, name: str) -> Parsing[None]:
        cursor, style, notation = self._cursor, self._format.arguments, self._format.notation
        self._call = call = _Call(name)
        expected, ends = self._expected(name), self._patterns.ends
        if isinstance(style, Tags):
            yield from TagReader(cursor, call.arguments, style, notation).members(expected, ends)
        elif (yield from cursor.skip_spaces()) == ("(" if isinstance(style, Keywords) else "{"):
            yield from LiteralReader(cursor, call.arguments, notation, ends).container(expected)
        elif (yield from cursor.match_any(ends)):
            call.arguments.value("{}")
        else:
            raise MalformedError
        self._end_call()

    def _enveloped(self, envelope: Envelope) -> Parsing[None]:
        """Read a call that is one JSON object. Its arguments are streamed if they are an object, after its name."""
        cursor, scratch = self._cursor, JsonOutput()
        reader = LiteralReader(cursor, scratch, self._format.notation, self._patterns.ends)
        name, arguments, strange, streamed = None, None, False, False
        while True:
            key = yield from reader.key()
            if key in (envelope.name, "name") and name is None:
                if (name := (yield from reader.string())) not in self._schemas:
                    raise MalformedError
            elif key not in (envelope.arguments, "arguments", "parameters") or streamed:
                known = key in ("type", "id", *envelope.others)
                if not known and name is None and arguments is None:
                    raise MalformedError
                strange |= not known
                yield from reader.value(_ANYTHING, "}")
            elif name is not None and (yield from cursor.skip_spaces()) == "{":
                yield from self._arguments(name)
                streamed = True
            elif (arguments := (yield from reader.string())) is None:
                scratch.drain()
                yield from reader.value(_ANYTHING, "}")
                arguments = scratch.drain()
            if not (found := (yield from cursor.match(","))):
                break
            cursor.take(found.end)
            if (yield from cursor.skip_spaces()) in ("{", "}"):
                break
        if not streamed:
            closed = (yield from cursor.match_any(["}", *self._patterns.ends])) is not None
            if name is None or (arguments is None and (strange or not closed)):
                raise MalformedError
            self._whole_call(name, "{}" if arguments in (None, "", "null", "[]") else arguments)

    def _whole_call(self, name: str, arguments: str) -> None:
        text = converted(arguments, self._expected(name), self._format.notation)
        if text is None or not text.startswith("{"):
            raise MalformedError
        self._call = _Call(name)
        self._call.arguments.value(text)
        self._end_call()

    def _expected(self, name: str) -> Expected:
        return Expected([self._schemas[name]], self._schemas[name])

    def _end_call(self, ending: CallEnding = "whole") -> None:
        assert self._call
        self._pass_on(self._call, ending)
        self._cursor.release()
        self._call, self._full = None, not self._parallel

    def _pass_on(self, call: _Call, ending: CallEnding | None = None) -> None:
        text = call.arguments.drain()
        if self._full:
            return
        if call.index is None:
            self._flush_words()
            call.index = next(self._indices)
            self._parts.append(CallStart(call.index, new_id(self._format), call.name))
        if text or ending:
            self._parts.append(CallArguments(call.index, text, ending))

    def _flush_words(self) -> None:
        if text := "".join(self._words):
            self._parts.append(Answer(text))
        self._words = []


class _Patterns:
    """What the parser looks for in each place."""

    def __init__(self, call_format: CallFormat) -> None:
        openings = [*call_format.openings, *call_format.openings_after_text]
        separators = [] if call_format.separator is None else [call_format.separator]
        tail, closing = call_format.tail, call_format.closing
        self.heads = call_format.heads
        punctuation = re.findall(r"^\s*\]", closing)
        if call_format.envelope:
            # Models that write JSON objects mix up their formats, so any may use Hermes's tags, a list, or no marker.
            head = call_format.heads[0]
            openings = [*(_before_envelope(opening + head) for opening in openings), *_HERMES_OPENS, ""]
            separators = [_before_envelope(separator + head) for separator in separators]
            tail, self.heads, punctuation = tail.partition("}")[2], ("{", "[{"), [*",;]}"]
        tags = [*TAG.findall(tail + closing), *(_HERMES_CLOSES if call_format.envelope else ())]
        self.ends = [text for text in dict.fromkeys([tail, closing, *tags]) if text.strip()]
        self.leftovers = [*self.ends, *filter(str.strip, [call_format.turn_end]), *call_format.ignored, *punctuation]
        self.at_start = list(dict.fromkeys(openings))
        self.after_call = list(dict.fromkeys([*separators, *openings]))
        self.anywhere = [opening for opening in self.at_start if not only_at_start(opening)]
        self.first_characters = {text.lstrip()[0] for text in (*self.anywhere, *call_format.ignored)}
        self.plain = re.compile(rf"[^\s{re.escape(''.join(self.first_characters))}]*")


def _before_envelope(pattern: str) -> str:
    return pattern.rpartition("{")[0].rstrip().removesuffix("[")
