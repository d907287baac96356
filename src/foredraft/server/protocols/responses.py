"""OpenAI's `/v1/responses`."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import count
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from fastapi import APIRouter, Response
from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from foredraft.engine.request import Request
from foredraft.errors import shown
from foredraft.server.admission import Admission
from foredraft.server.blocks import Block, BlockExchange, packed, unpacked
from foredraft.server.bodies import Json, encode_json, json_response
from foredraft.server.errors import ApiError
from foredraft.server.exchange import chat_choices
from foredraft.server.fields import Fields, Items, Schema, unsupported
from foredraft.server.hosting import Hosted
from foredraft.server.protocols.openai import error_body
from foredraft.server.schemas import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    GenerationFields,
    ReasoningFields,
    ToolName,
    TypedFunction,
    named_tool,
)
from foredraft.server.store import Store, Stored
from foredraft.server.turns import Turns

_ITEM_PREFIXES = {"thought": "rs", "answer": "msg", "call": "fc"}
_EVENT_NAMES = {"thought": "reasoning_text", "answer": "output_text", "call": "function_call_arguments"}
_FOR_LOGPROBS = "use /v1/chat/completions for log-probabilities"


def routes(admission: Admission) -> APIRouter:
    router, store = APIRouter(), Store()
    create, counter = partial(ResponseExchange, store=store), partial(count_tokens, store=store)
    router.add_route("/v1/responses", admission.endpoint(ResponseFields, create), ["POST"])
    router.add_route("/v1/responses/input_tokens", admission.endpoint(ResponseFields, counter), ["POST"])

    @router.get("/v1/responses/{name}")
    async def retrieve(name: str, stream: str = "false") -> Response:
        if stream != "false":
            raise unsupported("stream", "a stored response is sent only whole")
        return Response(_found(store.get(name), name).response, media_type="application/json")

    @router.delete("/v1/responses/{name}")
    async def delete(name: str) -> Response:
        _found(store.remove(name), name)
        return json_response({"id": name, "object": "response", "deleted": True})

    return router


def _found(entry: Stored | None, name: str, param: str | None = None) -> Stored:
    if entry is None:
        cause = "the server keeps only the latest, until it stops; send the whole conversation in input"
        status, code = (400, "previous_response_not_found") if param else (404, "response_not_found")
        raise ApiError(f"the response {shown(name)} is not stored: {cause}", status, code=code, param=param)
    return entry


_BY_TYPE = Field(discriminator="type")


class TextPart(Fields):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Parts: TypeAlias = Annotated[
    Items[Annotated[TextPart, _BY_TYPE]],
    BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
]


def _text(parts: Iterable[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


def _qualified(namespace: str, name: str) -> str:
    """The name by which the model knows a function, as templates have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class MessageItem(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def add_to(self, turns: Turns) -> None:
        turns.say(self.role, _text(self.content))


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Parts = Field([])
    summary: Parts = Field([])
    encrypted_content: str = ""

    def add_to(self, turns: Turns) -> None:
        turns.think(_text(self.content) or unpacked(self.encrypted_content) or _text(self.summary))


class CallItem(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = "{}"

    def add_to(self, turns: Turns) -> None:
        turns.call(self.call_id, _qualified(self.namespace, self.name), self.arguments)


class CallOutputItem(Fields):
    type: Literal["function_call_output"]
    call_id: str = ""
    name: str = ""
    output: Parts

    def add_to(self, turns: Turns) -> None:
        turns.answer(self.call_id, _text(self.output), self.name)


class ItemReference(Fields):
    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}
    return item


Item: TypeAlias = MessageItem | ReasoningItem | CallItem | CallOutputItem
_STORED_ITEMS = TypeAdapter(list[Annotated[Item, _BY_TYPE]])


class Tool(TypedFunction):
    own_type = "function"

    type: Literal["function"] = "function"


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)]


class NamedTool(Fields):
    type: Literal["function"] = "function"
    name: str


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[NamedTool], Field(max_length=MAX_TOOLS)] = Field(default=[])

    def plain(self) -> str | Json:
        if self.type == "allowed_tools":
            tools = [named_tool(tool.name) for tool in self.tools]
            return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}
        return named_tool(self.name) if self.type == "function" else self.type

    def echo(self) -> str | Json:
        if self.type == "allowed_tools":
            return self.model_dump(exclude={"name"})
        return self.model_dump(include={"type", "name"}) if self.type == "function" else self.type


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    body: Schema | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _type_agrees(self) -> TextFormat:
        if (self.type == "json_schema") != (self.body is not None):
            raise ValueError('give "type": "json_schema" and a schema together')
        return self

    def echo(self) -> Json:
        return {"type": self.type} | ({} if self.body is None else {"name": self.name, "schema": self.body})


