"""Reads values in JSON, or in a notation close to it, and writes them as JSON of the types that the schema expects.

Valid JSON keeps its meaning. Beyond that, it accepts what small models write when the meaning is plain: either kind of
quote, bare keys, Python's constants, commas too many or too few, comments, unescaped characters, and missing brackets
at the end.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

from foredraft.chat.calls.cursor import LOOKAHEAD, Cursor, MalformedError, Parsing, any_but, finish
from foredraft.chat.calls.formats import Notation
from foredraft.chat.calls.output import JsonOutput, as_json
from foredraft.chat.calls.schemas import Expected

MAX_DEPTH = 64

_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPES = dict(zip("bfnrt/\\\"'", "\b\f\n\r\t/\\\"'", strict=True))
_CODE_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile(r"[0-9a-fA-F]*")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_SCALAR = re.compile(r"[\w.+-]*")
_BARE_STRING = re.compile(r"[\w .+/@-]*")
_BARE_KEY = re.compile(r"[\w $@./-]*")
_IDENTIFIER = re.compile(r"[\w$@.-]*")


class LiteralReader:
    """`ends` are the patterns that may follow the arguments. Any of them closes the brackets that are still open."""

    def __init__(self, cursor: Cursor, output: JsonOutput, notation: Notation, ends: Sequence[str] = ()) -> None:
        self._cursor = cursor
        self._output = output
        self._notation = notation
        self._ends = ends
        self._quotes = dict.fromkeys([notation.quote, '"', "'"])

    def value(self, expected: Expected, closer: str = "") -> Parsing[None]:
        """Read one value. `closer` is the bracket that will end the object or array that it is in."""
        char = yield from self._skip_blanks()
        if quote := (yield from self._quote()):
            yield from self._string_value(quote, expected, closer)
        elif char in ("{", "["):
            yield from self.container(expected)
        else:
            yield from self._scalar(expected)

    def container(self, expected: Expected) -> Parsing[None]:
        """Read an object, an array or keyword arguments, from the opening bracket."""
        cursor, output = self._cursor, self._output
        if output.depth >= MAX_DEPTH:
            raise MalformedError
        closer = {"{": "}", "[": "]", "(": ")"}[cursor.take(1)]
        output.open("[" if closer == "]" else "{")
        count = 0
        while (yield from self._skip_blanks()) != closer:
            if closer == "]":
                output.member()
                yield from self.value(expected.item(count), closer)
            else:
                output.member(key := (yield from self.key()))
                yield from self.value(expected.member(key), closer)
            count += 1
            if (yield from self._skip_blanks()) == ",":
                cursor.take(1)
            elif (yield from self._at_end(0)) and (yield from cursor.peek()) != closer:
                if cursor.cut and not (yield from cursor.peek()):
                    raise MalformedError
                output.close()
                return
        cursor.take(1)
        output.close()

    def key(self) -> Parsing[str]:
        """Read a key, and the colon or equals sign after it."""
        cursor = self._cursor
        pieces: list[str] = []
        yield from self._skip_blanks()
        if quote := (yield from self._quote()):
            yield from self._string(quote, pieces.append, None)
        elif bare := (yield from cursor.run(_BARE_KEY)):
            pieces.append(cursor.take(len(bare)).strip())
        if not (quote or pieces) or (yield from cursor.skip_spaces()) not in (":", "="):
            raise MalformedError
        cursor.take(1)
        return "".join(pieces)

    def string(self) -> Parsing[str | None]:
        """Read an object member's value if it is a string."""
        pieces: list[str] = []
        yield from self._skip_blanks()
        if not (quote := (yield from self._quote())):
            return None
        yield from self._string(quote, pieces.append, None)
        return "".join(pieces)

    def _scalar(self, expected: Expected) -> Parsing[None]:
        cursor = self._cursor
        word = yield from cursor.run(_SCALAR)
        text = _CONSTANTS.get(word.lower()) or _number(word)
        if expected.types - {"null"} == {"string"} and word.lower() not in _CONSTANTS:
            word = (yield from cursor.run(_BARE_STRING)).rstrip()
            text = as_json(word) if any(map(str.isalnum, word)) else None
        if text is None or len(word) == LOOKAHEAD:
            raise MalformedError
        cursor.take(len(word))
        self._output.value(text)

    def _string_value(self, quote: str, expected: Expected, closer: str) -> Parsing[None]:
        if expected.allows("string"):
            self._output.open('"')
            yield from self._string(quote, self._output.characters, closer)
            self._output.close()
        else:
            pieces: list[str] = []
            yield from self._string(quote, pieces.append, closer)
            text = "".join(pieces)
            self._output.value(converted(text, expected, self._notation) or as_json(text))

    def _string(self, quote: str, write: Callable[[str], None], closer: str | None) -> Parsing[None]:
        """With a `closer`, a quote is part of the string unless what follows it can follow a value."""
        cursor, output = self._cursor, self._output
        escapes, inner_quotes = len(quote) == 1, 0
        cursor.take(len(quote))
        while char := (yield from cursor.peek()):
            if char == "\\" and escapes:
                write((yield from self._escape()))
            elif char != quote[0] or not (yield from cursor.sees(quote)):
                write(cursor.take_run(any_but(quote[0] + "\\")))
            else:
                closes = not escapes or closer is None or (yield from self._can_follow_value(quote, closer))
                # In JSON, a stray quote is more likely to mean that the string ended long ago.
                wary = not self._notation.is_python and quote == '"'
                if wary and (inner_quotes % 2 if closes else (yield from cursor.peek(1)) == ":"):
                    raise MalformedError
                cursor.take(len(quote))
                if closes:
                    return
                inner_quotes += 1
                output.doubtful = True
                write(quote)
        raise MalformedError

    def _can_follow_value(self, quote: str, closer: str) -> Parsing[bool]:
        cursor = self._cursor
        at = yield from cursor.past_spaces(1)
        char = yield from cursor.peek(at)
        if char and char == closer:
            return (yield from cursor.peek(at + 1)) != quote
        if char == "," and closer:
            at = yield from cursor.past_spaces(at + 1)
            if closer == "]" or (yield from cursor.peek(at)) == closer:
                return True
        elif char == quote and closer == "]":
            return at > 1
        elif char != quote and at == 1:
            return (yield from self._at_end(at))
        if (yield from cursor.peek(at)).isspace() or (yield from cursor.sees("// ", at)):
            return True
        return (yield from self._at_end(at)) or (yield from self._key_ahead(at, closer, bare=char == ","))

    def _key_ahead(self, at: int, closer: str, bare: bool) -> Parsing[bool]:
        cursor = self._cursor
        if (quote := (yield from cursor.peek(at))) in ('"', "'"):
            at += 1 + len((yield from cursor.run(any_but(quote + "\\"), at + 1)))
            if (yield from cursor.peek(at)) != quote:  # too long or too intricate to follow
                return bare
            at += 1
        elif bare and (word := (yield from cursor.run(_IDENTIFIER, at))):
            at += len(word)
        else:
            return False
        after = yield from cursor.peek((yield from cursor.past_spaces(at)))
        return after in ("=" if closer == ")" else ":", "") or after.isspace()

    def _escape(self) -> Parsing[str]:
        """Read an escape. One that means nothing, as in a Windows path or a regular expression, is kept as it is."""
        cursor = self._cursor
        letter = yield from cursor.peek(1)
        if letter in _ESCAPES:
            cursor.take(2)
            return _ESCAPES[letter]
        if (code := (yield from self._code())) is None:
            return cursor.take(1)
        cursor.take(2 + _CODE_DIGITS[letter])
        if 0xD800 <= code < 0xDC00 and (yield from cursor.sees("\\u")):
            low = yield from self._code()
            if low is not None and 0xDC00 <= low < 0xE000:
                cursor.take(6)
                code = 0x10000 + (code - 0xD800 << 10) + low - 0xDC00
        return "\N{REPLACEMENT CHARACTER}" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)

    def _code(self) -> Parsing[int | None]:
        count = _CODE_DIGITS.get((yield from self._cursor.peek(1)), 0)
        digits = (yield from self._cursor.run(_HEX, 2))[:count] if count else ""
        return int(digits, 16) if count and len(digits) == count else None

    def _quote(self) -> Parsing[str]:
        for quote in self._quotes:
            if (yield from self._cursor.sees(quote)):
                return quote
        return ""

    def _at_end(self, at: int) -> Parsing[bool]:
        return not (yield from self._cursor.peek(at)) or bool((yield from self._cursor.match_any(self._ends, at)))

    def _skip_blanks(self) -> Parsing[str]:
        """Take white space and comments, and return the character after them."""
        cursor = self._cursor
        while (char := (yield from cursor.skip_spaces())) == "/" and (yield from cursor.sees("// ")):
            while (yield from cursor.peek()) not in ("\n", ""):
                cursor.take_run(any_but("\n"))
        return char


