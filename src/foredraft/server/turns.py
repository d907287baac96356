"""Building chat messages from protocols that give a conversation as a flat run of blocks or items."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from foredraft.server.bodies import Json


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    fields: Json = field(default_factory=dict)


class Turns:
    """A conversation in the shape that the strictest templates need: one system message first, then roles in turn."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: str, text: str) -> None:
        """Add text. An instruction that comes after the conversation has begun is given as the user's."""
        if role in ("system", "developer"):
            if not text:
                return
            role = "user" if self._turns and self._turns[-1].role != "system" else "system"
        self._turn(role).texts.append(text)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").fields.setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str, text: str, name: str = "") -> None:
        """Add a call's result. The id or the name may be empty: the library pairs results with their calls."""
        fields = {"tool_call_id": call_id, "name": name}
        self._turns.append(_Turn("tool", [text], fields={key: value for key, value in fields.items() if value}))

    def messages(self) -> list[Json]:
        return [
            {"role": turn.role, "content": "\n".join(filter(None, turn.texts)), **turn.fields}
            | ({"reasoning_content": "\n".join(turn.thoughts)} if turn.thoughts else {})
            for turn in self._turns
        ]

    def with_prefill(self) -> tuple[list[Json], bool]:
        """The messages, and whether the last is the start of the assistant's reply, which the model continues."""
        messages = self.messages()
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            return messages[:-1], False
        return messages, bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