class TextConfig(Fields):
    unsupported: ClassVar[dict[str, str]] = {"verbosity": "say in instructions how long the reply should be"}
    neutral: ClassVar[dict[str, Any]] = {"verbosity": "medium"}

    format: TextFormat = TextFormat()


class Reasoning(Fields):
    effort: str | None = None


class ResponseFields(GenerationFields, ReasoningFields):
    prompt_fields: ClassVar[set[str]] = {"instructions", "input"}
    unsupported: ClassVar[dict[str, str]] = GenerationFields.unsupported | {
        "background": "wait for the response, or stream it",
        "conversation": "use previous_response_id",
        "prompt": "send the text in instructions and input",
        "context_management": "shorten the conversation in the client",
        "moderation": "check the text in the client",
        "top_logprobs": _FOR_LOGPROBS,
    }

    input: Annotated[
        Items[Annotated[Item | ItemReference, _BY_TYPE, BeforeValidator(_typed)]], Field(max_length=MAX_MESSAGES)
    ] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: Annotated[Items[Annotated[Tool | Namespace, _BY_TYPE]], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = Field([])
    metadata: Annotated[dict[str, str], Field(max_length=16)] = Field({})

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _as_object(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    @field_validator("include")
    @classmethod
    def _without_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise unsupported("message.output_text.logprobs", _FOR_LOGPROBS, "include")
        return include

    def functions(self) -> list[tuple[str, Tool]]:
        """Each function with the name of its namespace, if it is in one."""
        functions: list[tuple[str, Tool]] = []
        for tool in self.tools:
            functions += [("", tool)] if isinstance(tool, Tool) else [(tool.name, each) for each in tool.tools]
        if len(functions) > MAX_TOOLS:
            raise ApiError(f"there are {len(functions)} functions; offer at most {MAX_TOOLS}", param="tools")
        return functions

    def history(self, store: Store) -> list[Item]:
        """The conversation so far: that of the previous response, and then the input."""

        @cache
        def output(name: str, param: str) -> list[Json]:
            return list(json.loads(_found(store.get(name), name, param).response)["output"])

        def referred(item_id: str) -> Item:
            name = ResponseExchange.id_prefix + item_id.partition("_")[2].partition("_")[0]
            if not (found := [item for item in output(name, "input") if item["id"] == item_id]):
                raise ApiError(f"there is no item {shown(item_id)}; send the item itself", param="input")
            return _STORED_ITEMS.validate_python(found)[0]

        items: list[Item] = []
        if name := self.previous_response_id:
            earlier = json.loads(_found(store.get(name), name, "previous_response_id").history)
            items = _STORED_ITEMS.validate_python(earlier + output(name, "previous_response_id"))
        references = [item.id for item in self.input if isinstance(item, ItemReference)]
        if len(set(references)) < len(references):  # or a small body could stand for gigabytes
            raise ApiError("input refers to an item twice; refer to each once", param="input")
        items += [referred(item.id) if isinstance(item, ItemReference) else item for item in self.input]
        if not 0 < len(items) <= MAX_MESSAGES:
            raise ApiError(f"the conversation has {len(items)} items; give from 1 to {MAX_MESSAGES}", param="input")
        return items

    def choices(self, model: Hosted, history: Iterable[Item]) -> list[Request]:
        turns, wanted = Turns(), self.text.format
        turns.say("system", self.instructions or "")
        for item in history:
            item.add_to(turns)
        about = {tool.name: tool.description for tool in self.tools if isinstance(tool, Namespace)}
        tools = []
        for namespace, tool in self.functions():  # a namespace's description goes with its first function
            description = "\n".join(filter(None, [about.pop(namespace, ""), tool.description]))
            tools.append(tool.model_copy(update={"name": _qualified(namespace, tool.name), "description": description}))
        keywords = {
            **self.sampling(),
            **self.thinking_options(self.reasoning.effort),
            **self.constraint({} if wanted.type == "text" else {"text.format": wanted.body or {"type": "object"}}),
            "max_tokens": self.max_output_tokens,
            "tools": [tool.as_tool() for tool in tools],
            "tool_choice": self.tool_choice.plain(),
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        return chat_choices(model, turns.messages(), keywords)

    def echo(self) -> Json:
        """The settings that a response repeats."""
        names = {"model", "instructions", "previous_response_id", "store", "max_output_tokens", "metadata"}
        return self.model_dump(include=names | {"parallel_tool_calls", "temperature", "top_p", "reasoning"}) | {
            "tools": [tool.model_dump() for tool in self.tools],
            "tool_choice": self.tool_choice.echo(),
            "text": {"format": self.text.format.echo()},
            "truncation": "disabled",
            "background": False,
        }


def count_tokens(fields: ResponseFields, model: Hosted, store: Store) -> Json:
    (choice,) = fields.choices(model, fields.history(store))
    return {"object": "response.input_tokens", "input_tokens": choice.prompt_length}


class ResponseExchange(BlockExchange):
    id_prefix = "resp_"

    def __init__(self, fields: ResponseFields, model: Hosted, store: Store) -> None:
        history = fields.history(store)
        super().__init__(fields.choices(model, history), fields.stream)
        self._store = store
        self._history = encode_json([item.model_dump() for item in history]) if fields.store else None
        self._settings = fields.echo()
        self._packs_thoughts = "reasoning.encrypted_content" in fields.include
        self._numbers = count()
        self._namespaced = {
            _qualified(namespace, tool.name): {"namespace": namespace, "name": tool.name}
            for namespace, tool in fields.functions()
            if namespace
        }

    def written(self, events: Iterable[Json]) -> bytes:
        return super().written(each | {"sequence_number": next(self._numbers)} for each in events)

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self.written({"type": f"response.{name}", "response": response} for name in ("created", "in_progress"))

    def block_started(self, block: Block) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, None)}
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block, ""))

    def block_grew(self, block: Block, text: str) -> Iterator[Json]:
        yield self._about(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=text)

    def block_ended(self, block: Block) -> Iterator[Json]:
        text, done = block.text, f"{_EVENT_NAMES[block.kind]}.done"
        if block.kind == "call":
            yield self._about(block, done, **self._called(block), arguments=text)
        else:
            yield self._about(block, done, text=text)
            yield self._about(block, "content_part.done", part=_part(block, text))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block, text)}

    def closing(self) -> bytes:
        response = self.finished()
        return self.written([{"type": f"response.{response['status']}", "response": response}])

    def failure(self, error: ApiError) -> bytes:
        # OpenAI's types put the error's fields in the event itself, but its clients raise only for one called `error`.
        notice = {"type": "error", "code": error.code, "message": str(error), "param": error.param} | error_body(error)
        cause = {"code": "invalid_prompt" if error.status < 500 else "server_error", "message": str(error)}
        return self.written([notice, {"type": "response.failed", "response": self._response("failed", error=cause)}])

    def finished(self) -> Json:
        result, stats = self.results[0], self.results[0].stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.new_tokens,
            "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.new_tokens,
        }
        if result.finish_reason == "length":
            response = self._response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._response("completed", usage=usage, completed_at=int(time.time()))
        if self._history is not None:
            self._store.add(self.id, Stored(self._history, encode_json(response)))
        return response

    def _response(self, status: str, **more: Any) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created, "status": status}
        output = [self._item(block, block.text) for block in self.blocks]
        if status == "failed" and output:
            output[-1]["status"] = "incomplete"
        blank = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        return head | self._settings | blank | {"output": output} | more

    def _item(self, block: Block, text: str | None) -> Json:
        """A block as an item of the output. One with no text has only just started."""
        cut = block is self.blocks[-1] and 0 in self.results and self.results[0].finish_reason == "length"
        status = "in_progress" if text is None else "incomplete" if cut else "completed"
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, **self._called(block), "arguments": text or ""}
            return item | {"type": "function_call"} | call
        item["content"] = [] if text is None else [_part(block, text)]
        if block.kind == "answer":
            return item | {"type": "message", "role": "assistant"}
        opaque = {"encrypted_content": packed(text)} if text and self._packs_thoughts else {}
        return item | {"type": "reasoning", "summary": []} | opaque

    def _called(self, block: Block) -> Json:
        return self._namespaced.get(block.name) or {"name": block.name}

    def _item_id(self, block: Block) -> str:
        """It holds the response's id, by which a reference to the item is looked up."""
        return f"{_ITEM_PREFIXES[block.kind]}_{self.id.removeprefix(self.id_prefix)}_{block.index}"

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        event: Json = {"type": f"response.{kind}", "item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            event["content_index"] = 0
        return event | fields | ({"logprobs": []} if kind.startswith("output_text") else {})


def _part(block: Block, text: str) -> Json:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
