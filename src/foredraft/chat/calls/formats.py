"""How a model writes tool calls, as data.

A reply with two calls reads `opening head ARGUMENTS tail separator head ARGUMENTS tail closing`. Each of those is a
pattern: literal text, with holes for what varies.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

# The holes are noncharacters, which no template writes.
NAME = "\ufde0"
"""The tool's name."""
KEY = "\ufde1"
"""An argument's name."""
WORD = "\ufde2"
"""A word that the parser has no use for, such as the model's own id or number for the call."""

TAG = re.compile(r"<[^<>]+>|\[/?[A-Z][A-Z_ ]*\]")


@dataclass(frozen=True)
class Notation:
    """How values are written. The defaults are JSON's."""

    quote: str = '"'
    """What is on either side of a string. Python's `'` allows `"` too. Within a longer one, nothing is escaped."""
    bare_keys: bool = False
    comma: str = ", "
    colon: str = ": "
    free_spacing: bool = False
    sorted_keys: bool = False
    ascii_only: bool = False
    """Whether other characters are written as escapes."""

    @property
    def is_json(self) -> bool:
        return self.quote == '"' and not self.bare_keys

    @property
    def is_python(self) -> bool:
        return self.quote == "'"


@dataclass(frozen=True)
class Object:
    """Arguments as one value: `{"city": "Oslo"}`."""


@dataclass(frozen=True)
class Keywords:
    """Arguments as in a Python call: `(city="Oslo")`."""


@dataclass(frozen=True)
class Tags:
    """Arguments that each have delimiters of their own: `<parameter=city>Oslo</parameter>`."""

    before_string: str
    before_other: str
    """What comes before a value that is not a string. It differs only if the format says what type a value has."""
    after: str
    separator: str = ""
    quoted: bool = False
    """Whether strings are written in the notation, like other values, and not as they are."""
    guard: tuple[str, str] | None = None
    """What may enclose a string that holds markup, as XML's CDATA does."""
    item: str | None = None
    """If set, objects and arrays are made of tags too, and this is the key of an array's items."""


@dataclass(frozen=True)
class Envelope:
    """The keys of a call that is one JSON object. A model may write them in any order."""

    name: str = "name"
    arguments: str = "arguments"
    others: tuple[str, ...] = ()


@dataclass(frozen=True)
class TemplateTraits:
    """What a chat template does by itself, and what it needs of the messages."""

    lists_tools: bool = False
    tools_in_system: bool = False
    """Whether it reads them as JSON text from the system message's `tools`, as Phi-4-mini's does."""
    refuses_system: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    writes_ids: bool = False
    """Mistral's templates, which do, accept only ids of nine letters and digits."""
    arguments_as_text: bool = False
    needs_thought: bool = False
    """Whether it refuses an assistant's turn that does not have a thought, if only an empty one."""
    one_call_a_turn: bool = False
    content_hides_calls: bool = False
    content_is_thought: bool = False
    """Whether it takes the text beside a call for a thought, and refuses to have both."""


@dataclass(frozen=True)
class CallFormat:
    """Where there are several patterns, the first is the one that the template writes."""

    openings: tuple[str, ...]
    heads: tuple[str, ...]
    arguments: Object | Keywords | Tags = Object()
    tail: str = ""
    separator: str | None = None
    """None if a reply has one call at most."""
    closing: str = ""
    notation: Notation = Notation()
    envelope: Envelope | None = None
    openings_after_text: tuple[str, ...] = ()
    answer_opening: str = ""
    """What comes before an answer in words."""
    ignored: tuple[str, ...] = ()
    """Other text that only divides a reply."""
    turn_end: str = ""
    """What follows `closing`. It is usually the token that stops generation."""
    template: TemplateTraits = TemplateTraits()
    guessed: bool = False
    """Whether nothing shows that the model knows this format."""

    def uses(self, token: str) -> bool:
        """Whether a special token is part of the format, so that the parser must see it spelt out."""
        return bool(token.strip()) and token in self._text

    @cached_property
    def _text(self) -> str:
        texts = [*self.openings, *self.openings_after_text, *self.heads, self.tail, self.separator or "", self.closing]
        texts += [self.answer_opening, *self.ignored, self.notation.quote]
        if isinstance(tags := self.arguments, Tags):
            texts += [tags.before_string, tags.before_other, tags.after, tags.separator, *(tags.guard or ())]
        if self.envelope:
            texts += [HERMES_OPEN, HERMES_CLOSE]
        return "\0".join(texts)


def only_at_start(pattern: str) -> bool:
    """Whether the text before a call is too like prose or data to mean a call in the middle of an answer."""
    return re.match(rf'[\s\["]*(?:\{{|{NAME}|$)', pattern) is not None


HERMES_OPEN, HERMES_CLOSE = "<tool_call>", "</tool_call>"
HERMES = CallFormat(
    openings=(f'{HERMES_OPEN}\n{{"name": ',),
    heads=(f'"{NAME}", "arguments": ',),
    tail=f"}}\n{HERMES_CLOSE}",
    separator=f'\n{HERMES_OPEN}\n{{"name": ',
    envelope=Envelope(),
)
