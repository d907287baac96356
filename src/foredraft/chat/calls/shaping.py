"""Brings a conversation with tools to the shape that a model's template expects."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any

from foredraft.chat.calls.formats import CallFormat, Json
from foredraft.chat.calls.ids import acceptable_id
from foredraft.chat.calls.output import as_json
from foredraft.chat.calls.schemas import parameters_of
from foredraft.chat.calls.writing import written_calls
from foredraft.chat.messages import REASONING_KEYS

_LISTING = "You can call these functions:\n{tools}\n\n"
_INSTRUCTIONS = """To call one, write its name and arguments{manner}, like this, and wait for the result:
{example}
If no function is needed, answer in plain words."""


def shape_chat(
    messages: Sequence[Json], tools: Sequence[Json], call_format: CallFormat, *, verbatim: bool = False
) -> tuple[list[Json], Json]:
    """The messages for the template, and the variables that give it the tools.

    Messages and tools are in OpenAI's form, but with text for content and a mapping for a call's arguments. Unless
    `verbatim`, tools and results are brought to a plainer form, for a template that refuses the usual one.
    """
    traits = call_format.template
    turns = list(_linked(messages, call_format))
    if traits.one_call_a_turn:
        turns = list(_one_call_each(turns))
    turns = [_with_calls(turn, call_format) if "tool_calls" in turn else turn for turn in turns]
    if traits.needs_thought:
        turns = [{"reasoning_content": ""} | turn if turn["role"] == "assistant" else turn for turn in turns]
    if not traits.writes_results:
        turns = _results_as_text(turns) if verbatim else _alternating(_results_as_text(turns))
    functions = [_as_given(tool["function"]) if verbatim else _plain(tool["function"]) for tool in tools]
    if not functions:
        return turns, {}
    if traits.lists_tools:
        return turns, {"tools": [{"type": "function", "function": function} for function in functions]}
    return _instructed(turns, functions, call_format), {}


def _as_given(function: Json) -> Json:
    """`strict` is for the grammar, not for the model."""
    return {key: value for key, value in function.items() if key != "strict"}


def _plain(function: Json) -> Json:
    """A function with all the fields that templates take for granted, and no others."""
    parameters = _without_null_types(parameters_of(function)) or {"type": "object", "properties": {}}
    return {"name": function["name"], "description": function.get("description") or "", "parameters": parameters}


def _without_null_types(schema: Any) -> Any:
    """`"type": ["string", "null"]` as OpenAPI spells it. Hermes's and Command R+'s templates recurse for ever on it."""
    if not isinstance(schema, dict):
        return schema
    plain = {key: _without_null_types(value) for key, value in schema.items()}
    if isinstance(types := plain.get("type"), list) and "null" in types:
        others = [name for name in types if name != "null"]
        plain |= {"type": others[0] if len(others) == 1 else others, "nullable": True}
    return plain


def _instructed(turns: list[Json], functions: Sequence[Json], call_format: CallFormat) -> list[Json]:
    """The conversation with an opening that tells of the functions, for a template that does not."""
    traits, instructions = call_format.template, _instructions(call_format)
    if traits.tools_in_system:
        instructions, listed = f"You can call functions. {instructions}", {"tools": as_json(functions)}
    else:
        instructions, listed = _LISTING.format(tools="\n".join(map(as_json, functions))) + instructions, {}
    if turns[0]["role"] in ("system", "developer"):
        instructions, turns = f"{turns[0]['content']}\n\n{instructions}", turns[1:]
    if traits.refuses_system and turns and turns[0]["role"] == "user":
        return [turns[0] | {"content": f"{instructions}\n\n{turns[0]['content']}"}, *turns[1:]]
    return [{"role": "system", "content": instructions, **listed}, *turns]


def _linked(messages: Sequence[Json], call_format: CallFormat) -> Iterator[Json]:
    """Copies of the messages, in which each call has an id, and each result has its call's id and name."""
    waiting: dict[str, str] = {}
    queues: defaultdict[str | None, deque[str]] = defaultdict(deque)  # ids by the tool's name, and under None all
    for position, message in enumerate(messages):
        turn = {key: value for key, value in message.items() if key != "tool_calls"}
        if calls := message.get("tool_calls"):  # some templates take [] for a call
            ids = [acceptable_id(call.get("id") or f"call_{position}_{n}", call_format) for n, call in enumerate(calls)]
            turn["tool_calls"] = [call | {"id": id} for call, id in zip(calls, ids, strict=True)]
            waiting = {call["id"]: call["function"]["name"] for call in turn["tool_calls"]}
            queues = defaultdict(deque, {None: deque(waiting)})
            for id, tool in waiting.items():
                queues[tool].append(id)
        elif turn["role"] == "tool":
            namesakes = queues[str(turn["name"]) if "name" in turn else None]
            while namesakes and namesakes[0] not in waiting:
                namesakes.popleft()
            given = turn.get("tool_call_id") or (namesakes[0] if namesakes else f"call_{position}")
            turn["tool_call_id"] = acceptable_id(str(given), call_format)
            if name := waiting.pop(turn["tool_call_id"], None):
                turn.setdefault("name", name)
        yield turn


