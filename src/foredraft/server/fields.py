"""The base classes of request schemas, the types that they share, and reading a body with them."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from foredraft.errors import ForedraftError, shown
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


def unsupported(name: str, remedy: str, param: str | None = None) -> ApiError:
    return ApiError(f"{name} is not supported; {remedy}", code="unsupported_parameter", param=param or name)


class Fields(BaseModel):
    """A JSON object in a request.

    Null means not given. Unknown fields are ignored, since clients send those of every server that they know.
    """

    model_config = ConfigDict(strict=True)

    unsupported: ClassVar[dict[str, str]] = {}
    """Fields whose meaning would be lost if they were ignored, each with its remedy."""
    neutral: ClassVar[dict[str, Any]] = {}
    """For some of those, a value that has no effect and so is accepted, as empty values are."""

    @model_validator(mode="before")
    @classmethod
    def _given(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        for name, remedy in cls.unsupported.items():
            if given.get(name) and given[name] != cls.neutral.get(name):
                raise unsupported(name, remedy)
        return {name: value for name, value in given.items() if value is not None}


class RequestFields(Fields):
    """The body of a request that needs a model."""

    prompt_fields: ClassVar[set[str]] = set()
    """The fields that `--log-prompts` logs."""

    model: str = ""

    @property
    def choice_count(self) -> int:
        """The places that it needs in the queue."""
        return 0


F = TypeVar("F", bound=Fields)


def parse(kind: type[F], body: bytes) -> F:
    try:
        return kind.model_validate(parse_json(body))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:]
        reason = first["msg"].removeprefix("Value error, ")
        if first["type"] == "union_tag_invalid":  # pydantic's message would quote a value of any length
            reason = _other_type(first["ctx"]["tag"], first["ctx"]["expected_tags"])
        raise ApiError(f"{param or 'the body'}: {reason[0].lower()}{reason[1:]}", param=param or None) from None


def _other_type(given: str, known: str) -> str:
    return f"the type {shown(given)} is not supported; use one of {known}"
