"""Writes calls in a format, for a template that cannot."""

from __future__ import annotations

from collections.abc import Sequence

from foredraft.chat.calls.formats import KEY, NAME, WORD, CallFormat, Json, Keywords, Notation, Tags
from foredraft.chat.calls.output import as_json


def written_calls(functions: Sequence[Json], call_format: CallFormat) -> str:
    """The text of calls, each given as its `name` and `arguments`."""
    calls = []
    for index, function in enumerate(functions):
        head, tail = (
            pattern.replace(NAME, function["name"]).replace(WORD, str(index))
            for pattern in (call_format.heads[0], call_format.tail)
        )
        calls.append(head + _arguments(function["arguments"], call_format) + tail)
    opening, closing = call_format.openings[0].lstrip().replace(WORD, "0"), call_format.closing
    separator = f"{closing}\n{opening}" if call_format.separator is None else call_format.separator.replace(WORD, "0")
    return opening + separator.join(calls) + closing


def literal(value: object, notation: Notation) -> str:
    if isinstance(value, str) and len(notation.quote) > 1:
        return notation.quote + value + notation.quote
    if isinstance(value, list):
        return f"[{notation.comma.join(literal(item, notation) for item in value)}]"
    if isinstance(value, dict):
        keys = [key if notation.bare_keys else literal(key, notation) for key in value]
        members = [
            key + notation.colon + literal(item, notation) for key, item in zip(keys, value.values(), strict=True)
        ]
        return f"{{{notation.comma.join(members)}}}"
    return repr(value) if notation.is_python and not isinstance(value, str) else as_json(value)


def _arguments(arguments: object, call_format: CallFormat) -> str:
    style, notation = call_format.arguments, call_format.notation
    if isinstance(arguments, dict) and isinstance(style, Keywords):
        return f"({notation.comma.join(f'{key}={literal(value, notation)}' for key, value in arguments.items())})"
    if isinstance(arguments, dict) and isinstance(style, Tags):
        return style.separator.join(_tagged(key, value, style, notation) for key, value in arguments.items())
    return literal(arguments, notation)


def _tagged(key: str, value: object, tags: Tags, notation: Notation) -> str:
    before = tags.before_string if isinstance(value, str) else tags.before_other.replace(WORD, "json")
    text = value if isinstance(value, str) and not tags.quoted else literal(value, notation)
    return before.replace(KEY, key) + text + tags.after.replace(KEY, key)