def _one_call_each(turns: Sequence[Json]) -> Iterator[Json]:
    """Give each call a turn of its own, followed by its result."""
    position = 0
    while position < len(turns):
        turn, position = turns[position], position + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        following = takewhile(lambda index: turns[index]["role"] == "tool", range(position, len(turns)))
        results: dict[str, list[Json]] = {}
        for index in following:
            results.setdefault(turns[index]["tool_call_id"], []).append(turns[index])
            position = index + 1
        for number, call in enumerate(calls):
            yield ({"role": turn["role"], "content": ""} if number else turn) | {"tool_calls": [call]}
            yield from results.pop(call["id"], ())
        for unclaimed in results.values():
            yield from unclaimed


def _with_calls(turn: Json, call_format: CallFormat) -> Json:
    traits, calls = call_format.template, turn["tool_calls"]
    if not traits.writes_calls:
        text = written_calls([call["function"] for call in calls], call_format)
        others = {key: value for key, value in turn.items() if key != "tool_calls"}
        return others | {"content": "\n".join(filter(None, [turn["content"], text]))}
    if traits.arguments_as_text:
        turn = turn | {"tool_calls": [call | {"function": _with_text(call["function"])} for call in calls]}
    if traits.content_hides_calls:
        return turn | {"content": ""}
    if traits.content_is_thought and turn["content"]:
        thoughts = {key: f"{turn[key]}\n{turn['content']}" for key in REASONING_KEYS if turn.get(key)}
        return turn | thoughts | ({"content": ""} if thoughts else {})
    return turn


def _with_text(function: Json) -> Json:
    arguments = function["arguments"]
    return function | {"arguments": arguments if isinstance(arguments, str) else as_json(arguments)}


def _results_as_text(turns: Sequence[Json]) -> list[Json]:
    """The conversation with each run of results as one turn of the user's."""
    shaped: list[Json] = []
    runs: dict[int, list[str]] = {}
    for turn in turns:
        if turn["role"] != "tool":
            shaped.append(turn)
            continue
        if len(shaped) - 1 not in runs:
            shaped.append({"role": "user"})
        runs.setdefault(len(shaped) - 1, []).append(f"<tool_response>\n{turn['content']}\n</tool_response>")
    for position, results in runs.items():
        shaped[position]["content"] = "\n".join(results)
    return shaped


def _alternating(turns: Sequence[Json]) -> list[Json]:
    """The conversation with each run of the user's turns as one, as Gemma's templates demand."""
    joined: list[Json] = []
    for role, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        joined += [run[0] | {"content": "\n\n".join(turn["content"] for turn in run)}] if role == "user" else run
    return joined


def _instructions(call_format: CallFormat) -> str:
    example = written_calls([{"name": "...", "arguments": {"...": "..."}}], call_format)
    return _INSTRUCTIONS.format(
        manner=" as JSON" if call_format.envelope else "",
        example=example.replace('{"...": "..."}', "{...}"),
    )
