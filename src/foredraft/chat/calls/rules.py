"""Rules, in llguidance's dialect of Lark, for a reply that calls tools with valid arguments."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from foredraft.chat.calls.formats import CLOSE, OPEN, CallFormat, Json

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def call_rules(
    call_format: CallFormat,
    tools: Sequence[Json],
    special: Mapping[str, int],
    *,
    required: bool,
    parallel: bool,
    answer: str | None = None,
) -> dict[str, str] | None:
    """Rules by name, of which `calls_reply` is the reply after any thought. None if there is nothing to enforce."""

    def tag(text: str) -> str:
        return f"<[{special[text]}]>" if text in special else json.dumps(text)

    if not required and answer is None:
        return None
    functions = []
    for tool in (tool["function"] for tool in tools):
        key = '"arguments"' if call_format.tagged else '"parameters"'
        head = " ".join(map(json.dumps, ["{", '"name"', ": ", f'"{tool["name"]}"', ", ", key, ": "]))
        schema = {"type": "object", **(tool.get("parameters") or {}), "x-guidance": _LAYOUT}
        functions.append(f'{head} %json {json.dumps(schema)} "}}"')
    rules = {"calls_function": " | ".join(functions), "calls_one": "calls_function"}
    if call_format.tagged:
        rules["calls_one"] = rf'{tag(OPEN)} "\n" calls_function "\n" {tag(CLOSE)}'
    several = parallel and call_format.tagged and not call_format.prompted
    calls = r'calls_one ("\n" calls_one)*' if several else "calls_one"
    return rules | {"calls_reply": calls if required else f"{calls} | {answer}"}
