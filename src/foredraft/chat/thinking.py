"""How a model thinks: the tags around a thought, where its template reads earlier ones, and what turns them off.

All of that is learnt by rendering sample chats. A table covers the templates that never write a thought themselves.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from foredraft.chat.calls import Render
from foredraft.chat.messages import REASONING_KEYS
from foredraft.chat.splitting import ThoughtTags
from foredraft.errors import ForedraftError

Json: TypeAlias = dict[str, Any]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_USUAL = ThoughtTags("<think>", "</think>")
_HARMONY = ThoughtTags(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    resume="<|start|>assistant",
    answer_opens=tuple(
        f"<|channel|>{channel}<|message|>"
        for channel in ("final", "commentary", "final <|constrain|>json", "final <|constrain|>JSON", "final json")
    ),
    answer_close="<|end|>",
    after_open="",
    before_close="",
)
_KNOWN = (
    _HARMONY,
    ThoughtTags("<|channel>thought", "<channel|>"),
    ThoughtTags("[THINK]", "[/THINK]", after_open="", before_close=""),
    ThoughtTags("<|START_THINKING|>", "<|END_THINKING|>", after_open="", before_close=""),
    ThoughtTags("<|inner_prefix|>", "<|inner_suffix|>", after_open="", before_close=""),
    ThoughtTags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    ThoughtTags("◁think▷", "◁/think▷"),
    _USUAL,
)
_WRAPPERS = {
    "<|START_RESPONSE|>": "<|END_RESPONSE|>",
    "<|START_TEXT|>": "<|END_TEXT|>",
    "<response></response>": "</response>",  # as Granite 3's instructions have it; others put tool results in these
}
_SWITCHES = {
    "thinking": (False, True),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_budget": (0, -1),
    "reasoning_effort": ("no_think", "high"),
}
"""Variables that some templates read in place of `enable_thinking`, each with its values for off and on."""

_MENTIONED = re.compile("think|thought|reason|analysis", re.IGNORECASE)
_TAG = r"(?:<[^<>\s]+>|\[[A-Z_/]+\])"
_NAMED_TAG = rf"{_TAG}(?:(?:think|thought|analysis)\w*{_TAG}?)?"
_QUESTION, _THOUGHT, _ANSWER = "Qu3stion", "Th0ught", "Answ3r"
_USER: Json = {"role": "user", "content": _QUESTION}
_TOOL: Json = {"name": "probe", "description": "A test.", "parameters": {"type": "object", "properties": {}}}
_CALL: Json = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {}}}
_ON: Json = {"enable_thinking": True}


@dataclass(frozen=True)
class Thinking:
    tags: ThoughtTags = _USUAL
    known: bool = False
    """Whether the template or the vocabulary shows that the model thinks. If not, the tags are only the usual ones."""
    vouched: bool = False
    """Whether more than the vocabulary shows it. A family shares one, so Granite 4 has tags that it never writes."""
    inline: bool = False
    """Whether the template knows the tags but reads no key for thoughts, so that they belong in the content."""
    efforts: Mapping[str, Json] = field(default_factory=dict)
    """The template's variables for each `reasoning_effort`, where they are not the usual two."""
    optional: bool = True
    """Whether the template can turn thinking off."""

    def variables(self, effort: str) -> Json:
        return {"enable_thinking": effort != "none", "reasoning_effort": effort, **self.efforts.get(effort, {})}

    def shaped(self, message: Json) -> Json:
        """A normalised message with its reasoning where the template looks for it."""
        thought, tags = message.get("reasoning_content"), self.tags
        if not (thought and isinstance(thought, str) and message["role"] == "assistant"):
            return message
        if self.inline:
            opened, gap = tags.open + tags.after_open + thought, 2 * tags.before_close
            return message | {"content": opened + tags.before_close + tags.close + gap + message["content"]}
        return message | dict.fromkeys(REASONING_KEYS, thought)


def learn_thinking(render: Render, source: str, added: Collection[str], response_template: object = None) -> Thinking:
    """`source` is the template's text, or empty if there is none, and `added` holds the tokenizer's added tokens."""

    def attempt(messages: list[Json], variables: Json, prompting: bool) -> str:
        try:
            return render(messages, variables, prompting)
        except ForedraftError:
            return ""

    declared = _declared(response_template)
    in_template = next((tags for tags in _KNOWN if _written_in(source, tags)), None)
    if not ((in_template or _MENTIONED.search(source)) and attempt([_USER], _ON, True)):
        tags = declared or in_template or _in_vocabulary(added)
        return Thinking(tags or _USUAL, known=tags is not None, vouched=bool(declared or in_template))

    efforts, optional = _efforts(attempt, source)
    on = Thinking(efforts=efforts).variables("high")
    sample = _sample_with_thought(attempt, on)
    learnt = _tags_around(sample, attempt, on)
    tags = _HARMONY if in_template is _HARMONY else learnt or declared or in_template or _in_vocabulary(added)
    vouched = bool(learnt or declared or in_template) or "enable_thinking" in source
    if tags is None:
        return Thinking(known=vouched, vouched=vouched, efforts=efforts)
    for opening, closing in _WRAPPERS.items():
        if opening in source:
            tags = replace(tags, answer_opens=(opening.removesuffix(closing),), answer_close=closing)
    if tags is _HARMONY:  # which takes any word, but was trained on three
        efforts = {effort: {"reasoning_effort": _nearest(effort, ("low", "medium", "high"))} for effort in EFFORTS}
        optional = False
    inline = in_template is not None and not sample and REASONING_KEYS[0] not in source
    return Thinking(tags, known=True, vouched=vouched, inline=inline, efforts=efforts, optional=optional)


