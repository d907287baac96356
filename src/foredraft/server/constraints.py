"""Reads the schema or pattern that a request asks for, in the spellings of OpenAI, llama-server and vLLM."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, TypeAlias

from pydantic import Field, model_validator

from foredraft.server.errors import ApiError
from foredraft.server.fields import Fields, Items, Schema

Constraint: TypeAlias = tuple[str, Any]
"""A keyword of `LLM.generate` and its value."""

_ANY_OBJECT: Constraint = ("json_schema", {"type": "object"})
_USE_A_SCHEMA = "give a JSON Schema in response_format, or a regex"
_USE_A_LAYOUT = 'put "x-guidance": {"whitespace_pattern": ...} in the schema'
_USE_A_BIAS = "use logit_bias or regex"
_ABOUT_THE_SCHEMA = ("name", "description", "strict", "schema")
_REGEX_ESCAPES = str.maketrans({character: "\\" + character for character in "\\.+*?()|[]{}^$"})


class NamedSchema(Fields):
    body: Schema = Field({"type": "object"}, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _wrapped(cls, given: Any) -> Any:
        """Some clients put the schema's own keywords here, with no `schema` around them."""
        if isinstance(given, dict) and given.get("schema") is None:
            keywords = {name: value for name, value in given.items() if name not in _ABOUT_THE_SCHEMA}
            return {"schema": keywords or None}
        return given


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    body: Schema | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _type_agrees(self) -> ResponseFormat:
        if self.type == "json_schema" and self.json_schema is None and self.body is None:
            raise ValueError('it needs "json_schema": {"name": "...", "schema": {...}}')
        if self.type == "text" and (self.json_schema or self.body):
            raise ValueError('it has a schema, so its type must be "json_schema"')
        return self


class StructuredOutputs(Fields):
    unsupported: ClassVar[dict[str, str]] = {
        "grammar": _USE_A_SCHEMA,
        "structural_tag": _USE_A_SCHEMA,
        "whitespace_pattern": _USE_A_LAYOUT,
        "disable_additional_properties": 'put "additionalProperties": false in the schema',
    }

    body: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None


class ConstraintFields(Fields):
    """The fields that hold a reply to a grammar. Each is enforced or refused, and none is ignored."""

    unsupported: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("grammar", "guided_grammar", "ebnf", "structural_tag"), _USE_A_SCHEMA),
        **dict.fromkeys(("grammar_lazy", "grammar_triggers"), "a constraint here covers the whole reply"),
        **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors"), _USE_A_BIAS),
        "guided_whitespace_pattern": _USE_A_LAYOUT,
    }

    response_format: ResponseFormat = ResponseFormat(type="text")
    regex: str | None = None
    json_schema: Schema | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None

    def constraint(self, schemas: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The keyword of `LLM.generate` that enforces these fields, if any is given.

        `schemas` are those in a protocol's own fields, by the field's name.
        """
        given = {field: constraint for field, constraint in self._constraints() if constraint[1] is not None}
        given |= {field: ("json_schema", schema) for field, schema in (schemas or {}).items()}
        wants_json = self.response_format.type == "json_object" or self.structured_outputs.json_object
        if wants_json and all(keyword != "json_schema" for keyword, _ in given.values()):
            given["json_object"] = _ANY_OBJECT
        if not given:
            return {}
        (first, chosen), *others = given.items()
        for field, constraint in others:
            if constraint != chosen:
                raise ApiError(f"{first} and {field} cannot be combined; give one of them")
        return dict([chosen])

    def _constraints(self) -> Iterator[tuple[str, Constraint]]:
        wanted, outputs = self.response_format, self.structured_outputs
        yield "response_format.json_schema", ("json_schema", wanted.json_schema and wanted.json_schema.body)
        yield "response_format.schema", ("json_schema", _ANY_OBJECT[1] if wanted.body == {} else wanted.body)
        yield "json_schema", ("json_schema", self.json_schema)
        yield "structured_outputs.json", ("json_schema", outputs.body)
        yield "guided_json", ("json_schema", self.guided_json)
        yield "regex", ("regex", self.regex)
        yield "structured_outputs.regex", ("regex", outputs.regex)
        yield "guided_regex", ("regex", self.guided_regex)
        yield "structured_outputs.choice", ("regex", _one_of(outputs.choice))
        yield "guided_choice", ("regex", _one_of(self.guided_choice))


def _one_of(texts: list[str] | None) -> str | None:
    return "(?:" + "|".join(text.translate(_REGEX_ESCAPES) for text in texts) + ")" if texts else None
