"""Rewrites a string's `format` and `pattern` as patterns that llguidance can enforce."""

from __future__ import annotations

import re
from typing import Any

_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
"""The multiples of four from 04 to 96."""
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_MINUTE})"
_UUID = "H{8}-H{4}-%sH{3}-%sH{3}-H{12}".replace("H", "[0-9a-fA-F]")
_BASE64 = "(?:#{4})*(?:#[AQgw]==|#{2}[AEIMQUYcgkosw048]=)?".replace("#", "[A-Za-z0-9+/]")

_FORMATS = {
    # llguidance's own allow 29 February in any year, a 61st second, and a small t and z, which many parsers reject.
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": _UUID % ("[0-9a-fA-F]", "[0-9a-fA-F]"),
    # pydantic's.
    **{f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)},
    "base64": _BASE64,
    "base64url": _BASE64.replace("+/", "_-"),
    "fraction": "-?[0-9]+(?:/0*[1-9][0-9]*)?",
}
_FREE_TEXT = ("binary", "password", "path", "file-path", "directory-path")
_STANDARD_FORMATS = (
    *("date", "time", "date-time", "duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6"),
    *("uri", "uri-reference", "iri", "iri-reference", "uuid", "uri-template", "regex"),
    *("json-pointer", "relative-json-pointer"),
)

_NEGATIVE_LOOKAHEADS = {
    r"(?!\.)": r"^(?:[^.](?s:.*))?$",
    r"(?!.*\.\.)": r"^(?:\.?[^.\n])*\.?(?:\n(?s:.*))?$",
    r"(?!^[-+.]*$)": r"[^-+.]",
}
"""llguidance has no complement, so those in zod's e-mail address and pydantic's Decimal are written out."""
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|.", re.DOTALL)
"""An escape, a character class or one character. An unclosed class takes the rest, so nothing is scanned twice."""


def rewrite_string(schema: dict[str, Any]) -> None:
    """Change the schema, in place, to one that allows the same strings."""
    pattern, name = schema.get("pattern"), schema.get("format")
    patterns = _conjuncts(schema.pop("pattern")) if isinstance(pattern, str) else []
    if isinstance(name, str):
        # zod names many formats of its own, and always gives the patterns that it checks them by.
        spelt_out = name not in _STANDARD_FORMATS and not name.startswith("uuid") and _has_pattern(schema, patterns)
        if spelt_out or name in _FREE_TEXT:
            del schema["format"]
        elif name in _FORMATS:
            patterns.append(f"^{_FORMATS[schema.pop('format')]}$")
        elif name == "ipvanyaddress":
            del schema["format"]
            require(schema, {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
    if schema.get("contentEncoding") == "base64" and not patterns:
        patterns.append(f"^{_BASE64}$")
    if patterns:
        schema["pattern"] = patterns.pop()
    for other in patterns:
        require(schema, {"pattern": other})


def require(schema: dict[str, Any], condition: object) -> None:
    """Add a condition to the schema's `allOf`."""
    if isinstance(conditions := schema.get("allOf", []), list):  # anything else is for llguidance to refuse
        schema["allOf"] = [*conditions, condition]


def _has_pattern(schema: dict[str, Any], patterns: list[str]) -> bool:
    parts = schema.get("allOf")
    return bool(patterns) or (isinstance(parts, list) and any(isinstance(p, dict) and "pattern" in p for p in parts))


def _conjuncts(pattern: str) -> list[str]:
    """Patterns that all match just where this one does. Each look-ahead that follows a leading `^` becomes one."""
    if not pattern.startswith(("^(?=", "^(?!")):
        return [pattern]
    conjuncts, depth, rest = [], 0, 1
    for piece in _PIECE.finditer(pattern):
        depth += (piece[0] == "(") - (piece[0] == ")")
        if depth == 0 and piece[0] == "|":  # the look-aheads hold for only one of the alternatives
            return [pattern]
        if depth == 0 and piece[0] == ")" and pattern.startswith(("(?=", "(?!"), rest):
            group, rest = pattern[rest : piece.end()], piece.end()
            positive = f"^(?:{group[3:]}" if group.startswith("(?=") else None
            conjuncts.append(positive or _NEGATIVE_LOOKAHEADS.get(group, f"^{group}"))
    return [pattern] if pattern.startswith(("*", "+", "?", "{"), rest) else [*conjuncts, f"^{pattern[rest:]}"]
