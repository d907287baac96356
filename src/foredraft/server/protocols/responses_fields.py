"""What a request to `/v1/responses` may hold, and the conversation and options that it stands for."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from foredraft.engine.request import Request
from foredraft.errors import shown
from foredraft.server.blocks import unpacked
from foredraft.server.bodies import Json
from foredraft.server.errors import ApiError
from foredraft.server.exchange import chat_choices
from foredraft.server.fields import Fields, Items, Schema, unsupported
from foredraft.server.hosting import Hosted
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

ID_PREFIX = "resp_"
_FOR_LOGPROBS = "use /v1/chat/completions for log-probabilities"


def found_response(entry: Stored | None, name: str, param: str | None = None) -> Stored:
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


def qualified(namespace: str, name: str) -> str:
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
        turns.call(self.call_id, qualified(self.namespace, self.name), self.arguments)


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
            return list(json.loads(found_response(store.get(name), name, param).response)["output"])

        def referred(item_id: str) -> Item:
            name = ID_PREFIX + item_id.partition("_")[2].partition("_")[0]
            if not (found := [item for item in output(name, "input") if item["id"] == item_id]):
                raise ApiError(f"there is no item {shown(item_id)}; send the item itself", param="input")
            return _STORED_ITEMS.validate_python(found)[0]

        items: list[Item] = []
        if name := self.previous_response_id:
            earlier = json.loads(found_response(store.get(name), name, "previous_response_id").history)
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
            tools.append(tool.model_copy(update={"name": qualified(namespace, tool.name), "description": description}))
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
