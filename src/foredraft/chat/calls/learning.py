"""Learns a model's call format by rendering sample calls through its chat template."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeAlias

from foredraft.chat.calls.declared import declared_format
from foredraft.chat.calls.formats import (
    HERMES,
    HERMES_OPEN,
    NAME,
    WORD,
    CallFormat,
    Json,
    Keywords,
    Notation,
    TemplateTraits,
)
from foredraft.chat.calls.parser import CallParser
from foredraft.chat.calls.samples import ANSWER, ARGUMENTS, IDS, NAMES, QUESTION, RESULT, Samples, format_shown_by
from foredraft.chat.calls.schemas import type_of
from foredraft.errors import ForedraftError
from foredraft.results import CallArguments

Render: TypeAlias = Callable[[list[Json], Json, bool], str]
"""A template's text, from messages, further variables, and whether to add the generation prompt."""

_LONGEST_SAMPLE = 10_000
"""After the question. No real template comes near it, and it bounds the work on one that is strange."""

_PROPERTIES: Json = {key: {"type": type_of(value), "description": "A value."} for key, value in ARGUMENTS.items()}
_PROPERTIES["key_d"]["items"] = {"type": "object"}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(ARGUMENTS)}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A sample.", "parameters": _PARAMETERS}}
    for name in NAMES
]

_GRANITE_3 = replace(HERMES, openings=('<|tool_call|>[{"name": ',), tail="}", separator=', {"name": ', closing="]")
_PHI_4 = replace(_GRANITE_3, closing="]<|/tool_call|>")
_LFM2 = CallFormat(
    openings=("<|tool_call_start|>[",),
    heads=(NAME,),
    arguments=Keywords(),
    separator=", ",
    closing="]<|tool_call_end|>",
    notation=Notation(quote="'"),
)
_KIMI_K2 = CallFormat(
    openings=("<|tool_calls_section_begin|><|tool_call_begin|>functions.",),
    heads=(f"{NAME}:{WORD}<|tool_call_argument_begin|>",),
    tail="<|tool_call_end|>",
    separator="<|tool_call_begin|>functions.",
    closing="<|tool_calls_section_end|>",
)
_UNWRITTEN = {
    "<|tool_call|> followed by a JSON list": _GRANITE_3,
    "List of tools: ": _LFM2,
    "<|im_system|>tool_declare": _KIMI_K2,
    HERMES_OPEN: HERMES,
}
"""The formats of models whose templates list tools but cannot write calls, by a sign in the prompt."""
_UNTAUGHT = replace(HERMES, separator=None, guessed=True)
"""For any other model. One that has only been told of a format tends to repeat its call for as long as it may."""


def learn_format(render: Render, response_template: object = None) -> CallFormat:
    """The format that a checkpoint's `response_template` declares, or else the one that its chat template writes."""
    template = _Template(render)
    lists_tools = NAMES[0] in template.prompt
    system = None if lists_tools else template.with_system()
    refuses_system = system == ""
    first_call, declared = template.first_call(), declared_format(response_template)
    if first_call and (shown := template.shown_format(*first_call)):
        chosen = shown if declared is None else _reconciled(shown, declared)
        return replace(chosen, template=replace(shown.template, lists_tools=lists_tools, refuses_system=refuses_system))
    if first_call and declared is None:  # the template would teach the model a format that cannot be read
        return replace(_UNTAUGHT, template=TemplateTraits(refuses_system=refuses_system))
    if system and f"<|tool|>{NAMES[0]}<|/tool|>" in system:
        return replace(declared or _PHI_4, template=TemplateTraits(tools_in_system=True, writes_results=True))
    signed = (found for sign, found in _UNWRITTEN.items() if lists_tools and sign in template.prompt)
    result = {"role": "tool", "content": RESULT, "name": NAMES[0], "tool_call_id": IDS[0]}
    writes_results = lists_tools and RESULT in template.text([{"role": "assistant", "content": ANSWER}, result])
    traits = TemplateTraits(lists_tools=lists_tools, refuses_system=refuses_system, writes_results=writes_results)
    return replace(declared or next(signed, _UNTAUGHT), template=traits)


