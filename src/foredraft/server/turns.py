"""Building chat messages from protocols that give a conversation as a flat run of blocks or items."""

from __future__ import annotations

from collections import defaultdict, deque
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
        self._calls = 0
        self._unanswered: dict[str, str] = {}
        """The names of the latest turn's calls that have no result yet, by id."""
        self._queues: defaultdict[str, deque[str]] = defaultdict(deque)
        """The ids of that turn's calls in order, for each tool, and under "" for all. Some may have been answered."""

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
        self._calls += 1
        call_id, calls = call_id or f"call_{self._calls}", self._turn("assistant").fields.setdefault("tool_calls", [])
        if not calls:
            self._unanswered.clear()
            self._queues.clear()
        calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
        self._unanswered[call_id] = name
        for key in {"", name}:
            self._queues[key].append(call_id)

    def answer(self, call_id: str, text: str, name: str = "") -> None:
        """Add a call's result. One with no id answers the first open call, of the tool `name` if that is given."""
        call_id = call_id or self._first_unanswered(name)
        fields = {"tool_call_id": call_id, "name": self._unanswered.pop(call_id, name)}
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

    def _first_unanswered(self, name: str) -> str:
        queue = self._queues[name]
        while queue and queue[0] not in self._unanswered:
            queue.popleft()
        return queue[0] if queue else ""

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
