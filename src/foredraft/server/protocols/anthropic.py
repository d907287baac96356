"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from fastapi import APIRouter
from pydantic import BeforeValidator, Field, model_validator
from starlette.types import Scope

from foredraft.engine.request import Request
from foredraft.server.admission import Admission
from foredraft.server.blocks import Block, BlockExchange, packed, unpacked
from foredraft.server.bodies import Json
from foredraft.server.errors import ApiError, Dialect
from foredraft.server.exchange import chat_choices, named_event
from foredraft.server.fields import Fields, Items, Schema
from foredraft.server.hosting import Hosted
from foredraft.server.schemas import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    GenerationFields,
    ReasoningFields,
    Stops,
    TypedFunction,
    named_tool,
)
from foredraft.server.turns import Turns

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:( ?\w+=[^;\n]*;)*\s*")
"""Claude Code starts its system prompt with this. It differs in every request, so no prefix would ever be reused."""


def routes(admission: Admission) -> APIRouter:
    router = APIRouter()
    router.add_route("/v1/messages", admission.endpoint(MessagesFields, MessagesExchange), ["POST"])
    router.add_route("/v1/messages/count_tokens", admission.endpoint(PromptFields, count_tokens), ["POST"])
    return router


def is_client(scope: Scope) -> bool:
    """Whether a request is for Anthropic's API, which shares the path of its list of models with OpenAI's."""
    if scope["path"].startswith("/v1/models"):
        return b"anthropic-version" in dict(scope["headers"])
    return bool(scope["path"].startswith("/v1/messages"))


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    # Agents know by these words that it is time to shorten their history.
    message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
    return {"type": "error", "error": {"type": kind, "message": message}}


DIALECT = Dialect(error_body, "POST /v1/messages or POST /v1/messages/count_tokens", key_header="x-api-key")

_AS_BLOCKS = BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given)
_BY_TYPE = Field(discriminator="type")


class Text(Fields):
    type: Literal["text"]
    text: str


class PlainSource(Fields):
    type: Literal["text"]
    data: str


class Citations(Fields):
    unsupported: ClassVar[dict[str, str]] = {"enabled": "ask for quotations in the prompt, not for citations"}


class Document(Fields):
    type: Literal["document"]
    source: PlainSource
    title: str = ""
    context: str = ""
    citations: Citations | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class ToolReference(Fields):
    """What a search for tools found. Every tool is offered from the start, so its name is enough."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field({})


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[Annotated[Text | Document | ToolReference, _BY_TYPE]], _AS_BLOCKS] = Field([])
    is_error: bool = False


Content: TypeAlias = Annotated[Text | Document | Thinking | ToolUse | ToolResult, _BY_TYPE]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Content], _AS_BLOCKS]

    def add_to(self, turns: Turns) -> None:
        for block in self.content:
            if isinstance(block, Thinking):
                turns.think(block.thinking or unpacked(block.signature))
            elif isinstance(block, ToolUse):
                turns.call(block.id, block.name, block.input)
            elif isinstance(block, ToolResult):
                text = "\n".join(part.text for part in block.content)
                turns.answer(block.tool_use_id, f"Error: {text}" if block.is_error else text)
            else:
                turns.say(self.role, block.text)


class Tool(TypedFunction):
    own_type = "custom"

    parameters: Schema = Field(alias="input_schema")
    input_examples: Items[dict[str, Any]] = Field([])

    @model_validator(mode="after")
    def _examples_in_description(self) -> Tool:
        examples = (f"\nExample input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples)
        self.description += "".join(examples)
        return self


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def plain(self) -> str | Json:
        return named_tool(self.name) if self.type == "tool" else "required" if self.type == "any" else self.type


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str = ""


class OutputFormat(Fields):
    type: Literal["json_schema"]
    body: Schema = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class KeepThinking(Fields):
    """The one edit of the context that changes nothing, which Claude Code always asks for."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Fields):
    edits: Items[KeepThinking] = Field([])


