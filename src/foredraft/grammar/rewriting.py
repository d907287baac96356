"""Rewrites the parts of a JSON Schema that llguidance lacks, where other keywords can say the same.

No rewrite lets an invalid value through. What cannot be rewritten is left as it is, for llguidance to refuse by name.
"""

from __future__ import annotations

import json
import math
from contextlib import suppress
from itertools import combinations, permutations
from typing import Any, TypeAlias
from urllib.parse import unquote

from foredraft.grammar.strings import require, rewrite_string

MAX_UNIQUE_ARRAYS = 1000
"""`uniqueItems` is enforced by listing every array that it allows. Five values give 326, and six 1,957."""
_MAX_WORK = 1_000_000
"""In characters added to the schema, or steps that cost about as much."""

_HOLD_ONE = ("items", "additionalItems", "additionalProperties", "propertyNames")
_HOLD_A_LIST = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
_HOLD_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = frozenset(("title", "description", "default", "examples", "$comment", "readOnly", "writeOnly"))

Schema: TypeAlias = dict[str, Any]


class _NotRewritableError(Exception):
    """A keyword is used in a way that no other keywords can express, or at too great a length."""


def rewritten(text: str) -> str:
    """The JSON text of a schema, with as much as possible in terms that llguidance implements."""
    return json.dumps(_Rewriter(json.loads(text)).run(), ensure_ascii=False, separators=(",", ":"))


