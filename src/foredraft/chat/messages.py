"""Checks chat messages and brings them to the one shape that templates expect."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from foredraft.errors import RequestError, shown
from foredraft.results import ToolCall

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
"""What APIs and templates call a turn's reasoning."""

_EXAMPLE = '{"role": "user", "content": "Hello"}'


def normalise_messages(messages: object) -> list[dict[str, Any]]:
    """Copies of the messages, each with a string for content and no null fields."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(f"messages must be a non-empty list, such as [{_EXAMPLE}]")
    return [_normalise(message, f"messages[{index}]") for index, message in enumerate(messages)]


def has_calls(messages: list[dict[str, Any]]) -> bool:
    """Whether normalised messages hold a tool call in a form that `normalise_calls` knows."""
    return any(map(_function_of, _calls_in(messages)))


def has_call_objects(messages: list[dict[str, Any]]) -> bool:
    return any(isinstance(call, ToolCall) for call in _calls_in(messages))


def _calls_in(messages: list[dict[str, Any]]) -> Iterator[object]:
    lists = (message.get("tool_calls") for message in messages)
    return (call for calls in lists if isinstance(calls, list | tuple) for call in calls)


def normalise_calls(messages: list[dict[str, Any]]) -> None:
    """Bring the tool calls in normalised messages to OpenAI's form, but with their arguments parsed."""
    for index, message in enumerate(messages):
        if not isinstance(calls := message.get("tool_calls", ()), list | tuple):
            raise RequestError(f"messages[{index}].tool_calls is {shown(calls)}; it must be a list")
        if calls:
            message["tool_calls"] = [_call(call, f"messages[{index}]") for call in calls]


def _function_of(call: object) -> Mapping[str, Any] | None:
    function = vars(call) if isinstance(call, ToolCall) else call
    if isinstance(function, Mapping):
        function = function.get("function", function)
    return function if isinstance(function, Mapping) and isinstance(function.get("name"), str) else None


def _call(call: Any, where: str) -> dict[str, Any]:
    if (function := _function_of(call)) is None:
        form = '{"id": ..., "function": {"name": ..., "arguments": ...}}'
        raise RequestError(f"{where} has the tool call {shown(call)}; give a ToolCall or {form}")
    function = {"name": function["name"], "arguments": _arguments(function.get("arguments") or {})}
    call_id = call.id if isinstance(call, ToolCall) else call.get("id")
    return {"id": str(call_id or ""), "type": "function", "function": function}


def _arguments(given: object) -> dict[str, Any]:
    """Templates need a mapping, even for a call that was cut off. They would quote JSON text a second time."""
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    return dict(given) if isinstance(given, Mapping) else {"arguments": given}


def _normalise(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be a mapping such as {_EXAMPLE}, not {type(message).__name__}")
    fields = {key: value for key, value in message.items() if value is not None}
    if fields.get("tool_calls") in ([], ()):  # which some templates take for a call
        del fields["tool_calls"]
    role = fields.get("role")
    if not isinstance(role, str) or not role:
        raise RequestError(f'{where} needs a role, such as "system", "user" or "assistant"')
    # An assistant's turn may hold tool calls and nothing else.
    fields["content"] = _text_of(fields.get("content", "" if role == "assistant" else None), where)
    if names := [name for name in REASONING_KEYS if name in fields]:
        fields.setdefault("thinking", fields[names[0]])
        fields.setdefault("reasoning_content", fields[names[0]])
    return fields


def _text_of(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} needs content: a string or a list of text parts")
    for part in content:
        if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise RequestError(f'{where} has a part that is not text; give each as {{"type": "text", "text": "..."}}')
    return "\n".join(part["text"] for part in content)
