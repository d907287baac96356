"""Learns a model's call format by rendering sample calls through its chat template."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeAlias

from foredraft.chat.calls.formats import OPEN, CallFormat, Json
from foredraft.errors import ForedraftError

Render: TypeAlias = Callable[[list[Json], Json, bool], str]
"""A template's text, from messages, further variables, and whether to add the generation prompt."""


def learn_format(render: Render, response_template: object = None) -> CallFormat:
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}}
    tool = {"type": "function", "function": {"name": "probe", "description": "A test.", "parameters": parameters}}
    call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    messages: list[Json] = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [call]}]
    try:
        text = render(messages, {"tools": [tool]}, True)
    except ForedraftError:
        text = ""
    if re.search(r'\{"name":\s*"probe",\s*"parameters":\s*\{"x"', text):
        return CallFormat(tagged=False)
    return CallFormat(prompted=not re.search(rf'{OPEN}\s*\{{\s*"name":\s*"probe",\s*"arguments"', text))
