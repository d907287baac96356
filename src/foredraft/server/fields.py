"""The base class of request schemas, and the types that they share."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from foredraft.errors import ForedraftError
from foredraft.server.bodies import deeper_than, parse_json
from foredraft.server.errors import ApiError

MAX_SCHEMA_DEPTH = 32

T = TypeVar("T")


def _from_text(schema: Any) -> Any:
    """vLLM's clients may send a schema as JSON text."""
    try:
        return parse_json(schema) if isinstance(schema, str) else schema
    except ForedraftError:
        raise ValueError("it must be a JSON Schema, or the JSON text of one") from None


def _shallow(schema: dict[str, Any]) -> dict[str, Any]:
    if deeper_than(schema, MAX_SCHEMA_DEPTH):
        raise ValueError(f"it is nested more than {MAX_SCHEMA_DEPTH} deep; move its inner parts to $defs")
    return schema


Items: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
Schema: TypeAlias = Annotated[dict[str, Any], BeforeValidator(_from_text), AfterValidator(_shallow)]


class Fields(BaseModel):
    """A JSON object in a request.

    Null means not given. Unknown fields are ignored, since clients send those of every server that they know.
    """

    model_config = ConfigDict(strict=True)

    unsupported: ClassVar[dict[str, str]] = {}
    """Fields whose meaning would be lost if they were ignored, each with its remedy."""

    @model_validator(mode="before")
    @classmethod
    def _given(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        for name, remedy in cls.unsupported.items():
            if given.get(name):
                raise ApiError(f"{name} is not supported; {remedy}", code="unsupported_parameter", param=name)
        return {name: value for name, value in given.items() if value is not None}
