"""Collects rules in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping

from foredraft.chat.calls.formats import WORD
from foredraft.chat.markers import any_of
from foredraft.errors import RequestError

MAX_GRAMMAR_CHARS = 250_000

ANY_TEXT, SOME_TEXT = "/(?s:.*)/", "/(?s:.+)/"
WORD_REGEX = "[A-Za-z0-9_.-]{1,64}"

# The lexer is greedy and never goes back, so one long literal would shut out another that starts alike. Short ones
# cannot, and these are also the lexemes of a JSON answer.
_LEXEME = re.compile(r'"[\w.-]+"|[,:] |\w+|.', re.DOTALL)


class Lark:
    """`special` gives the ids of the special tokens that the format uses. No literal or expression matches those."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self.rules: dict[str, str] = {}
        self.special = special
        self._tokens = any_of(special)
        self._names: dict[tuple[str, str], str] = {}
        self._chars = 0

    def reserve(self) -> str:
        """The name of a rule that will be defined later, as one that refers to itself must be."""
        self.rules[name := f"calls_{len(self.rules)}"] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self.rules[name] = body.strip() or '""'
        self._chars += len(name) + len(body)
        check_size(self._chars)
        return name

    def rule(self, *alternatives: str) -> str:
        return self._named("calls", " | ".join(dict.fromkeys(each.strip() or '""' for each in alternatives)))

    def terminal(self, body: str) -> str:
        return self._named("CALLS", body)

    def lazy(self, body: str) -> str:
        """A lexeme that ends at its first match, and then wins over any that could go on."""
        name = self._names.setdefault(("lazy", body), f"calls_{len(self.rules)}")
        self.define(f"{name}[lazy]", body)
        return name

    def text(self, pattern: str) -> str:
        """The expression for a format's pattern, in which only words are left to fill."""
        items = []
        for index, part in enumerate(self.split(pattern)):
            if index % 2:
                items.append(f"<[{self.special[part]}]>")
            else:
                items += [f"/{WORD_REGEX}/" if each == WORD else quoted(each) for each in _LEXEME.findall(part)]
        return " ".join(items)

    def split(self, pattern: str) -> list[str]:
        """A pattern as text and special tokens by turns."""
        return self._tokens.split(pattern)

    def _named(self, prefix: str, body: str) -> str:
        name = self._names.setdefault((prefix, body), f"{prefix}_{len(self.rules)}")
        return name if name in self.rules else self.define(name, body)


def check_size(chars: int) -> None:
    if chars > MAX_GRAMMAR_CHARS:
        raise RequestError(f"the tools' schemas have over {MAX_GRAMMAR_CHARS} characters; offer fewer", option="tools")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def escaped(text: str) -> str:
    """The regular expression that matches just this text."""
    return "".join(char if char.isalnum() or not char.isascii() else f"\\x{ord(char):02x}" for char in text)


def any_token(ids: Iterable[int]) -> str | None:
    ranges: list[list[int]] = []
    for token in sorted(ids):
        if ranges and ranges[-1][1] >= token - 1:
            ranges[-1][1] = token
        else:
            ranges.append([token, token])
    return f"<[{','.join(f'{first}-{last}' for first, last in ranges)}]>" if ranges else None
