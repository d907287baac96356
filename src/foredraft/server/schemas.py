"""The fields that several protocols share. Only their shapes are checked here: the library checks their values."""

from __future__ import annotations

import math
import sys
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BeforeValidator, Field, field_validator, model_validator

from foredraft.errors import shown
from foredraft.server.bodies import Json
from foredraft.server.constraints import ConstraintFields
from foredraft.server.fields import Fields, Items, RequestFields, Schema

MAX_MESSAGES = 10_000
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20

NO_LIMIT = -1
TEXT_ONLY = "this server reads and writes only text"

Count: TypeAlias = Annotated[int, Field(ge=0)]
TokenLimit: TypeAlias = Annotated[int, Field(ge=NO_LIMIT)]
Alternatives: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
ToolName: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


def _stop_list(stop: Any) -> Any:
    stop = [stop] if isinstance(stop, str) else stop
    return [text for text in stop if text != ""] if isinstance(stop, list) else stop  # a blank in a settings form


Stops: TypeAlias = Annotated[Items[str], BeforeValidator(_stop_list)]


class SamplingFields(Fields):
    """The options that every protocol takes under the library's own names, whether its owner defines them or not."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    seed: int | None = None
    stop: Stops | None = None
    stop_token_ids: Items[int] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    lookahead: Any = None
    use_cache: bool | None = None

    @field_validator("top_p")
    @classmethod
    def _above_zero(cls, top_p: float) -> float:
        return top_p or math.ulp(0)  # OpenAI takes 0 to mean the likeliest token alone

    def sampling(self) -> dict[str, Any]:
        """These fields as keywords of `LLM.generate`."""
        return {name: getattr(self, name) for name in SamplingFields.model_fields}


class LlamaSamplingFields(SamplingFields):
    """The same with llama.cpp's spellings, which Ollama's options share."""

    unsupported: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("mirostat", "typical_p", "tfs_z"), "use top_p, top_k or min_p"),
        **dict.fromkeys(("dynatemp_range", "xtc_probability", "top_n_sigma"), "use temperature and min_p"),
        "dry_multiplier": "use repeat_penalty",
    }
    neutral: ClassVar[dict[str, Any]] = {"typical_p": 1, "tfs_z": 1, "top_n_sigma": -1}

    repeat_penalty: float | None = None
    repeat_last_n: int = -1

    @model_validator(mode="after")
    def _penalties_cover_everything(self) -> LlamaSamplingFields:
        penalised = self.repeat_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty
        if penalised and self.repeat_last_n > 0:
            raise ValueError("repeat_last_n is not supported, as penalties here have no window; leave it out")
        return self

    def sampling(self) -> dict[str, Any]:
        keywords = super().sampling()
        if self.repeat_penalty is not None:
            keywords["repetition_penalty"] = self.repeat_penalty
        if self.repeat_last_n == 0:
            keywords |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        return keywords | {"seed": None if self.seed == -1 else self.seed}


class GenerationFields(RequestFields, SamplingFields, ConstraintFields):
    """The body of a request to generate, with its options at the top level."""

    unsupported: ClassVar[dict[str, str]] = ConstraintFields.unsupported

    stream: bool = False

    @property
    def choice_count(self) -> int:
        return 1


class ReasoningFields(Fields):
    """The library's options for a chat, under its own names."""

    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    max_reasoning_tokens: Count | None = None

    @field_validator("reasoning_effort")
    @classmethod
    def _chosen(cls, effort: str) -> str | None:
        return None if effort in ("", "default") else effort  # a blank in a settings form, and Groq's word for one

    def thinking_options(self, effort: str | None = None, budget: int | None = None) -> dict[str, Any]:
        """These fields as keywords of `LLM.generate`. A protocol's own `effort` and `budget` come first."""
        return {
            "chat_template_kwargs": self.chat_template_kwargs,
            "reasoning_effort": effort or self.reasoning_effort,
            "max_reasoning_tokens": self.max_reasoning_tokens if budget is None else budget,
            "reasoning_format": "separate",
        }


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: Schema = Field({"type": "object", "properties": {}, "additionalProperties": False})
    strict: bool = False
    """Whether the arguments are held to `parameters` even when the model is free not to call."""

    def as_tool(self) -> Json:
        """In the form that the library takes."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


class TypedFunction(Function):
    """A tool whose fields lie beside its `type`. Every type but `own_type` is one that the provider would run."""

    own_type: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _run_by_the_client(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") not in (None, cls.own_type):
            remedy = f"offer only tools of the type {cls.own_type!r}, which the client runs"
            raise ValueError(f"the type {shown(given['type'])} is not supported; {remedy}")
        return given


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


def named_tool(name: str) -> Json:
    """How the library's `tool_choice` names a tool."""
    return {"type": "function", "function": {"name": name}}


def token_limit(limit: int | None) -> int | None:
    """A request's `max_tokens` for the library. None would stand for the server's default, so no limit is a number."""
    return sys.maxsize if limit == NO_LIMIT else limit
