"""The fields of a request. Only their shapes are checked here: the library checks the options' values."""

from __future__ import annotations

import math
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from foredraft.server.bodies import parse_json
from foredraft.server.constraints import ConstraintFields
from foredraft.server.errors import ApiError
from foredraft.server.fields import Fields, Items, Schema
from foredraft.text.prompts import MAX_PREDICTION_CHARS

MAX_N = 32
MAX_MESSAGES = 10_000
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20

_NO_LIMIT = -1
_PASSED_ON = (
    *("min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "stop", "stop_token_ids", "ignore_eos"),
    *("lookahead", "use_cache"),
)

F = TypeVar("F", bound=Fields)

Count: TypeAlias = Annotated[int, Field(ge=0)]
TokenLimit: TypeAlias = Annotated[int, Field(ge=_NO_LIMIT)]
Alternatives: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def parse(kind: type[F], body: bytes) -> F:
    try:
        return kind.model_validate(parse_json(body))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:]
        reason = first["msg"].removeprefix("Value error, ")
        raise ApiError(f"{param or 'the body'}: {reason[0].lower()}{reason[1:]}", param=param or None) from None


class StreamOptions(Fields):
    include_usage: bool = False


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError('give each part as {"type": "text", "text": "..."}')
        return "".join(part["text"] for part in content)


class GenerationFields(ConstraintFields):
    """The fields that both completion routes take."""

    model: str = ""
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prediction: Prediction | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    seed: int | None = None
    stop: Items[str] | None = None

    min_tokens: Count | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    n_predict: TokenLimit | None = None
    lookahead: Any = None
    use_cache: bool | None = None
    origins: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        stop = [stop] if isinstance(stop, str) else stop
        return [text for text in stop if text != ""] if isinstance(stop, list) else stop  # a blank in a settings form

    @field_validator("top_p")
    @classmethod
    def _above_zero(cls, top_p: float) -> float:
        return top_p or math.ulp(0)  # OpenAI takes 0 to mean the likeliest token alone

    @property
    def choice_count(self) -> int:
        return self.n

    def options(self) -> dict[str, Any]:
        """These fields as keywords of `LLM.generate`."""
        limits = (self.n_predict, self.max_completion_tokens, self.max_tokens)
        limit = next((limit for limit in limits if limit is not None), _NO_LIMIT)
        return {name: getattr(self, name) for name in _PASSED_ON} | {
            "max_tokens": None if limit == _NO_LIMIT else limit,
            "prediction": self.prediction.content if self.prediction else None,
            **self.constraint(),
        }


class CompletionFields(GenerationFields):
    unsupported: ClassVar[dict[str, str]] = ConstraintFields.unsupported | {
        "suffix": "write the model's fill-in-the-middle tokens into the prompt"
    }

    prompts: Items[Any] = Field(alias="prompt")
    max_tokens: TokenLimit = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int = 1

    @field_validator("prompts", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        for each in prompts:
            if not (isinstance(each, str) or (isinstance(each, list) and all(type(item) is int for item in each))):
                raise ValueError("it must be a string, a list of token ids, or a list of either")
        return prompts

    @model_validator(mode="after")
    def _keeps_every_candidate(self) -> CompletionFields:
        if self.best_of not in (1, self.n):
            message = "best_of is not supported; ask for n choices with logprobs, and pick one"
            raise ApiError(message, code="unsupported_parameter", param="best_of")
        return self

    @model_validator(mode="after")
    def _prediction_fits(self) -> CompletionFields:
        """Limit the prediction's total size: each prompt's choices copy it as they start, on the engine's thread."""
        if self.prediction and len(self.prediction.content) > (most := MAX_PREDICTION_CHARS // len(self.prompts)):
            message = f"prediction is too long for {len(self.prompts)} prompt(s); give at most {most} characters"
            raise ApiError(message, param="prediction")
        return self

    @property
    def choice_count(self) -> int:
        return self.n * len(self.prompts)


class CalledFunction(Fields):
    name: str
    arguments: Any = "{}"


class PastCall(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    """A chat message. Further fields, such as `name` and `tool_call_id`, go to the template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    tool_calls: Items[PastCall] = Field([])
    refusal: str = ""

    @model_validator(mode="after")
    def _refusal_as_text(self) -> Message:
        """OpenAI keeps an assistant's refusal apart from its content, where no template would find it."""
        if isinstance(self.content, list):
            self.content = [_refusal_as_text_part(part) for part in self.content]
        if self.refusal and not self.content:
            self.content = self.refusal
        return self


def _refusal_as_text_part(part: Any) -> Any:
    is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
    return {"type": "text", "text": part.get("refusal")} if is_refusal else part


class Function(Fields):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
    description: str = ""
    parameters: Schema = Field({"type": "object", "properties": {}, "additionalProperties": False})
    strict: Annotated[bool, Field(exclude=True)] = False
    """Whether the arguments are held to `parameters` even when the model is free not to call."""


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[Tool], Field(min_length=1, max_length=MAX_TOOLS)]


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _complete(self) -> ToolChoice:
        if self.type in ("function", "allowed_tools") and getattr(self, self.type) is None:
            raise ValueError(f'with "type": "{self.type}" it needs a field of that name')
        return self


class ChatFields(GenerationFields):
    unsupported: ClassVar[dict[str, str]] = ConstraintFields.unsupported | {
        "functions": "use tools",
        "function_call": "use tool_choice",
        "audio": "this server gives only text",
        "web_search_options": "offer a search tool in tools",
    }

    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    modalities: Items[Literal["text"]] = Field(["text"])
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _as_object(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError('top_logprobs needs "logprobs": true', param="top_logprobs")
        return super().options() | {"logprobs": self.top_logprobs if self.logprobs else None}
