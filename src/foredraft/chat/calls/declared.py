"""Reads the call format that a checkpoint declares in the `response_template` of its tokenizer's config.

transformers matches that template's regular expressions against the reply. Here each is turned into the plain patterns
that it stands for, so that the format can also be streamed and enforced, and a checkpoint's expression is never run.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, product
from typing import Any

from foredraft.chat.calls.formats import KEY, NAME, WORD, CallFormat, Envelope, Json, Keywords, Notation, Tags

_VALUE = "\ufde3"
_MOST_ALTERNATIVES = 8
_LONGEST_EXPRESSION = 2000
_PIECE = re.compile(
    r"\(\?P?<\w+>|\(\?<?[:=!]|\(\?[a-z]+[:)]|\[\^?\]?(?:\\.|[^\]\\])*\]|\\.|(?:[*+?]|\{\d*,?\d*\})[?+]?|.", re.DOTALL
)
_QUANTIFIER = re.compile(r"[*+?]|\{\d*,?\d*\}")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "s": " ", **dict.fromkeys("wdSWD", WORD), **dict.fromkeys("AZbB", "")}


def declared_format(response_template: Any) -> CallFormat | None:
    """None if there is no such template, or it has no calls, or they are declared in a way that this cannot follow."""
    try:
        return _format(response_template["fields"]["tool_calls"]) if response_template.get("version", 1) == 1 else None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return None


def _format(field: Json) -> CallFormat | None:
    function = field.get("transform", {"function": "{content}"})
    function = (function[0] if isinstance(function, list) else function)["function"]
    name, arguments = (
        ("{name}", "{arguments}") if isinstance(function, str) else (function["name"], function["arguments"])
    )
    name, arguments = (re.findall(r"\w+", placeholder)[-1] for placeholder in (name, arguments))
    starts, close = _anchors(field, "open", {name: NAME}), next(iter(_anchors(field, "close", {})), "")
    content, options = field.get("content", "text"), field.get("content_args", {})
    listed = bool(field.get("transform_each"))

    if NAME in starts[0]:
        openings, heads = zip(
            *((opening, NAME + rest) for opening, _, rest in (s.partition(NAME) for s in starts)), strict=True
        )
        found = CallFormat(tuple(dict.fromkeys(openings)), tuple(dict.fromkeys(heads)), tail=close)
        found = replace(found, separator=openings[0] if field.get("repeats") else None)
        if content == "json":
            return replace(found, notation=_notation(options))
        return replace(found, arguments=tags) if (tags := _tags(content, options)) else None
    if content == "python-call-list":
        openings = tuple(f"{start}[" for start in starts)
        return CallFormat(openings, (NAME,), Keywords(), "", ", ", f"]{close}", Notation(quote="'"))
    if content != "json":
        return None
    key = f'{{"{name}": '
    openings = tuple(f"{start}{'[' if listed else ''}{key}" for start in starts)
    found = CallFormat(openings, (f'"{NAME}", "{arguments}": ',), envelope=Envelope(name, arguments))
    if listed:
        return replace(found, tail="}", separator=f", {key}", closing=f"]{close}", notation=_notation(options))
    separator = openings[0] if field.get("repeats") else None
    return replace(found, tail=f"}}{close}", separator=separator, notation=_notation(options))


def _notation(options: Json) -> Notation:
    delimiters = [opening for opening, closing in options.get("string_delims", []) if opening and opening == closing]
    if delimiters or options.get("unquoted_keys"):
        return Notation(str(next(iter(delimiters), '"')), bool(options.get("unquoted_keys")), comma=",", colon=":")
    return Notation()


def _tags(content: str, options: Json) -> Tags | None:
    parser = options.get("value_parser") or {}
    quoted = parser.get("name") == "json" and not parser.get("args", {}).get("allow_non_json")
    if content == "kv-lines":
        before = f"{KEY}{options.get('kv_sep', ':')} "
        return Tags(before, before, str(options.get("line_sep", "\n")), quoted=quoted)
    if content != "xml-inline":
        return None
    expression = options["tag_pattern"]
    # `\s*` beside the value strips it. The template that goes with such an expression has a line break there.
    expression = re.sub(r"\\s\*(?=\(\?P<value>)|(?<=\?\))\\s\*", r"\\n", expression).replace("(?P=key)", KEY)
    holes = {"key": KEY, "value": _VALUE}
    before, after = _patterns(expression, holes)[0].split(_VALUE)
    if KEY not in before or not after:
        return None
    if by := options.get("value_parser_by"):
        marks = {choice.get("name", "text") == "text": mark for mark, choice in by["parsers"].items()}
        string, other = (
            _patterns(expression, holes | {by["group"]: marks.get(is_text, WORD)})[0].partition(_VALUE)[0]
            for is_text in (True, False)
        )
        return Tags(string, other, after) if True in marks else Tags(before, before, after)
    return Tags(before, before, after, quoted=quoted)


def _anchors(field: Json, name: str, holes: Mapping[str, str]) -> list[str]:
    if f"{name}_pattern" in field:
        return _patterns(field[f"{name}_pattern"], holes)
    literals = field.get(name, [])
    return [literals] if isinstance(literals, str) else [str(literal) for literal in literals]


def _patterns(expression: str, holes: Mapping[str, str]) -> list[str]:
    """Patterns for what a regular expression matches. `holes` stand in for its named groups."""
    if len(expression) > _LONGEST_EXPRESSION:
        raise ValueError("the expression is too long")
    return _alternatives(iter(_PIECE.findall(expression)), holes)


def _alternatives(pieces: Iterator[str], holes: Mapping[str, str]) -> list[str]:
    """Read up to the end of the group."""
    branches: list[list[list[str]]] = [[]]
    for piece in pieces:
        sequence = branches[-1]
        if piece == ")":
            break
        if piece == "|":
            branches.append([])
        elif _QUANTIFIER.match(piece):
            if piece.startswith(("*", "?", "{0", "{,")) and sequence[-1] != [WORD]:
                sequence[-1] = [""] if sequence[-1] == [" "] else [*sequence[-1], ""]
        elif piece.startswith("(") and not piece.endswith(")"):
            inner = _alternatives(pieces, holes)
            group = re.fullmatch(r"\(\?P?<(\w+)>", piece)
            sequence.append([holes.get(group[1], WORD)] if group else [""] if piece[-1] in "=!" else inner)
        else:
            sequence.append([_text_of(piece)])
    texts = ("".join(choice) for sequence in branches for choice in islice(product(*sequence), _MOST_ALTERNATIVES))
    return list(dict.fromkeys(texts))[:_MOST_ALTERNATIVES]


def _text_of(piece: str) -> str:
    if piece.startswith("\\"):
        return _ESCAPES.get(piece[1], piece[1])
    if piece in ("^", "$") or piece.startswith("(?"):
        return ""
    if piece.startswith("["):
        return " " if re.fullmatch(r"\[(?: |\\[sntr])+\]", piece) else WORD
    return WORD if piece == "." else piece
