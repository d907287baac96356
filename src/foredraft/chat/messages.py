"""Checks chat messages and brings them to the one shape that templates expect."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from foredraft.errors import RequestError

_EXAMPLE = '{"role": "user", "content": "Hello"}'


def normalise_messages(messages: object) -> list[dict[str, Any]]:
    """Copies of the messages, each with a string for content and no null fields."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(f"messages must be a non-empty list, such as [{_EXAMPLE}]")
    return [_normalise(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _normalise(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be a mapping such as {_EXAMPLE}, not {type(message).__name__}")
    fields = {key: value for key, value in message.items() if value is not None}
    role = fields.get("role")
    if not isinstance(role, str) or not role:
        raise RequestError(f'{where} needs a role, such as "system", "user" or "assistant"')
    # An assistant's turn may hold tool calls and nothing else.
    fields["content"] = _text_of(fields.get("content", "" if role == "assistant" else None), where)
    # APIs and templates disagree on what to call a turn's reasoning.
    if names := [name for name in ("reasoning_content", "thinking", "reasoning") if name in fields]:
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
