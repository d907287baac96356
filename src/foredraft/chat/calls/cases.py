"""Takes a JSON Schema apart into simple cases, for notations that llguidance's own JSON grammar cannot write."""

from __future__ import annotations

import re
from itertools import product

from foredraft.chat.calls.formats import Json
from foredraft.chat.calls.schemas import TYPES, pointed_at, type_of

_MAX_STEPS = 20_000
_MAX_DEPTH = 64

_ANNOTATIONS = frozenset(("title", "description", "default", "examples", "$comment", "$defs", "definitions", "$schema"))
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,30}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL}){{0,6}}"
_URI_PART = r"(?:[A-Za-z0-9._~!$&'()*+,;=:@\/?-]|%[0-9A-Fa-f]{2})*"
_FORMATS = {
    "email": rf"[A-Za-z0-9_+-]+(?:\.[A-Za-z0-9_+-]+)*@{_LABEL}\.{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:\/\/(?:{_HOST}(?::[0-9]{{1,5}})?)?(?:[\/?]{_URI_PART})?(?:#{_URI_PART})?",
}
"""The usual forms of each. Dates, times and UUIDs have become patterns by the time that a schema gets here."""
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|.", re.DOTALL)
_IN_LARK = {"/": r"\/", "\n": r"\n", "\r": r"\r", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}


class UnenforceableError(Exception):
    """A schema's keyword, which is the argument, cannot be enforced in this notation."""


class Cases:
    """Splits the schemas of one document. A case has one `type`, and no references or combinators at its top."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._steps = 0

    def of(self, schema: object) -> list[Json]:
        cases = []
        for merged in self._alternatives(schema, 0):
            declared = merged.get("type", list(TYPES))
            names = [declared] if isinstance(declared, str) else declared
            if not isinstance(names, list) or not all(name in TYPES for name in names):
                raise UnenforceableError("type")
            names = [*names, "integer"] if "number" in names else names
            if "const" in merged or "enum" in merged:
                values = [merged["const"]] if "const" in merged else merged["enum"]
                cases += [{"type": type_of(value), "const": value} for value in values if type_of(value) in names]
            else:
                cases += [merged | {"type": name} for name in names if name != "integer" or "number" not in names]
        return cases

    def _alternatives(self, schema: object, depth: int) -> list[Json]:
        if isinstance(schema, bool):
            return [{}] if schema else []
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            raise UnenforceableError("$ref")
        own = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        conditions = [self._alternatives(part, depth + 1) for part in own.pop("allOf", [])]
        if "$ref" in own:
            conditions.append(self._alternatives(pointed_at(own.pop("$ref"), self._root), depth + 1))
        for keyword in ("anyOf", "oneOf"):
            if keyword in own:
                options = [each for part in own.pop(keyword) for each in self._alternatives(part, depth + 1)]
                if keyword == "oneOf" and not _disjoint(options):
                    raise UnenforceableError(keyword)
                conditions.append(options)
        if "pattern" in own:
            own["patterns"] = [own.pop("pattern")]
        alternatives = []
        for parts in product([own], *conditions):
            self._steps += len(parts)
            if self._steps > _MAX_STEPS:
                raise UnenforceableError("anyOf")
            alternatives.append(_merged(parts))
        return alternatives


def string_conditions(case: Json) -> list[str]:
    """Regular expressions for Lark, all of which a string of this case matches whole."""
    conditions = [_whole(pattern) for pattern in case.get("patterns", [])]
    if "minLength" in case or "maxLength" in case:
        conditions.append(
            f"(?s:.{{{int(case.get('minLength', 0))},{int(case['maxLength']) if 'maxLength' in case else ''}}})"
        )
    if "format" in case:
        if case["format"] not in _FORMATS:
            raise UnenforceableError(f"format {case['format']}")
        conditions.append(_FORMATS[case["format"]])
    return conditions


def _merged(parts: tuple[Json, ...]) -> Json:
    """One schema that says all that the parts say."""
    merged: Json = {}
    for part in parts:
        for keyword, value in part.items():
            if merged.setdefault(keyword, value) == value:
                continue
            if keyword in ("required", "patterns"):
                merged[keyword] = [*merged[keyword], *value]
            elif keyword == "properties" and not any("additionalProperties" in each for each in parts):
                both = {key: {"allOf": [merged[keyword][key], value[key]]} for key in value if key in merged[keyword]}
                merged[keyword] = merged[keyword] | value | both
            elif keyword == "type":
                ours, theirs = ([each] if isinstance(each, str) else each for each in (merged[keyword], value))
                merged[keyword] = [name for name in ours if name in theirs]
            else:
                raise UnenforceableError(keyword)
    return merged


def _disjoint(options: list[Json]) -> bool:
    kinds = [repr(option["const"]) if "const" in option else option.get("type") for option in options]
    if all("const" in option for option in options):
        return len(set(kinds)) == len(kinds)
    names = ["number" if kind == "integer" else kind for kind in kinds]
    return all(name in TYPES for name in names) and len(set(names)) == len(names)


def _whole(pattern: str) -> str:
    """JSON Schema searches for a pattern, and Lark matches one whole."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(
                re.sub(r"\\.|.", lambda found: _IN_LARK.get(found[0], found[0]), piece, flags=re.DOTALL)
            )
    padded = []
    for pieces in branches:
        start, end = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = "".join(pieces[start : len(pieces) - end])
        padded.append(f"{'' if start else '(?s:.*)'}(?:{inner}){'' if end else '(?s:.*)'}")
    return "|".join(padded)
