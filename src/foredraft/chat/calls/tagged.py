"""Reads arguments that each have their own delimiters, and writes them as JSON of the types that the schema expects."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from foredraft.chat.calls.cursor import Cursor, MalformedError, Match, Parsing, any_but
from foredraft.chat.calls.formats import KEY, Notation, Tags
from foredraft.chat.calls.literals import MAX_DEPTH, LiteralReader, converted
from foredraft.chat.calls.output import JsonOutput, as_json
from foredraft.chat.calls.schemas import Expected

_LONGEST_SCALAR = 32
"""Where a value may be a string, a longer one is taken for a string at once, unless it opens with a bracket."""

_STRING = Expected([{"type": "string"}])


class TagReader:
    def __init__(self, cursor: Cursor, output: JsonOutput, tags: Tags, notation: Notation) -> None:
        self._cursor = cursor
        self._output = output
        self._tags = tags
        self._notation = notation

    def members(self, expected: Expected, ends: Sequence[str], array: bool = False) -> Parsing[None]:
        """Read arguments up to one of the patterns `ends`, which is left unread, or to the end of the reply."""
        cursor, output, tags = self._cursor, self._output, self._tags
        if output.depth >= MAX_DEPTH:
            raise MalformedError
        output.open("[" if array else "{")
        count = 0
        while start := (yield from self._start(0)):
            found, before = start
            cursor.take(found.end)
            if (padding := before[len(before.rstrip()) :]) and (yield from cursor.sees(padding)):
                cursor.take(len(padding))
            output.member(None if array else found.word)
            member = expected.item(count) if array else expected.member(found.word)
            marked_as_string = before.endswith(tags.before_string) and tags.before_string != tags.before_other
            yield from self._value(_STRING if marked_as_string else member, tags.after.replace(KEY, found.word), ends)
            count += 1
        if not (yield from cursor.match_any(ends)) and ((yield from cursor.skip_spaces()) or cursor.cut):
            raise MalformedError
        output.close()

    def _start(self, offset: int) -> Parsing[tuple[Match, str] | None]:
        """The next argument's key, if one starts here, and the pattern that it matched."""
        tags = self._tags
        for separator in dict.fromkeys([tags.separator, ""]):
            for before in dict.fromkeys([tags.before_string, tags.before_other]):
                if found := (yield from self._cursor.match(separator + before, offset)):
                    return found, separator + before
        return None

    def _value(self, expected: Expected, after: str, ends: Sequence[str]) -> Parsing[None]:
        cursor, tags = self._cursor, self._tags
        only_string = expected.types == {"string"}
        if tags.item and not only_string and (array := (yield from self._nested(expected, after))) is not None:
            yield from self.members(expected, [after], array)
        elif tags.quoted or (not expected.allows("string") and (yield from cursor.skip_spaces()) in ("{", "[")):
            yield from LiteralReader(cursor, self._output, self._notation, [after, *ends]).value(expected)
        elif tags.guard and (yield from cursor.sees(tags.guard[0])):
            cursor.take(len(tags.guard[0]))
            yield from self._text(_STRING, tags.guard[1] + after, ends)
            return
        else:
            yield from self._text(expected, after, ends)
            return
        if found := (yield from cursor.match(after)):
            cursor.take(found.end)

    def _nested(self, expected: Expected, after: str) -> Parsing[bool | None]:
        """Whether the value here is an array, if it is an array or an object that is made of tags."""
        if start := (yield from self._start(0)):
            return start[0].word == self._tags.item and expected.allows("array")
        if expected.types & {"array", "object"} and (yield from self._cursor.match(after)):
            return "array" in expected.types
        return None

    def _text(self, expected: Expected, after: str, ends: Sequence[str]) -> Parsing[None]:
        """Read a value that is written as it is. Its closing tag counts only if what follows can follow a value."""
        cursor = self._cursor
        value = _Text(self._output, expected, self._notation)
        closers = dict.fromkeys([after.rstrip() or after, after.strip() or after])
        stops = "".join(text[:1] for text in (*closers, ends[0].lstrip() if ends else "")) + "\n"
        while char := (yield from cursor.peek()):
            if char in stops and (length := (yield from self._closer(closers, ends))) is not None:
                cursor.take(length)
                value.end()
                return
            value.add(cursor.take_run(any_but(stops)))
        raise MalformedError

    def _closer(self, closers: Iterable[str], ends: Sequence[str]) -> Parsing[int | None]:
        """The length of the tag that ends the value here, if it ends here."""
        cursor = self._cursor
        for closer in closers:
            if closer and (yield from cursor.sees(closer)):
                at = len(closer)
                follows = (yield from self._start(at)) or (yield from cursor.match_any(ends, at))
                if follows or not (yield from cursor.peek((yield from cursor.past_spaces(at)))):
                    return at
        # A model may forget the last value's closing tag.
        for end in ends[:1]:
            for text in (f"\n{end.strip()}", end.strip()):
                if (yield from cursor.sees(text)):
                    return None if (yield from cursor.peek((yield from cursor.past_spaces(len(text))))) else 0
        return None


class _Text:
    """A value without quotes. It is written as it comes from the moment that it can only be a string."""

    def __init__(self, output: JsonOutput, expected: Expected, notation: Notation) -> None:
        self._output = output
        self._expected = expected
        self._notation = notation
        self._held: list[str] | None = []
        self._length = 0
        self._bracketed = False
        if expected.types == {"string"}:
            self._become_string()

    def add(self, text: str) -> None:
        if self._held is None:
            self._output.characters(text)
            return
        if not self._length and text[0] in "{[":
            self._bracketed = self._expected.allows("object" if text[0] == "{" else "array")
        self._held.append(text)
        self._length += len(text)
        if self._length > _LONGEST_SCALAR and not self._bracketed and self._expected.allows("string"):
            self._become_string()

    def end(self) -> None:
        if self._held is None:
            self._output.close()
        else:
            text = "".join(self._held)
            self._output.value(converted(text, self._expected, self._notation) or as_json(text))

    def _become_string(self) -> None:
        self._output.open('"')
        self._output.characters("".join(self._held or ()))
        self._held = None
