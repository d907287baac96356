"""How a model writes tool calls, as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

OPEN, CLOSE = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class CallFormat:
    tagged: bool = True
    prompted: bool = False

    def uses(self, token: str) -> bool:
        """Whether a special token is part of the format, so that the parser must see it spelt out."""
        return token in (OPEN, CLOSE)
