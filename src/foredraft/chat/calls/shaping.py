"""Brings a conversation with tools to the shape that a model's template expects."""

from __future__ import annotations

import json
from collections.abc import Sequence

from foredraft.chat.calls.formats import CLOSE, OPEN, CallFormat, Json

_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, write its name and arguments as JSON, like this, and wait for the result:
<tool_call>
{{"name": "...", "arguments": {{...}}}}
</tool_call>
If no function is needed, answer in plain words."""


def shape_chat(messages: Sequence[Json], tools: Sequence[Json], call_format: CallFormat) -> tuple[list[Json], Json]:
    """The messages for the template, and the variables that give it the tools."""
    tools = [tool | {"function": {k: v for k, v in tool["function"].items() if k != "strict"}} for tool in tools]
    if call_format.prompted:
        return _spelt_out([dict(message) for message in messages], tools), {}
    if not call_format.tagged:
        messages = [single for message in messages for single in _one_call_each(message)]
    return list(messages), {"tools": tools} if tools else {}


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
