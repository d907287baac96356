"""Which tools a request offers the model, from its `tools`, `tool_choice` and `parallel_tool_calls`."""

from __future__ import annotations

from dataclasses import dataclass

from foredraft.server.errors import ApiError
from foredraft.server.schemas import ChatFields, Tool


@dataclass(frozen=True)
class Offer:
    tools: list[Tool]
    """The tools that the model may call. It is told of no others."""
    required: bool = False
    parallel: bool = False


def offer_in(fields: ChatFields) -> Offer:
    choice, by_name = fields.tool_choice, {tool.function.name: tool for tool in fields.tools}
    if len(by_name) < len(fields.tools):
        raise ApiError("two tools have the same name; rename one", param="tools")

    def named(name: str) -> Tool:
        if name not in by_name:
            raise ApiError(f"tool_choice names {name}, which is not among the tools", param="tool_choice")
        return by_name[name]

    if choice.type == "none":
        return Offer([])
    if choice.type == "function" and choice.function:
        return Offer([named(choice.function.name)], required=True)
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        names = dict.fromkeys(tool.function.name for tool in allowed.tools)
        return Offer([named(name) for name in names], allowed.mode == "required", fields.parallel_tool_calls)
    if choice.type == "required" and not fields.tools:
        raise ApiError('tool_choice is "required", but there are no tools; give at least one', param="tool_choice")
    return Offer(fields.tools, choice.type == "required", fields.parallel_tool_calls)
