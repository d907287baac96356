"""Which tools a request offers the model, from its `tools`, `tool_choice` and `parallel_tool_calls`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from foredraft.errors import RequestError, one_line, shown

Json: TypeAlias = dict[str, Any]

_FORM = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class Offer:
    tools: list[Json] = field(default_factory=list)
    """The tools that the model may call, in OpenAI's form. It is told of no others."""
    required: bool = False
    parallel: bool = True


def checked_offer(tools: object, choice: object = None, parallel: bool = True) -> Offer:
    if not isinstance(tools, list | tuple | None):
        raise RequestError(f"tools is {shown(tools)}; pass a list of {_FORM}", option="tools")
    offered = [_checked_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]
    by_name = {tool["function"]["name"]: tool for tool in offered}
    if len(by_name) < len(offered):
        raise RequestError("two tools have the same name; rename one", option="tools")

    def named(tool: object) -> Json:
        name = _function_of(tool).get("name")
        if not (isinstance(name, str) and name in by_name):
            raise RequestError(f"tool_choice names {shown(name)}, which is not among the tools", option="tool_choice")
        return by_name[name]

    match {"type": choice} if isinstance(choice, str) else choice:
        case None | {"type": "auto"}:
            return Offer(offered, parallel=parallel)
        case {"type": "none"}:
            return Offer()
        case {"type": "required"} if offered:
            return Offer(offered, required=True, parallel=parallel)
        case {"type": "required"}:
            message = 'tool_choice is "required", but there are no tools; give at least one'
            raise RequestError(message, option="tool_choice")
        case {"type": "function", "function": _}:
            return Offer([named(choice)], required=True, parallel=False)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as some},
        }:
            allowed = {tool["function"]["name"]: tool for tool in map(named, some)}
            return Offer(list(allowed.values()), mode == "required", parallel)
    raise RequestError(f"tool_choice is {shown(choice)}; it must be {_CHOICES}", option="tool_choice")


def _function_of(tool: object) -> Mapping[str, Any]:
    """A tool's function, which may also be given bare."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _checked_tool(tool: object, where: str) -> Json:
    function = {key: value for key, value in _function_of(tool).items() if value is not None and key != "type"}
    kinds = {"name": str, "description": str, "parameters": Mapping}
    if not (function.get("name") and all(isinstance(function[key], kinds[key]) for key in kinds.keys() & function)):
        raise RequestError(f"{where} is {shown(tool)}; pass a list of {_FORM}", option="tools")
    if "parameters" not in function and (others := function.keys() & {"input_schema", "inputSchema"}):
        raise RequestError(f"{where} has {min(others)}; rename that to parameters", option="tools")
    if not isinstance(function.get("strict", False), bool):
        raise RequestError(f"{where} has strict {shown(function['strict'])}; give True or False", option="tools")
    try:  # a copy, as the reply is parsed against it later
        return {"type": "function", "function": json.loads(json.dumps(function, default=dict))}
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{where} must be JSON data ({one_line(error)})", option="tools") from None
