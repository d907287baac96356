"""OpenAI's `/v1/chat/completions`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter
from pydantic import ConfigDict, Field, field_validator, model_validator

from foredraft.results import CallArguments, CallStart, Delta, Markup, Thought
from foredraft.server.admission import Admission
from foredraft.server.bodies import Json
from foredraft.server.errors import ApiError
from foredraft.server.exchange import chat_choices
from foredraft.server.fields import Fields, Items
from foredraft.server.hosting import Hosted
from foredraft.server.protocols.openai import ChoiceFields, ChoicesExchange
from foredraft.server.schemas import MAX_MESSAGES, MAX_TOOLS, Alternatives, Function, ReasoningFields, Tool, named_tool
from foredraft.server.scores import scored_tokens, spelt
from foredraft.text import TextStream, Tokenizer

_OTHERS_FORMATS = {
    "": None,
    **dict.fromkeys(("none", "deepseek-legacy", "raw"), "inline"),
    **dict.fromkeys(("auto", "deepseek", "parsed", "hidden"), "separate"),
}
"""llama-server's and Groq's values of `reasoning_format`, by whether they leave thoughts in the content."""


def routes(admission: Admission) -> APIRouter:
    router = APIRouter()
    router.add_route("/v1/chat/completions", admission.endpoint(ChatFields, ChatExchange), ["POST"])
    return router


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

    def plain(self) -> Json:
        calls = [{"id": call.id, "type": "function", "function": dict(call.function)} for call in self.tool_calls]
        return {**(self.model_extra or {}), "role": self.role, "content": self.content, "tool_calls": calls or None}


def _refusal_as_text_part(part: Any) -> Any:
    is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
    return {"type": "text", "text": part.get("refusal")} if is_refusal else part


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

    def plain(self) -> str | Json:
        if self.type == "function" and self.function:
            return named_tool(self.function.name)
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            tools = [named_tool(tool.function.name) for tool in allowed.tools]
            return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}
        return self.type


class ChatFields(ChoiceFields, ReasoningFields):
    prompt_fields: ClassVar[set[str]] = {"messages"}
    unsupported: ClassVar[dict[str, str]] = ChoiceFields.unsupported | {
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
    reasoning_format: Literal["inline", "separate"] | None = None
    continue_final_message: bool | None = None

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _as_object(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    @field_validator("reasoning_format", mode="before")
    @classmethod
    def _in_our_words(cls, given: Any) -> Any:
        return _OTHERS_FORMATS.get(given, given) if isinstance(given, str) else given

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError('top_logprobs needs "logprobs": true', param="top_logprobs")
        return {
            **super().options(),
            **self.thinking_options(),
            "reasoning_format": self.reasoning_format,
            "continue_final_message": self.continue_final_message,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": [tool.function.as_tool() for tool in self.tools],
            "tool_choice": self.tool_choice.plain(),
            "parallel_tool_calls": self.parallel_tool_calls,
        }


class ChatExchange(ChoicesExchange):
    id_prefix = "chatcmpl-"

    def __init__(self, fields: ChatFields, model: Hosted) -> None:
        choices = chat_choices(model, [message.plain() for message in fields.messages], fields.options(), fields.n)
        separate = (fields.reasoning_format or model.defaults.get("reasoning_format")) == "separate"
        writers = [_Writer(fields, separate, model.session.tokenizer, choice.tokens) for choice in choices]
        super().__init__(fields, choices, writers, "chat.completion.chunk" if fields.stream else "chat.completion")


class _Writer:
    def __init__(self, fields: ChatFields, separate: bool, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._fields = fields
        self._separate = separate
        self._tokenizer = tokenizer
        self._spell = TextStream(tokenizer, prompt).push
        self._space = ""
        """The white space after an inline thought, held back since it is left out if a call follows."""

    def opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}]

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        (texts, calls), about = self._added(deltas), self._about_tokens(deltas)
        chunks = [{"delta": texts, **about, "finish_reason": None}] if texts or any(about.values()) else []
        chunks += [{"delta": {"tool_calls": [call]}, "logprobs": None, "finish_reason": None} for call in calls]
        if reason := self._finish_reason(deltas):  # apart, as some clients read no text from the last chunk
            chunks.append({"delta": {}, "logprobs": None, "finish_reason": reason})
        return chunks

    def whole(self, deltas: Sequence[Delta]) -> Json:
        (texts, pieces), arguments = self._added(deltas), defaultdict[int, list[str]](list)
        for piece in pieces:
            arguments[piece["index"]].append(piece["function"]["arguments"])
        calls = [
            _call(each["id"], each["function"]["name"], arguments[each["index"]]) for each in pieces if "id" in each
        ]
        message: Json = {"role": "assistant", "content": "", "refusal": None}
        message |= ({"content": None, "tool_calls": calls} if calls else {}) | texts
        return {"message": message, **self._about_tokens(deltas), "finish_reason": self._finish_reason(deltas)}

    def _added(self, deltas: Sequence[Delta]) -> tuple[Json, list[Json]]:
        """The text that these deltas add to each field of the message, and the pieces of its calls."""
        thought, content, calls = list[str](), list[str](), list[Json]()
        for part in (part for delta in deltas for part in delta.parts):
            if isinstance(part, CallStart):
                self._space = ""
                calls.append({"index": part.index} | _call(part.id, part.name, []))
            elif isinstance(part, CallArguments):
                calls.append({"index": part.index, "function": {"arguments": part.text}})
            elif self._separate and isinstance(part, Thought | Markup):
                thought += [part.text] if isinstance(part, Thought) else []
            else:
                text = self._space + part.text
                content.append(text.rstrip() if isinstance(part, Markup) and self._fields.tools else text)
                self._space = text[len(content[-1]) :]
        content.append(self._space if deltas[-1].result else "")
        texts = {"reasoning_content": "".join(thought), "content": "".join(content)}
        return {name: text for name, text in texts.items() if text}, calls

    def _finish_reason(self, deltas: Sequence[Delta]) -> str | None:
        if (result := deltas[-1].result) is None:
            return None
        return "tool_calls" if result.tool_calls and result.finish_reason == "stop" else result.finish_reason

    def _about_tokens(self, deltas: Sequence[Delta]) -> Json:
        about: Json = {"logprobs": None}
        if self._fields.logprobs:
            about["logprobs"] = {"content": scored_tokens(deltas, self._tokenizer), "refusal": None}
        if self._fields.origins:
            about["origins"] = spelt(deltas, self._spell)
        return about


def _call(call_id: str, name: str, arguments: list[str]) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": "".join(arguments)}}