class PromptFields(GenerationFields, ReasoningFields):
    prompt_fields: ClassVar[set[str]] = {"system", "messages"}
    unsupported: ClassVar[dict[str, str]] = GenerationFields.unsupported | {
        **dict.fromkeys(("mcp_servers", "container"), "run the tools in the client, and offer them in tools"),
        **dict.fromkeys(("compaction", "thread"), "keep the conversation in the client, and send it in messages"),
    }

    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Annotated[Items[Text], _AS_BLOCKS] = Field([])
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None

    def choices(self, model: Hosted, **more: Any) -> list[Request]:
        turns = Turns()
        for block in self.system:
            turns.say("system", _BILLING_LINE.sub("", block.text))
        for message in self.messages:
            message.add_to(turns)
        messages, prefilled = turns.with_prefill()
        effort, wanted = self.output_config.effort, self.output_config.format or self.output_format
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or self.reasoning_effort or "medium"
        keywords = {
            **self.sampling(),
            **self.thinking_options(effort, self.thinking.budget_tokens if self.thinking else None),
            **self.constraint({"output_config.format": wanted.body} if wanted else {}),
            "continue_final_message": prefilled,
            "tools": [tool.as_tool() for tool in self.tools],
            "tool_choice": self.tool_choice.plain(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
        }
        return chat_choices(model, messages, keywords | more)


class MessagesFields(PromptFields):
    max_tokens: Count
    stop_sequences: Stops | None = None


def count_tokens(fields: PromptFields, model: Hosted) -> Json:
    return {"input_tokens": fields.choices(model)[0].prompt_length}


class MessagesExchange(BlockExchange):
    id_prefix = "msg_"

    def __init__(self, fields: MessagesFields, model: Hosted) -> None:
        choices = fields.choices(model, max_tokens=fields.max_tokens, stop=fields.stop_sequences or fields.stop)
        super().__init__(choices, fields.stream)
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": fields.model}
        self._max_tokens = fields.max_tokens
        self._hides_thoughts = fields.thinking is not None and fields.thinking.display == "omitted"

    def opening(self) -> bytes:
        usage = {"input_tokens": self.choices[0].prompt_length, "output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event({"type": "message_start", "message": message})

    def block_started(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _empty(block)}

    def block_grew(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "answer":
            yield _delta(block, "text_delta", text=text)
        elif block.kind == "call":
            yield _delta(block, "input_json_delta", partial_json=text)
        elif not self._hides_thoughts:
            yield _delta(block, "thinking_delta", thinking=text)

    def block_ended(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            yield _delta(block, "signature_delta", signature=self._signature(block))
        yield {"type": "content_block_stop", "index": block.index}

    def keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def closing(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self.written([ending, {"type": "message_stop"}])

    def failure(self, error: ApiError) -> bytes:
        return named_event(error_body(error))

    def finished(self) -> Json:
        return self._head | {"content": list(map(self._filled, self.blocks)), **self._ending(), "usage": self._usage()}

    def _filled(self, block: Block) -> Json:
        if block.kind == "answer":
            return _empty(block) | {"text": block.text}
        if block.kind == "thought":
            shown = "" if self._hides_thoughts else block.text
            return _empty(block) | {"thinking": shown, "signature": self._signature(block)}
        inputs = (call.arguments for call in self.results[0].tool_calls if call.id == block.call_id)
        return _empty(block) | {"input": next(inputs, {})}  # a call that was cut off has none

    def _signature(self, block: Block) -> str:
        """Clients send back only the thoughts that have one. That of a hidden thought carries its text."""
        return packed(block.text if self._hides_thoughts else "")

    def _ending(self) -> Json:
        result = self.results[0]
        if result.finish_reason == "length":
            reason = "max_tokens" if result.stats.new_tokens >= self._max_tokens else "model_context_window_exceeded"
        elif result.tool_calls:
            reason = "tool_use"
        else:
            reason = "end_turn" if result.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": result.stop_string if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        stats = self.results[0].stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": stats.new_tokens,
            "output_tokens_details": {"thinking_tokens": stats.reasoning_tokens},
        }


def _empty(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    if block.kind == "thought":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _delta(block: Block, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}