class _Rewriter:
    """Changes one schema in place."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._targets: dict[str, Any] = {}
        """What each local reference points to."""
        self._added: Schema = {}
        """New entries for `$defs`."""
        self._work = 0
        self._parts = self._subschemas()
        ids = ("$id", "id") if "draft-04" in str(root.get("$schema")) else ("$id",)
        self._one_base = not any(key in part for part in self._parts[1:] for key in ids)
        """Whether every reference starts from the root."""

    def run(self) -> Schema:
        for part in self._parts:
            rewrite_string(part)
            part.pop("deprecated", None)  # beside a recursive `$ref`, llguidance takes it for a condition
            if part.get("not") in ({}, True):
                del part["not"]
                require(part, False)
        if self._one_base and isinstance(self._root.get("$defs", {}), dict):
            self._rewrite_structures()
        return self._root

    def _rewrite_structures(self) -> None:
        rewrites = {"uniqueItems": self._unique_items, "propertyNames": self._property_names, "oneOf": self._one_of}
        for keyword, rewrite in rewrites.items():
            for part in self._parts:
                if keyword in part:
                    # A part of the wrong shape is left alone too, as llguidance says better what is wrong with it.
                    with suppress(_NotRewritableError, RecursionError, AttributeError, TypeError):
                        rewrite(part)
        moved: dict[str, str] = {}
        for part in self._parts:  # a rewrite may have renamed a keyword on the path of a reference
            reference = part.get("$ref")
            if isinstance(reference, str) and reference in self._targets:
                target = self._targets[reference]
                if self._pointed_at(reference) is not target:
                    part["$ref"] = moved[reference] = moved.get(reference) or self._define(target)["$ref"]
        if self._added:
            self._root["$defs"] = self._root.get("$defs", {}) | self._added

    def _subschemas(self) -> list[Schema]:
        """The root, and then every other schema that is inside it or referred to."""
        found: dict[int, Schema] = {}
        unseen: list[Any] = [self._root]
        while unseen:
            if not isinstance(part := unseen.pop(), dict) or id(part) in found:
                continue
            found[id(part)] = part
            for keyword, value in part.items():
                if keyword in _HOLD_A_LIST and isinstance(value, list):
                    unseen += value
                elif keyword in _HOLD_BY_NAME and isinstance(value, dict):
                    unseen += value.values()
                elif keyword in _HOLD_ONE:
                    unseen.append(value)
                elif keyword == "$ref" and isinstance(value, str) and (target := self._pointed_at(value)) is not None:
                    unseen.append(self._targets.setdefault(value, target))
        return list(found.values())

    def _pointed_at(self, reference: str) -> Any:
        """The value at a JSON Pointer within this document, or None."""
        start, *steps = unquote(reference).split("/")
        value: Any = self._root
        try:
            for step in steps:
                value = value[int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return value if start == "#" else None

    def _resolved(self, schema: Any) -> Schema:
        """The schema itself, or what it refers to if it is only a reference."""
        while isinstance(schema, dict) and "$ref" in schema and all(k == "$ref" or k in _ANNOTATIONS for k in schema):
            self._spend(20)
            schema = self._targets.get(schema["$ref"])
        if not isinstance(schema, dict):
            raise _NotRewritableError
        self._spend(len(schema))
        return schema

    def _define(self, schema: Any) -> Schema:
        """Add a schema to `$defs`, and return a reference to it."""
        name = f"_{len(self._added)}"
        while name in self._root.get("$defs", {}):
            name += "_"
        self._added[name] = self._targets[f"#/$defs/{name}"] = schema
        return {"$ref": f"#/$defs/{name}"}

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise _NotRewritableError

    def _values(self, schema: Any) -> list[Any]:
        """Distinct plain values, among which are all that a schema allows."""
        schema = self._resolved(schema)
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values is None and schema.get("type") == "boolean":
            values = [False, True]
        if not isinstance(values, list) or any(isinstance(value, list | dict) for value in values):
            raise _NotRewritableError
        self._spend(len(json.dumps(values)))
        return list({_identity(value): value for value in values}.values())

    def _unique_items(self, schema: Schema) -> None:
        if schema["uniqueItems"] is not False and schema.get("maxItems") not in (0, 1):
            if schema.get("type") != "array" or "prefixItems" in schema:
                raise _NotRewritableError
            values = self._values(schema.get("items"))
            sizes, count = range(min(schema.get("maxItems", len(values)), len(values)) + 1), 0
            for size in sizes:
                if (count := count + math.perm(len(values), size)) > MAX_UNIQUE_ARRAYS:
                    raise _NotRewritableError
            self._spend(count * len(sizes) * max((len(json.dumps(value)) for value in values), default=0))
            require(schema, {"enum": [list(array) for size in sizes for array in permutations(values, size)]})
        del schema["uniqueItems"]

    def _property_names(self, schema: Schema) -> None:
        names = {} if schema["propertyNames"] is True else self._resolved(schema["propertyNames"])
        keywords = names.keys() - _ANNOTATIONS - ({"type"} if names.get("type") == "string" else set())
        if keywords:
            if "patternProperties" in schema:
                raise _NotRewritableError
            named, others = schema.get("properties", {}), schema.get("additionalProperties", True)
            if keywords in ({"enum"}, {"const"}):
                allowed = dict.fromkeys(name for name in self._values(names) if isinstance(name, str))
                kept = {name: value for name, value in named.items() if name in allowed}
                shared = others if isinstance(others, bool) else self._define(others)
                schema["properties"] = kept | {name: shared for name in allowed if name not in kept}
            elif keywords == {"pattern"} and not named:
                self._spend(len(names["pattern"]))
                schema["patternProperties"] = {names["pattern"]: others}
            elif keywords <= {"minLength", "maxLength"} and not named:
                length = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
                schema["patternProperties"] = {f"^(?s:.{{{length}}})$": others}
            else:
                raise _NotRewritableError
            schema["additionalProperties"] = False
        del schema["propertyNames"]

    def _one_of(self, schema: Schema) -> None:
        """Turn a tagged union into `anyOf`. llguidance proves options disjoint only if they are not references."""
        options = schema["oneOf"]
        if "anyOf" in schema or not options or not isinstance(options, list):
            raise _NotRewritableError
        declared = schema.get("discriminator", {}).get("propertyName")
        for tag in [declared] if declared else self._resolved(options[0]).get("required", []):
            with suppress(_NotRewritableError):
                tagged = [self._tagged(option, tag, demand=bool(declared)) for option in options]
                self._spend(len(options) ** 2)
                if all(one.isdisjoint(other) for (_, one), (_, other) in combinations(tagged, 2)):
                    entries = [item for item in schema.items() if item[0] != "discriminator"]
                    schema.clear()  # and refill it in order, which decides the order of the properties
                    for key, value in entries:
                        schema |= {"anyOf": [option for option, _ in tagged]} if key == "oneOf" else {key: value}
                    return

    def _tagged(self, option: Any, tag: str, *, demand: bool) -> tuple[Any, set[object]]:
        """A union's option, and the values that its tag can have.

        With `demand`, the tag is made required, as a `discriminator` implies even where the tag has a default.
        """
        self._spend(100)
        schema = self._resolved(option)
        if "oneOf" in schema:
            self._one_of(schema)
        if "anyOf" in schema and "$defs" not in schema:
            tagged = [self._tagged(inner, tag, demand=demand) for inner in schema["anyOf"]]
            return schema | {"anyOf": [inner for inner, _ in tagged]}, set().union(*(values for _, values in tagged))
        required = schema.get("required", [])
        if schema.get("type") != "object" or not (demand or tag in required):
            raise _NotRewritableError
        values = set(map(_identity, self._values(schema.get("properties", {}).get(tag))))
        if tag in required:
            return option, values
        copy = {key: value for key, value in schema.items() if key not in ("$defs", "$id", "$anchor")}
        self._spend(len(json.dumps(copy)))
        return self._define(copy | {"required": [*required, tag]}), values


def _identity(value: object) -> object:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    return isinstance(value, bool), value