class _Template:
    """A chat template, which is shown the sample tools unless it fails on any tools."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self._variables: Json = {"tools": _TOOLS}
        self.prompt = self.text([], prompting=True)
        if not self.prompt:
            self._variables = {}
            self.prompt = self.text([], prompting=True)

    def text(self, turns: Sequence[Json], prompting: bool = False, earlier: Sequence[Json] = ()) -> str:
        """What it writes for the sample question and then these turns, or nothing if it refuses them."""
        try:
            return self._render([*earlier, {"role": "user", "content": QUESTION}, *turns], self._variables, prompting)
        except ForedraftError:
            return ""

    def with_system(self) -> str | None:
        """The prompt after a system message, or nothing if it refuses or drops that. None if it refuses any chat."""
        if not self.prompt:
            return None
        text = self.text([], prompting=True, earlier=[{"role": "system", "content": ANSWER, "tools": NAMES[0]}])
        return text if ANSWER in text else ""

    def shown_format(self, traits: TemplateTraits, one_call: str) -> CallFormat | None:
        answer, two_calls, mixed = (self._reply(traits, *sample) for sample in ((ANSWER, 0), ("", 2), (ANSWER, 1)))
        samples = Samples(_after_question(self.prompt), answer, one_call, two_calls, mixed)
        shown = format_shown_by(samples)
        if shown is None or not _reads_back(shown, samples.written_by_model(shown.turn_end)):
            return None
        traits = replace(traits, writes_ids=IDS[0] in one_call, one_call_a_turn=shown.separator is None)
        shown = replace(shown, template=replace(traits, content_hides_calls="value_a" not in mixed))
        return _with_channels(shown) if "<|channel|>commentary" in shown.heads[0] else shown

    def first_call(self) -> tuple[TemplateTraits, str] | None:
        """What the template needs of a turn in order to write its call, and the text that it then writes."""
        if not self.prompt:
            return None
        usual = TemplateTraits(writes_calls=True, writes_results=True)
        text = self._reply(usual, "", 1)
        # A template that expects arguments as text fails on a mapping, or prints it as Python would.
        if "value_a" not in text or "{'key_a'" in text:
            for traits in (replace(usual, arguments_as_text=True), replace(usual, needs_thought=True)):
                other = self._reply(traits, "", 1)
                if "value_a" in other and "{'key_a'" not in other:
                    return traits, other
        return (usual, text) if "value_a" in text else None

    def _reply(self, traits: TemplateTraits, content: str, count: int) -> str:
        arguments = json.dumps(ARGUMENTS) if traits.arguments_as_text else ARGUMENTS
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name in zip(IDS, NAMES[:count], strict=False)
        ]
        turn: Json = {"role": "assistant", "content": content} | (
            {"reasoning_content": ""} if traits.needs_thought else {}
        )
        return _after_question(self.text([turn | {"tool_calls": calls} if calls else turn]))


def _after_question(text: str) -> str:
    return text.rpartition(QUESTION)[2][:_LONGEST_SAMPLE]


def _reads_back(call_format: CallFormat, reply: str) -> bool:
    parts = CallParser(call_format, _TOOLS).push(reply, last=True)
    arguments = "".join(part.text for part in parts if isinstance(part, CallArguments) and part.index == 0)
    return bool(arguments) and json.loads(arguments) == ARGUMENTS


def _reconciled(shown: CallFormat, declared: CallFormat) -> CallFormat:
    """Where the two agree, the template knows more: the white space, and what comes between calls."""

    def squeezed(text: str) -> str:
        return "".join(text.split())

    written = squeezed(shown.openings[0] + shown.heads[0])
    agrees = any(squeezed(opening).partition("{")[0] in written for opening in declared.openings)
    if not agrees or type(shown.arguments) is not type(declared.arguments):
        return declared
    return replace(shown, openings_after_text=(*shown.openings_after_text, *declared.openings))


def _with_channels(shown: CallFormat) -> CallFormat:
    """gpt-oss names the tool before or after the channel, and marks the JSON in several ways. Its template has one."""
    channels = ("<|channel|>commentary", "<|channel|>analysis")
    kinds = (" json", " <|constrain|>json", "<|constrain|>json", " code", "")
    heads = [f"{NAME}{channel}{kind}<|message|>" for channel, kind in product(("", *channels), kinds)]
    headers = [f"<|channel|>{channel}<|message|>" for channel in ("final", "commentary")]
    return replace(
        shown,
        openings=(*shown.openings, *(f"{channel} to=functions." for channel in channels)),
        heads=tuple(dict.fromkeys([*shown.heads, *heads])),
        notation=replace(shown.notation, free_spacing=True),
        openings_after_text=(),
        answer_opening=headers[0],
        ignored=("<|start|>assistant", "<|end|>", *headers),
        template=replace(shown.template, content_is_thought=True),
    )
