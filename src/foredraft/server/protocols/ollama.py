"""Ollama's `/api/chat` and `/api/generate`."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Sequence
from datetime import datetime, timezone
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter
from pydantic import Field, field_validator, model_validator

from foredraft.engine.request import Request
from foredraft.results import Delta
from foredraft.server.admission import Admission
from foredraft.server.bodies import Json, encode_json
from foredraft.server.constraints import ConstraintFields
from foredraft.server.errors import ApiError, Dialect
from foredraft.server.exchange import Exchange, chat_choices, request_options
from foredraft.server.fields import Fields, Items, RequestFields, Schema, unsupported
from foredraft.server.hosting import Hosted
from foredraft.server.schemas import (
    MAX_MESSAGES,
    MAX_TOOLS,
    TEXT_ONLY,
    Alternatives,
    LlamaSamplingFields,
    ReasoningFields,
    Tool,
    token_limit,
)
from foredraft.server.scores import scored_tokens
from foredraft.server.turns import Turns


def routes(admission: Admission) -> APIRouter:
    router = APIRouter()
    router.add_route("/api/chat", admission.endpoint(ChatFields, prepare), ["POST"])
    router.add_route("/api/generate", admission.endpoint(GenerateFields, prepare), ["POST"])
    return router


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}


DIALECT = Dialect(error_body, "POST /api/chat, /api/generate or /api/show, or GET /api/tags, /api/ps or /api/version")


class Options(LlamaSamplingFields):
    """A request's `options`. Those that say how to load a model, such as `num_ctx`, are ignored."""

    num_predict: int | None = None

    @field_validator("num_predict", "top_k", "seed", "repeat_last_n", mode="before")
    @classmethod
    def _as_integer(cls, given: Any) -> Any:
        """Ollama takes 40.0 for 40, and a front end's slider may send that."""
        return int(given) if isinstance(given, float) and given.is_integer() else given


class OllamaFields(RequestFields, ReasoningFields, ConstraintFields):
    unsupported: ClassVar[dict[str, str]] = ConstraintFields.unsupported

    stream: bool = True
    options: Options = Options()
    format: Schema | None = None
    think: Any = None
    keep_alive: Any = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @field_validator("format", mode="before")
    @classmethod
    def _as_schema(cls, given: Any) -> Any:
        return {"type": "object"} if given == "json" else None if given == "" else given

    @field_validator("think")
    @classmethod
    def _as_effort(cls, think: Any) -> str:
        if not isinstance(think, bool | str):
            raise ValueError('it must be true, false, or a level such as "low"')
        return think if isinstance(think, str) else "medium" if think else "none"

    @model_validator(mode="after")
    def _not_an_unloading(self) -> OllamaFields:
        """Refused as the body is read, since admitting the request would load the model."""
        if self.only_loads and self.keep_alive in (0, "0", "0s", "0m"):
            remedy = "the server unloads a model when it needs the room"
            raise unsupported("unloading by keep_alive", remedy, "keep_alive")
        return self

    @property
    def choice_count(self) -> int:
        return 1

    def keywords(self) -> dict[str, Any]:
        return {
            **self.options.sampling(),
            **self.thinking_options(self.think),
            **self.constraint({} if self.format is None else {"format": self.format}),
            "max_tokens": token_limit(-1 if (limit := self.options.num_predict) is not None and limit < 1 else limit),
            "logprobs": self.top_logprobs if self.logprobs else None,
        }

    @property
    @abstractmethod
    def only_loads(self) -> bool:
        """Whether there is no prompt, which is how Ollama's clients ask for a model to be loaded."""

    @abstractmethod
    def choices(self, model: Hosted) -> list[Request]: ...

    @abstractmethod
    def placed(self, content: str, more: Json) -> Json:
        """The reply's text and its other fields, as this route's answer holds them."""


class CalledFunction(Fields):
    name: str
    arguments: Any = Field({})