def _written_in(source: str, tags: ThoughtTags) -> bool:
    # Some templates only cut earlier replies at the closing tag, but `<|end|>` closes any turn of Phi's.
    return tags.open in source or (not tags.resume and tags.close in source)


def _in_vocabulary(added: Collection[str]) -> ThoughtTags | None:
    def has_tokens(tags: ThoughtTags) -> bool:
        tokens = re.findall(_TAG, tags.open + tags.close)
        return bool(tokens) and all(token in added for token in tokens)

    return next(filter(has_tokens, _KNOWN), None)


def _declared(response_template: object) -> ThoughtTags | None:
    """The tags that a checkpoint's `response_template` gives, if they are plain strings."""
    fields = response_template.get("fields") if isinstance(response_template, Mapping) else None
    for key in REASONING_KEYS:
        if isinstance(fields, Mapping) and isinstance(spec := fields.get(key), Mapping):
            opening, closing = spec.get("open"), spec.get("close")
            if isinstance(opening, str) and isinstance(closing, str) and opening.strip() and closing.strip():
                return ThoughtTags(opening.strip(), closing.strip())
    return None


def _efforts(attempt: Render, source: str) -> tuple[dict[str, Json], bool]:
    """The further variables for each effort, and whether "none" changes the prompt."""

    def prompt(variables: Json) -> str:
        return attempt([_USER], variables, True)

    efforts: dict[str, Json] = {effort: {} for effort in EFFORTS}
    if "reasoning_effort" in source:
        taken = [effort for effort in EFFORTS if prompt({"reasoning_effort": effort})] or EFFORTS
        efforts = {effort: {"reasoning_effort": _nearest(effort, taken)} for effort in EFFORTS}
    usual = Thinking(efforts=efforts)
    off, on = usual.variables("none"), usual.variables("high")
    if prompt(on | {"enable_thinking": False}) != prompt(on):
        return efforts, True
    for name, (no, yes) in _SWITCHES.items():
        named = name in source and (not isinstance(no, str) or no in source)
        if named and (text := prompt(off | {name: no})) and text != prompt(off | {name: yes}):
            return {effort: {name: yes} | efforts[effort] for effort in EFFORTS} | {"none": {name: no}}, True
    return efforts, off["reasoning_effort"] == "none" and prompt(off) != prompt(on)


def _nearest(effort: str, taken: Collection[str]) -> str:
    """The closest effort that a template takes. Only "none" may turn thinking off."""
    others = [other for other in taken if other != "none" or effort == "none"] or [effort]
    return min(others, key=lambda other: abs(EFFORTS.index(other) - EFFORTS.index(effort)))


def _sample_with_thought(attempt: Render, on: Json) -> str:
    """What follows the question in a chat whose reply has a thought, or nothing if the template never shows one."""
    reply: Json = {"role": "assistant", **dict.fromkeys(REASONING_KEYS, f" {_THOUGHT} ")}
    samples: list[tuple[Json, Json]] = [
        ({"content": _ANSWER}, {}),
        ({"content": "", "tool_calls": [_CALL]}, {"tools": [{"type": "function", "function": _TOOL}]}),
    ]
    for fields, variables in samples:
        if _THOUGHT in (text := _after_question(attempt([_USER, reply | fields], on | variables, False))):
            return text
    return ""


def _tags_around(sample: str, attempt: Render, on: Json) -> ThoughtTags | None:
    before, _, after = sample.partition(_THOUGHT)
    # The sample's thought has a space at each end, which shows whether the template trims it.
    after_open = _padding(before[len(before.rstrip()) :].removesuffix(" "), kept=before.endswith(" "))
    before_close = _padding(after.removesuffix(after.lstrip()).removeprefix(" "), kept=after.startswith(" "))
    before, between = before.rstrip(), after.partition(_ANSWER)[0].strip()
    ended, prompt = (_after_question(attempt([_USER], on, prompting)) for prompting in (False, True))
    header = prompt.removeprefix(ended).strip()

    if header and header in between and header in before:  # each thought and each answer is a message
        opening = before.partition(header)[2].strip()
        closing, _, answer_open = (text.strip() for text in between.partition(header))
        tags = ThoughtTags(opening, closing, header, (answer_open,), closing)
    else:
        last, first = re.search(rf"{_NAMED_TAG}\Z", before), re.match(_NAMED_TAG, between)
        if not (last and first):
            return None
        lead = before[: last.start()].removeprefix(prompt)
        tags = ThoughtTags(last[0], first[0], before_open="" if lead.strip() else lead)
        if _ANSWER in after and (answer_open := between[first.end() :].strip()):
            answer_close = re.match(_TAG + rf"(?:\w+{_TAG})?", after.partition(_ANSWER)[2].lstrip())
            tags = replace(tags, answer_opens=(answer_open,), answer_close=answer_close[0] if answer_close else "")
    return replace(tags, after_open=after_open, before_close=before_close) if tags.open and tags.close else None


def _padding(written: str, *, kept: bool) -> str:
    return written or ("" if kept else "\n")


def _after_question(text: str) -> str:
    return text.rpartition(_QUESTION)[2]