def converted(text: str, expected: Expected, notation: Notation) -> str | None:
    """The JSON for a text that spells a value of an expected type other than a string, or else None."""
    text = text.strip()
    if text.startswith(("{", "[")):
        if not expected.allows("object" if text[0] == "{" else "array") or not text.endswith(("}", "]")):
            return None
        cursor, output = Cursor(text), JsonOutput()
        try:
            finish(LiteralReader(cursor, output, notation).container(expected))
        except MalformedError:
            return None
        return None if finish(cursor.peek()) else output.drain()
    if constant := _CONSTANTS.get(text.lower()):
        wanted = "null" if constant == "null" else "boolean"
        # Where it may be a string, the word "none" is one.
        spelt = text in ("null", "None", constant, constant.title()) or not expected.allows("string")
        return constant if expected.allows(wanted) and spelt else None
    number = _number(text) if not expected.allows("string") or _JSON_NUMBER.fullmatch(text) else None
    if number is None or expected.allows("number"):
        return number
    if "integer" in expected.types and float(number).is_integer():
        return number if number.lstrip("-").isdigit() else str(int(float(number)))
    return {"0": "false", "1": "true"}.get(number) if expected.types == {"boolean"} else None


def _number(text: str) -> str | None:
    if len(text) > LOOKAHEAD or not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        return None
    if _JSON_NUMBER.fullmatch(text):
        return text
    return str(int(text)) if text.lstrip("+-").isdigit() else repr(float(text))
