"""What a tool's schema says about the types of its arguments."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from foredraft.chat.calls.formats import Json

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
TYPES = ("null", *_TYPE_NAMES.values())


class Expected:
    """The schemas that a value may have to fit. They come from a client, so any part that makes no sense is ignored."""

    def __init__(self, schemas: Iterable[object] = (), root: object = None) -> None:
        self._root = root
        self._options = _flattened(list(schemas), root)
        self._members: dict[str | int | None, Expected] = {}
        self.types = frozenset(name for option in self._options for name in _types_of(option))
        """Empty if the schema does not say."""

    def member(self, key: str) -> Expected:
        if key not in self._members:
            schemas = [
                properties[key]
                if isinstance(properties := option.get("properties"), dict) and key in properties
                else option.get("additionalProperties")
                for option in self._options
            ]
            self._members[key] = Expected(schemas, self._root)
        return self._members[key]

    def item(self, index: int) -> Expected:
        prefixes = [prefix if isinstance(prefix := o.get("prefixItems"), list) else [] for o in self._options]
        slot = index if any(index < len(prefix) for prefix in prefixes) else None
        if slot not in self._members:
            pairs = zip(prefixes, self._options, strict=True)
            schemas = [prefix[index] if index < len(prefix) else option.get("items") for prefix, option in pairs]
            self._members[slot] = Expected(schemas, self._root)
        return self._members[slot]

    def allows(self, name: str) -> bool:
        return not self.types or name in self.types or (name == "integer" and "number" in self.types)


def parameters_of(function: Json) -> Json:
    """A function that declares no parameters takes none."""
    parameters: Json | None = function.get("parameters")
    return {"type": "object", "properties": {}, "additionalProperties": False} if parameters is None else parameters


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def pointed_at(reference: object, root: object) -> object:
    """What a `$ref` within the document `root` refers to, or None."""
    start, *steps = unquote(str(reference)).split("/")
    value: Any = root
    try:
        for step in steps:
            value = value[int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return value if start == "#" else None


def _flattened(unseen: list[object], root: object) -> list[Json]:
    """The schemas, with all that they refer to or combine."""
    found: dict[int, Json] = {}
    while unseen:
        if isinstance(schema := unseen.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            if "$ref" in schema:
                unseen.append(pointed_at(schema["$ref"], root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(schema.get(keyword), list):
                    unseen += schema[keyword]
    return list(found.values())


def _types_of(schema: Json) -> list[str]:
    declared = schema.get("type")
    names = [str(name).lower() for name in (declared if isinstance(declared, list) else [declared]) if name]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not names and isinstance(values, list):
        names = [type_of(value) for value in values]
    return [name for name in names if name in TYPES] + ["null"] * (schema.get("nullable") is True)
