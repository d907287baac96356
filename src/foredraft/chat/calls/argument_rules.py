"""Lark rules for one tool's arguments, which fit its schema and are written in the model's format.

JSON is left to llguidance. For other notations the structure is spelt out here, and llguidance has only the leaves.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from foredraft.chat.calls.cases import Cases, UnenforceableError, string_conditions
from foredraft.chat.calls.formats import KEY, CallFormat, Json, Keywords, Tags
from foredraft.chat.calls.lark import ANY_TEXT, SOME_TEXT, Lark, escaped, quoted
from foredraft.chat.calls.writing import literal

_UNENFORCEABLE = {
    "object": ("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"),
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "any": ("not", "if", "dependentSchemas", "dependencies", "unevaluatedProperties"),
}
_OF_NUMBERS = ("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_PYTHON_STRING = r"Q(?:[^Q\\]|\\(?s:.)|Q+(?:[^Q\\,)\]}\s<\x00-\x1f]| +[0-9A-Za-z]))*Q+"
"""LFM2's templates escape nothing, so a quote may be part of a string wherever it cannot be the end of one."""


class ArgumentRules:
    def __init__(self, lark: Lark, call_format: CallFormat, schema: Json) -> None:
        self._lark = lark
        self._style = call_format.arguments
        self._notation = call_format.notation
        self._root = _with_sorted_keys(schema) if self._notation.sorted_keys else schema
        self._cases = Cases(self._root)
        self._made: dict[str, str] = {}

    def arguments(self) -> str:
        if isinstance(self._style, Tags):
            cases = self._cases_of(self._root)
            blank = [quoted("\n") for case in cases if not case.get("required")]  # DeepSeek's way to write none
            return self._lark.rule(*map(self._tagged_members, cases), *blank)
        if isinstance(self._style, Keywords):
            cases, comma = self._cases_of(self._root), self._lark.text(self._notation.comma)
            return f'"(" {self._lark.rule(*(self._members(case, self._keyword, comma) for case in cases))} ")"'
        return self._value(self._root)

    def _cases_of(self, schema: object) -> list[Json]:
        cases = self._cases.of(schema)
        if not cases:
            raise UnenforceableError("a schema that no value fits")
        return cases

    def _once(self, key: object, body: Callable[[], str]) -> str:
        """A rule that is made only once, so that a schema may refer to itself."""
        if (text := json.dumps(key)) not in self._made:
            self._made[text] = self._lark.reserve()
            self._lark.define(self._made[text], body())
        return self._made[text]

    # Values in the notation.

    def _value(self, schema: Any) -> str:
        if self._notation.is_json:
            return self._json(schema)
        return self._once(schema, lambda: self._lark.rule(*map(self._case, self._cases_of(schema))))

    def _case(self, case: Json) -> str:
        lark, kind = self._lark, case["type"]
        if kind in ("boolean", "null"):
            values = [case["const"]] if "const" in case else [True, False] if kind == "boolean" else [None]
            return lark.rule(*(quoted(spell(value)) for value in values for spell in (json.dumps, repr)))
        if "const" in case:
            return self._constant(case["const"])
        if self._notation.is_json:
            return self._json(case)
        _check(case)
        comma = lark.text(self._notation.comma)
        if kind == "object":
            return f'"{{" {self._members(case, self._pair, comma)} "}}"'
        if kind == "array":
            return f'"[" {self._items(case, self._value, comma)} "]"'
        if kind == "string":
            return self._string(case)
        return self._json({keyword: case[keyword] for keyword in _OF_NUMBERS if keyword in case})

    def _constant(self, value: object) -> str:
        spellings = [literal(value, self._notation), *([repr(value)] if self._notation.is_python else [])]
        if isinstance(value, str) and len(self._notation.quote) == 1:  # one lexeme, as any other string is
            return self._lark.rule(*map(quoted, spellings))
        return self._lark.rule(*map(self._lark.text, spellings))

    def _string(self, case: Json) -> str:
        lark, quote, conditions = self._lark, self._notation.quote, string_conditions(case)
        if len(quote) > 1:
            return f"{lark.text(quote)} {self._text_until(quote, case)}"
        if not self._notation.is_python:
            return self._json(case)
        if not conditions:
            return lark.rule(*(lark.terminal(f"/{_PYTHON_STRING.replace('Q', each)}/") for each in "'\""))
        body = lark.terminal(" & ".join(f"/{each}/" for each in (*conditions, r"[^'\\]*")))
        return lark.rule(self._json(case), lark.terminal(f'"\'" {body} "\'"'))

    def _pair(self, key: str | None, schema: object) -> str:
        if self._notation.bare_keys:
            name = _ANY_KEY if key is None else self._lark.text(key)
        else:
            name = self._string({"type": "string", "maxLength": 64}) if key is None else self._constant(key)
        return f"{name} {self._lark.text(self._notation.colon)} {self._value(schema)}"

    def _keyword(self, key: str | None, schema: object) -> str:
        value = self._lark.rule(*map(self._case, self._cases_of(schema)))
        return f'{_ANY_KEY if key is None else self._lark.text(key)} "=" {value}'

    def _json(self, schema: Any) -> str:
        """llguidance's own grammar for a part of the tool's schema, which gets all that it may refer to."""
        notation, part = self._notation, dict(schema) if isinstance(schema, dict) else {}
        if patterns := part.pop("patterns", None):
            part["allOf"] = [{"pattern": pattern} for pattern in patterns]
        text = json.dumps(part)
        if schema is not self._root and '"$ref": ' in text:
            whole = json.dumps(self._root)
            if whole.count('"$ref": ') == whole.count('"$ref": "#/$defs/'):
                part["$defs"] = self._root.get("$defs", {})
            else:
                part, root = (json.loads(each.replace('"$ref": "#', '"$ref": "#/$defs/root')) for each in (text, whole))
                part["$defs"] = {"root": root}
        layout: Json = {"whitespace_flexible": False, "item_separator": notation.comma, "key_separator": notation.colon}
        part["x-guidance"] = {"whitespace_flexible": True} if notation.free_spacing else layout
        if notation.ascii_only:
            part["x-guidance"]["json_allow_general_unicode_escapes"] = True
        return self._lark.rule(f"%json {json.dumps(part)}")

    # Values between tags.

    def _tagged_members(self, case: Json) -> str:
        assert isinstance(self._style, Tags)
        return self._members(case, self._tagged, self._lark.text(self._style.separator))

    def _tagged(self, key: str | None, schema: object) -> str:
        return self._once(
            [key, schema], lambda: self._lark.rule(*(self._tagged_case(key, c) for c in self._cases_of(schema)))
        )

    def _tagged_case(self, key: str | None, case: Json) -> str:
        lark, tags, kind = self._lark, self._style, case["type"]
        assert isinstance(tags, Tags)

        def with_key(pattern: str) -> str:
            return (
                lark.text(pattern.replace(KEY, key))
                if key
                else f" {_ANY_KEY} ".join(map(lark.text, pattern.split(KEY)))
            )

        before, after = with_key(tags.before_string if kind == "string" else tags.before_other), with_key(tags.after)
        if kind == "string" and not tags.quoted:
            if "const" in case:
                return f"{before} {lark.text(case['const'])} {after}"
            _check(case)
            # Without a known key, the text ends at the part of the closing tag that comes before it.
            closer, hole, rest = tags.after.replace(KEY, key or KEY).partition(KEY)
            bare = self._text_until(closer, case, tags.guard[0][0] if tags.guard else "")
            if tags.guard:
                bare = lark.rule(bare, f"{quoted(tags.guard[0])} {self._text_until(tags.guard[1] + closer, case)}")
            return f"{before} {bare} {with_key(hole + rest)}"
        if tags.item and kind in ("array", "object") and "const" not in case:
            items = self._items(case, lambda schema: self._tagged(tags.item, schema), "") if kind == "array" else None
            return f"{before} {items or self._tagged_members(case)} {after}"
        return f"{before} {self._case(case)} {after}"

    def _text_until(self, closer: str, case: Json, unless: str = "") -> str:
        """A string that is written as it is, and does not start with the character `unless`, and then its `closer`."""
        lark = self._lark
        plain, *special = lark.split(closer)
        conditions = [f"/{condition}/" for condition in string_conditions(case)]
        # Beside other conditions, such as a length, the complement would take llguidance too long.
        terms = conditions or [ANY_TEXT, f"~/(?s:.*){escaped(closer.strip() or closer)}(?s:.*)/"]
        body = lark.terminal(" & ".join([*terms, *([f"/(?:[^{escaped(unless)}](?s:.*))?/"] if unless else [])]))
        if not plain:
            may_be_empty = not (case.get("minLength") or case.get("patterns") or "format" in case)
            return f"{lark.terminal(f'{body} & {SOME_TEXT}')}{'?' if may_be_empty else ''} {lark.text(closer)}"
        closed = f"{body} {quoted(plain)}"  # in one lexeme, or the string would run on into its closer
        lexeme = lark.lazy(closed) if conditions and not special else lark.terminal(closed)
        return f"{lexeme} {lark.text(closer.removeprefix(plain))}"

    # Objects and arrays, in either.

    def _members(self, case: Json, member: Callable[[str | None, object], str], separator: str) -> str:
        """An object's members, in the schema's order. Others may come only if it names none."""
        _check(case)
        lark, required, others = self._lark, case.get("required", []), case.get("additionalProperties", True)
        properties = case.get("properties", {})
        properties = {key: part for key, part in properties.items() if part is not False}
        properties |= {key: others for key in required if key not in properties}
        if not properties and others is not False:
            one = lark.rule(member(None, others))
            return lark.rule(f"({one} ({separator} {one})*)?")
        first = later = '""'  # the members from here on, if none has come before, and if one has
        for key in reversed(properties):
            one, optional = lark.rule(member(key, properties[key])), key not in required
            first = lark.rule(f"{one} {later}", *([first] if optional else []))
            later = lark.rule(f"({separator} {one}){'?' if optional else ''} {later}")
        return first

    def _items(self, case: Json, item: Callable[[Any], str], separator: str) -> str:
        _check(case)
        prefix: Sequence[object] = case.get("prefixItems", [])
        others, least, most = case.get("items", True), int(case.get("minItems", 0)), case.get("maxItems")
        most = len(prefix) if others is False else most
        if most == 0:
            return '""'
        leading = [item(schema) for schema in (prefix or [others])[:most]]
        body = f" {separator} ".join(leading)
        if most is None or most > len(leading):
            counts = f"{max(least - len(leading), 0)},{'' if most is None else int(most) - len(leading)}"
            body += f" ({separator} {item(others)}){{{counts}}}"
        return self._lark.rule(body, *([""] if least == 0 else []))


def _check(case: Json) -> None:
    for keyword in (*_UNENFORCEABLE.get(case["type"], ()), *_UNENFORCEABLE["any"]):
        if case.get(keyword) not in (None, False):
            raise UnenforceableError(keyword)


def _with_sorted_keys(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_sorted_keys(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: _with_sorted_keys(part) for key, part in schema.items()}
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {key: properties[key] for key in sorted(properties, key=str.lower)}
    return schema