class PastCall(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    unsupported: ClassVar[dict[str, str]] = {"images": TEXT_ONLY}

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    tool_calls: Items[PastCall] = Field([])
    tool_name: str = ""
    tool_call_id: str = ""

    @field_validator("role", mode="before")
    @classmethod
    def _in_any_case(cls, role: Any) -> Any:
        return role.lower() if isinstance(role, str) else role

    def add_to(self, turns: Turns) -> None:
        if self.role == "tool":
            turns.answer(self.tool_call_id, self.content, self.tool_name)
            return
        turns.say(self.role, self.content)
        turns.think(self.thinking)
        for call in self.tool_calls:
            turns.call(call.id, call.function.name, call.function.arguments)


class ChatFields(OllamaFields):
    prompt_fields: ClassVar[set[str]] = {"messages"}

    messages: Annotated[Items[Message], Field(max_length=MAX_MESSAGES)] = Field([])
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = Field([])

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def choices(self, model: Hosted) -> list[Request]:
        turns = Turns()
        for message in self.messages:
            message.add_to(turns)
        messages, prefilled = turns.with_prefill()
        own = {"tools": [tool.function.as_tool() for tool in self.tools], "continue_final_message": prefilled}
        return chat_choices(model, messages, self.keywords() | own)

    def placed(self, content: str, more: Json) -> Json:
        return {"message": {"role": "assistant", "content": content} | more}


class GenerateFields(OllamaFields):
    prompt_fields: ClassVar[set[str]] = {"system", "prompt", "suffix"}
    unsupported: ClassVar[dict[str, str]] = OllamaFields.unsupported | {
        "images": TEXT_ONLY,
        "template": 'send the whole prompt with "raw": true',
        "context": "send the conversation to /api/chat",
    }
    neutral: ClassVar[dict[str, Any]] = {"template": "{{ .Prompt }}"}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False

    @property
    def only_loads(self) -> bool:
        return not (self.prompt or self.suffix)

    def choices(self, model: Hosted) -> list[Request]:
        if self.raw or self.suffix or self.template or not model.session.has_chat_template:
            if self.system:
                raise unsupported("system without a chat template", "put its text in the prompt", "system")
            options = request_options(model, self.keywords() | {"suffix": self.suffix or None})
            return model.session.choices(self.prompt, options, 1)
        turns = Turns()
        turns.say("system", self.system)
        turns.say("user", self.prompt)
        return chat_choices(model, turns.messages(), self.keywords())

    def placed(self, content: str, more: Json) -> Json:
        return {"response": content} | more


def prepare(fields: OllamaFields, model: Hosted) -> Exchange | Json:
    if fields.only_loads:
        return _head(fields) | fields.placed("", {}) | {"done": True, "done_reason": "load"}
    return OllamaExchange(fields, model, fields.choices(model))


class OllamaExchange(Exchange):
    id_prefix = "ollama-"
    stream_type = "application/x-ndjson"

    def __init__(self, fields: OllamaFields, model: Hosted, choices: Sequence[Request]) -> None:
        super().__init__(choices, fields.stream)
        self._fields = fields
        self._tokenizer = model.session.tokenizer
        self._call_numbers = count()
        self._began = time.monotonic()

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> bytes:
        return encode_json(self._chunk(deltas[0]) | self._ending())

    def progress(self, index: int, deltas: Sequence[Delta]) -> bytes:
        news = any(delta.content or delta.reasoning or delta.tool_calls or delta.logprobs for delta in deltas)
        return _line(self._chunk(deltas)) if news else b""

    def keep_alive(self) -> bytes:
        return _line(self._chunk([]))  # Ollama's client would fail on a blank line

    def closing(self) -> bytes:
        return _line(self._chunk([]) | self._ending())

    def failure(self, error: ApiError) -> bytes:
        return _line(error_body(error))

    def _chunk(self, deltas: Sequence[Delta]) -> Json:
        calls = [
            {"id": call.id, "function": {"index": number, "name": call.name, "arguments": call.arguments}}
            for call, number in zip((each for d in deltas for each in d.tool_calls), self._call_numbers, strict=False)
        ]
        more = {"thinking": "".join(delta.reasoning for delta in deltas), "tool_calls": calls}
        reply = self._fields.placed("".join(delta.content for delta in deltas), {k: v for k, v in more.items() if v})
        scores = scored_tokens(deltas, self._tokenizer)
        return _head(self._fields) | reply | {"done": False} | ({"logprobs": scores} if scores else {})

    def _ending(self) -> Json:
        result, stats = self.results[0], self.results[0].stats
        return {
            "done": True,
            "done_reason": result.finish_reason,
            "total_duration": _nanoseconds(time.monotonic() - self._began),
            "load_duration": 0,
            "prompt_eval_count": stats.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(stats.prefill_seconds),
            "eval_count": stats.new_tokens,
            "eval_duration": _nanoseconds(stats.decode_seconds or stats.prefill_seconds),
        }


def _head(fields: OllamaFields) -> Json:
    return {"model": fields.model, "created_at": datetime.now(timezone.utc).isoformat().replace("+00:00", "Z")}


def _line(value: Json) -> bytes:
    return encode_json(value) + b"\n"


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # front ends divide by it
