"""Lark rules for a reply that calls tools with valid arguments, in the model's own format."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence

from foredraft.chat.calls.argument_rules import ArgumentRules
from foredraft.chat.calls.cases import UnenforceableError
from foredraft.chat.calls.formats import HERMES_OPEN, NAME, TAG, WORD, CallFormat, Envelope, Json
from foredraft.chat.calls.free_text import free_text
from foredraft.chat.calls.lark import SOME_TEXT, Lark, any_token, check_size, escaped, quoted
from foredraft.chat.calls.schemas import parameters_of
from foredraft.errors import RequestError

_ENTRY = "calls_reply"


def call_rules(
    call_format: CallFormat,
    tools: Sequence[Json],
    special: Mapping[str, int],
    *,
    required: bool,
    parallel: bool,
    answer: str | None = None,
    enforceable: Callable[[Json], str] = json.dumps,
) -> dict[str, str] | None:
    """Rules by name, of which `calls_reply` is the reply after any thought. None if there is nothing to enforce.

    The reply is calls if they are `required`, or calls or the Lark expression `answer` if that is given. Otherwise it
    is free text, in which a call to a strict tool has valid arguments. `special` has the id of every special token.
    `enforceable` checks a schema's size, and gives its JSON text in the simplest terms.
    """
    functions = [tool["function"] for tool in tools]
    free = not required and answer is None
    if not functions or (free and not any(function.get("strict") for function in functions)):
        return None
    builder = _Builder(call_format, special, parallel, enforceable)
    if free:
        reply = (
            builder.text_with_envelopes(functions, call_format.envelope)
            if call_format.envelope
            else builder.text(functions)
        )
    elif required:
        reply = builder.calls(functions)
    else:
        reply = f"{builder.calls(functions)} | {builder.lark.text(call_format.answer_opening.lstrip())} {answer}"
    builder.lark.define(_ENTRY, reply)
    return builder.lark.rules


class _Builder:
    def __init__(
        self, call_format: CallFormat, special: Mapping[str, int], parallel: bool, enforceable: Callable[[Json], str]
    ) -> None:
        self._format = call_format
        self._special = special
        self._parallel = parallel
        self._enforceable = enforceable
        self._schema_chars = 0
        self.lark = Lark({text: token for text, token in special.items() if call_format.uses(text)})

    def calls(self, functions: Sequence[Json]) -> str:
        bodies = {function["name"]: self._body(function, enforced=True) for function in functions}
        call = self._any_call(bodies)
        return f"{self.lark.rule(*map(self._opening, self._format.openings))} {call} {self._ending(call)}"

    def text_with_envelopes(self, functions: Sequence[Json], envelope: Envelope) -> str:
        """Free text, in which a strict tool's name and then the key of its arguments are followed by valid ones."""
        lark = self.lark
        name_keys, argument_keys = (
            f"name|{escaped(envelope.name)}",
            f"arguments|parameters|{escaped(envelope.arguments)}",
        )
        calls = []
        for function in functions:
            if function.get("strict"):
                head = lark.lazy(rf'/\s*"{escaped(function["name"])}"\s*,\s*"(?:{argument_keys})"\s*:/')
                calls.append(f'{head} " "? {self._arguments(function, enforced=True)}')
        text, name_key = lark.terminal(SOME_TEXT), rf'"(?:{name_keys})"\s*:'
        pieces = [f"{lark.lazy(f'/(?s:.*){name_key}/')} {lark.rule(*calls)}?"]
        # Arguments cannot be checked before their tool is known, so after a marker they may not come first.
        start = self._format.openings[0] + self._format.heads[0]
        markers = dict.fromkeys([*TAG.findall(start)[-1:], HERMES_OPEN] if NAME in start else [])
        other_keys = "|".join(map(escaped, ("type", "id", *envelope.others)))
        name, other = lark.lazy(rf"/\s*{name_key}/"), lark.lazy(rf'/\s*"(?:{other_keys})"/')
        first_key, brace = lark.rule(f"{name} {lark.rule(*calls)}?", other), r"\s*\[?\s*\{"
        for marker in markers:
            pieces.append(f"{lark.lazy(f'/(?s:.*){escaped(marker)}{brace}/')} {first_key}")
            if marker in lark.special:
                pieces.append(f"{text}? {lark.text(marker)} ({lark.lazy(f'/{brace}/')} {first_key})?")
        # llguidance follows only one of two lexemes that have a token in common.
        if tokens := any_token(token for spelling, token in self._special.items() if spelling not in markers):
            pieces.append(f"{text}? {tokens}")
        return f"{lark.rule(*pieces)}* {text}?"

    def text(self, functions: Sequence[Json]) -> str:
        """Free text, until an opening and an offered tool's name turn the rest of the reply into calls."""
        lark = self.lark
        bodies = {each["name"]: self._body(each, enforced=bool(each.get("strict"))) for each in functions}
        text, before_name = free_text(lark, self._format, list(bodies), self._special)
        start = self._format.heads[0].partition(NAME)[0] + NAME
        calls = [rf"/\s*{escaped(name)}/ {self._after(start, name)} {body}" for name, body in bodies.items()]
        return f"{text} | {before_name} {lark.rule(*calls)} {self._ending(self._any_call(bodies))}"

    def _opening(self, pattern: str) -> str:
        """The white space at its start is optional, as a thought or the prompt may have ended with it."""
        spaces = pattern[: len(pattern) - len(pattern.lstrip())]
        return " ".join([*(f"{quoted(space)}?" for space in spaces), self.lark.text(pattern.lstrip())])

    def _any_call(self, bodies: Mapping[str, str]) -> str:
        quote = '"' if self._format.heads[0].startswith(f'"{NAME}"') else ""
        start = "".join(self._format.heads[0].partition(NAME)[:2]) + quote
        calls = [
            f"{self.lark.text(start.replace(NAME, name))} {self._after(start, name)} {body}"
            for name, body in bodies.items()
        ]
        return self.lark.rule(*calls)

    def _after(self, start: str, name: str) -> str:
        """The rest of a head after its `start`. It is most often the same rule for every tool."""
        rests = (head.removeprefix(start).replace(NAME, name) for head in self._format.heads)
        return self.lark.rule(*map(self.lark.text, rests))

    def _ending(self, call: str) -> str:
        """What follows the first call."""
        separator, closing = self._format.separator, self.lark.text(self._format.closing)
        if separator is None or not self._parallel:
            return closing
        line_break = "" if separator[:1].isspace() or separator[:1] == "," else r'"\n"?'
        return f"({line_break} {self.lark.text(separator)} {call})* {closing}"

    def _body(self, function: Json, enforced: bool) -> str:
        """A call from its arguments on. An id that the template writes after them is optional."""
        tail = self._format.tail.replace(NAME, function["name"])
        tails = [tail, re.sub(rf',\s*"\w+":\s*"{WORD}"', "", tail)]
        return self.lark.rule(f"{self._arguments(function, enforced)} {self.lark.rule(*map(self.lark.text, tails))}")

    def _arguments(self, function: Json, enforced: bool) -> str:
        name = function["name"]
        schema = {"type": "object", **(parameters_of(function) if enforced else {})}
        if schema["type"] != "object":
            raise RequestError(f'the parameters of {name} must have "type": "object"', option="tools")
        try:
            self._schema_chars += len(json.dumps(schema, default=str))
            check_size(self._schema_chars)
            return ArgumentRules(self.lark, self._format, json.loads(self._enforceable(schema))).arguments()
        except UnenforceableError as error:
            cause = f"use {error}, which cannot be enforced in this model's format for calls"
            raise RequestError(f"the parameters of {name} {cause}; simplify them", option="tools") from None
        except RequestError:
            raise
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise RequestError(
                f"the parameters of {name} are not a valid JSON Schema; correct them", option="tools"
            ) from None
