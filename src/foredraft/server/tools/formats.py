"""How a chat template writes tool calls, and messages in the shape that it expects."""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from foredraft.chat.messages import normalise_messages
from foredraft.errors import ForedraftError
from foredraft.server.bodies import parse_json
from foredraft.server.schemas import Message, PastCall
from foredraft.text import Tokenizer

OPEN, CLOSE = "<tool_call>", "</tool_call>"

Json: TypeAlias = dict[str, Any]


class CallFormat(enum.Enum):
    HERMES = enum.auto()
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Qwen writes too."""
    LLAMA3 = enum.auto()
    """`{"name": ..., "parameters": {...}}` as the whole reply."""
    PROMPTED = enum.auto()
    """The template writes neither, so a system message asks for Hermes's format."""


_SIGNS = {
    CallFormat.HERMES: rf'{OPEN}\s*\{{\s*"name":\s*"probe",\s*"arguments"',
    CallFormat.LLAMA3: r'\{"name":\s*"probe",\s*"parameters":\s*\{"x"',
}
_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, write its name and arguments as JSON, like this, and wait for the result:
<tool_call>
{{"name": "...", "arguments": {{...}}}}
</tool_call>
If no function is needed, answer in plain words."""


def detect_format(tokenizer: Tokenizer) -> CallFormat:
    """Find the model's call format, by rendering a sample call through its chat template."""
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}}
    tool = {"type": "function", "function": {"name": "probe", "description": "A test.", "parameters": parameters}}
    call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    messages: list[Json] = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [call]}]
    try:
        text = tokenizer.render_chat(messages, {"tools": [tool]})
    except ForedraftError:
        return CallFormat.PROMPTED
    return next((found for found, sign in _SIGNS.items() if re.search(sign, text)), CallFormat.PROMPTED)


def template_messages(messages: Sequence[Message], tools: Sequence[Json], call_format: CallFormat) -> list[Json]:
    plain = normalise_messages([_plain(message) for message in messages])
    if call_format is CallFormat.LLAMA3:
        return [single for message in plain for single in _one_call_each(message)]
    return _spelt_out(plain, tools) if call_format is CallFormat.PROMPTED else plain


def _plain(message: Message) -> Json:
    calls = [_past_call(call) for call in message.tool_calls] or None  # some templates take [] for a call
    return {**(message.model_extra or {}), "role": message.role, "content": message.content, "tool_calls": calls}


def _past_call(call: PastCall) -> Json:
    arguments = call.function.arguments
    if isinstance(arguments, str):  # as the API has it; a template would quote it a second time
        with suppress(ForedraftError):
            arguments = parse_json(arguments or "{}")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _one_call_each(message: Json) -> list[Json]:
    """Split a message into one for each tool call, since Llama 3's template refuses a turn with two."""
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", [])] or [message]


def _spelt_out(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """The conversation with its tools, calls and results as ordinary text."""
    turns: list[Json] = []
    previous = None
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous == "tool":
                result = f"{turns.pop()['content']}\n{result}"
            turns.append({"role": "user", "content": result})
        else:
            calls = [f"{OPEN}\n{_text(call['function'])}\n{CLOSE}" for call in message.pop("tool_calls", [])]
            turns.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
        previous = message["role"]
    if tools:
        instructions = _INSTRUCTIONS.format(tools="\n".join(_text(tool["function"]) for tool in tools))
        if turns[0]["role"] in ("system", "developer"):
            instructions = f"{turns.pop(0)['content']}\n\n{instructions}"
        turns.insert(0, {"role": "system", "content": instructions})
    return turns


def _text(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
