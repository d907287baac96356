"""Checking a JSON Schema's form and size, before llguidance reads what it means.

llguidance compiles by recursion, so a schema that is deep enough, if only through references, would crash the process.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from foredraft.errors import RequestError, one_line, shown
from foredraft.grammar.rewriting import rewritten

MAX_SCHEMA_CHARS = 100_000
MAX_SCHEMA_DEPTH = 64
MAX_REFERENCE_DEPTH = 1000
"""The depths at which all the different `$ref`s stand, added up. No chain of references is deeper than that."""
MAX_PROPERTIES = 1000
MAX_REGEX_CHARS = 10_000
"""Compiling takes time by the square of an object's properties, and can by the square of a pattern's length."""

_TOO_LARGE = f"the JSON Schema has more than {MAX_SCHEMA_CHARS} characters; shorten it"
_TOO_DEEP = f"the JSON Schema is nested more than {MAX_SCHEMA_DEPTH} deep; flatten it"
_EMBEDDED = re.compile(r"%json\s*(?=\{)")


def enforceable_schema(schema: object) -> str:
    """The JSON text that llguidance gets for a schema."""
    return rewritten(schema_text(schema))


def schema_text(schema: object) -> str:
    """The JSON text of a schema that is within the limits. It may be a mapping, text or a pydantic class."""
    if isinstance(schema, str):
        schema = _parsed(schema)
    elif isinstance(schema, type) and callable(describe := getattr(schema, "model_json_schema", None)):
        try:
            schema = describe()
        except Exception as error:  # pydantic is not a dependency, so its errors have no name here
            raise RequestError(f"pydantic cannot write a JSON Schema for this class ({one_line(error)})") from error
    if not isinstance(schema, Mapping):
        raise RequestError(
            f"json_schema is {shown(schema)}; it must be a dictionary, its JSON text or a pydantic class"
        )
    _check_limits(schema)
    try:
        text = json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=_as_dict)
    except (TypeError, ValueError) as error:
        raise RequestError(f"json_schema must be JSON data ({one_line(error)})") from None
    if len(text) > MAX_SCHEMA_CHARS:
        raise RequestError(_TOO_LARGE)
    return text


def with_enforceable_schemas(lark: str) -> str:
    """A Lark grammar, with each `%json` checked and rewritten as by `enforceable_schema`."""
    pieces, copied, position = [], 0, 0
    while found := _EMBEDDED.search(lark, position):
        try:
            schema, position = json.JSONDecoder().raw_decode(lark, found.end())
        except RecursionError:
            raise RequestError(_TOO_DEEP) from None
        except ValueError:  # it is part of a literal, or llguidance will refuse it
            position = found.end()
        else:
            pieces += [lark[copied : found.end()], enforceable_schema(schema)]
            copied = position
    return "".join(pieces) + lark[copied:]


def check_regex_length(name: str, regex: str) -> None:
    if len(regex) > MAX_REGEX_CHARS:
        raise RequestError(f"{name} has {len(regex)} characters; give at most {MAX_REGEX_CHARS}")


def _parsed(text: str) -> object:
    if len(text) > MAX_SCHEMA_CHARS:
        raise RequestError(_TOO_LARGE)
    try:
        return json.loads(text)
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    except ValueError as error:
        raise RequestError(f"json_schema is not valid JSON ({one_line(error)}); correct it") from None


def _check_limits(schema: Mapping[Any, Any]) -> None:
    references: dict[tuple[int, str], int] = {}
    for part, depth, base in _mappings(schema):
        if isinstance(reference := part.get("$ref"), str):
            references[base, reference] = max(depth, references.get((base, reference), 0))
        if isinstance(properties := part.get("properties"), Mapping) and len(properties) > MAX_PROPERTIES:
            raise RequestError(f"the JSON Schema has an object with over {MAX_PROPERTIES} properties; split it")
        for pattern in _patterns(part):
            if isinstance(pattern, str):
                check_regex_length("a pattern in the JSON Schema", pattern)
    if sum(references.values()) > MAX_REFERENCE_DEPTH:
        raise RequestError(f"the JSON Schema's references could nest more than {MAX_REFERENCE_DEPTH} deep; use fewer")


def _patterns(part: Mapping[Any, Any]) -> Iterator[object]:
    yield part.get("pattern")
    if isinstance(keys := part.get("patternProperties"), Mapping):
        yield from keys
    if isinstance(layout := part.get("x-guidance"), Mapping):  # its separators and white space are patterns too
        yield from layout.values()


def _mappings(schema: Mapping[Any, Any]) -> Iterator[tuple[Mapping[Any, Any], int, int]]:
    """Each mapping, its depth, and a number for the base that its references are relative to.

    Gives up early, as a dictionary can hold itself, or one part a vast number of times.
    """
    unseen: list[tuple[object, int, int]] = [(schema, 1, 0)]
    least_chars = 0
    while unseen:
        value, depth, base = unseen.pop()
        if not isinstance(value, str | Mapping | list | tuple):
            continue
        if (least_chars := least_chars + len(value)) > MAX_SCHEMA_CHARS:
            raise RequestError(_TOO_LARGE)
        if isinstance(value, str):
            continue
        if depth > MAX_SCHEMA_DEPTH:
            raise RequestError(_TOO_DEEP)
        if isinstance(value, Mapping):
            if isinstance(value.get("$id"), str) or isinstance(value.get("id"), str):
                base = least_chars
            yield value, depth, base
        unseen += [(child, depth + 1, base) for child in (value.values() if isinstance(value, Mapping) else value)]


def _as_dict(value: object) -> dict[object, object]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"found {type(value).__name__}")
