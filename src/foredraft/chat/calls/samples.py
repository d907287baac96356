"""Sample calls, and what can be told about a format from the text that a template writes for them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from os.path import commonprefix

from foredraft.chat.calls.formats import (
    KEY,
    NAME,
    TAG,
    WORD,
    CallFormat,
    Envelope,
    Json,
    Keywords,
    Notation,
    Object,
    Tags,
)

QUESTION, ANSWER, RESULT = "SampleQuestion", "SampleAnswer", "SampleResult"
NAMES = ("sample_first", "sample_second")
IDS = ("sampleIDa", "sampleIDb")
ARGUMENTS: Json = {
    "key_a": "value_a",
    "key_b": 7341,
    "key_c": True,
    "key_d": [{"key_y": "value_y", "key_x": "value_x"}],
    "key_f": "value<f",
    "key_e": "value_\N{GREEK SMALL LETTER ALPHA}",
    "key_z": "value_z",
}
"""Some templates sort the keys. The first three and the last keep their places then, and the others show it."""

_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_EMPTY_THOUGHT = re.compile(r".*(?:[<\[][^<>\[\]]*(?:think|thought)[^<>\[\]]*[>\]]|>think<[^<>]*>)", re.I | re.DOTALL)
_NESTED = re.compile(r"""\[(\s*)\{\s*(\S*?)key_([xy])\2(\s*:\s*)(\S+?)value_\3\5(\s*,\s*)""")
_BEFORE_ENVELOPED_ARGUMENTS = re.compile(r'\{\s*(?:"\w+"\s*:\s*"[^"]*"\s*,\s*)*"(\w+)"\s*:\s*$')


@dataclass(frozen=True)
class Samples:
    """What a template writes after the user's question, for each kind of reply. One that it refuses is empty."""

    prompt: str
    """For no reply, but the prompt to generate one."""
    answer: str
    one_call: str
    two_calls: str
    answer_and_call: str

    def written_by_model(self, turn_end: str) -> str:
        """The part of `one_call` that a parser would be given."""
        return _after_prompt(self.one_call.removesuffix(turn_end), self.prompt)


@dataclass(frozen=True)
class _Style:
    """How arguments are written, and their own text before the first key and after the last value."""

    arguments: Object | Keywords | Tags
    notation: Notation
    first: str
    last: str


def format_shown_by(samples: Samples) -> CallFormat | None:
    one, two, mixed = map(_with_holes, (samples.one_call, samples.two_calls, samples.answer_and_call))
    if NAME not in one or not 0 <= one.find(KEY) < one.find("value_a") < one.find("7341") < one.find("value_z"):
        return None
    style = _style_of(samples.one_call, one)
    start, end = _around_arguments(one, style)
    opening, head = _split_at_name(_after_prompt(start, samples.prompt))

    after_answer = samples.answer.partition(ANSWER)[2]
    turn_end = _common_suffix(end, after_answer)
    if not turn_end.strip() and after_answer.strip() and (last := re.search(rf"(?:{TAG.pattern})\s*$", end)):
        turn_end = last[0]  # a turn with calls ends in a token of its own
    end = end.removesuffix(turn_end)
    if (stops := TAG.findall(turn_end)) and stops[-1] in end:  # it ends the turn, and then writes an empty one
        end, stop, rest = end.partition(stops[-1])
        turn_end = stop + rest + turn_end

    tail, separator = end, None
    if two.count("value_z") == 2:
        between = _around_arguments(two.partition("value_z")[2], style)[0].removeprefix(style.last)
        tail = _common_prefix(between, end)
        separator = _split_at_name(between.removeprefix(tail))[0]

    openings_after_text = []
    if ANSWER in mixed and "value_a" in (call := mixed.partition(ANSWER)[2]):
        openings_after_text.append(_split_at_name(_without_thought(_around_arguments(call, style)[0]))[0])
    answer_opening, remark_opening = (
        _after_prompt(text.partition(ANSWER)[0], samples.prompt) if ANSWER in text.partition("value_a")[0] else ""
        for text in (samples.answer, mixed)
    )
    answer_closing = after_answer.removesuffix(turn_end) if after_answer.endswith(turn_end) else ""
    return CallFormat(
        # Inkling names the tool in a message's header too, and a reply may start there.
        openings=(opening, "") if head.count(NAME) > 1 and opening.endswith(">") else (opening,),
        # Mistral's templates write an id that its models often leave out.
        heads=tuple(dict.fromkeys([head, re.sub(rf"(?<={NAME})(?:{TAG.pattern}){WORD}", "", head)])),
        arguments=style.arguments,
        tail=tail,
        separator=separator,
        closing=end.removeprefix(tail),
        notation=style.notation,
        envelope=envelope_in(opening + head, tail) if style.arguments == Object() else None,
        openings_after_text=tuple(text for text in openings_after_text if text.strip() != opening.strip()),
        answer_opening=answer_opening,
        ignored=tuple(text for text in (answer_closing, remark_opening) if TAG.search(text) and text != answer_opening),
        turn_end=turn_end,
    )


def envelope_in(before_arguments: str, tail: str) -> Envelope | None:
    start = _BEFORE_ENVELOPED_ARGUMENTS.search(before_arguments)
    if not start or not (name := re.search(rf'"(\w+)"\s*:\s*"{NAME}"', start[0] + tail)):
        return None
    others = [key for key in re.findall(r'"(\w+)"\s*:', start[0] + tail) if key not in (name[1], start[1])]
    return Envelope(name[1], start[1], tuple(others))


def _with_holes(text: str) -> str:
    text = re.sub("|".join(NAMES), NAME, text)
    text = re.sub(rf'{"|".join(IDS)}|(?<=")\d(?=")|(?<={NAME}:)\d', WORD, text)
    return re.sub("key_[a-z]", KEY, text)


def _style_of(sample: str, text: str) -> _Style:
    """`text` is the `sample` with holes."""
    notation = _notation_in(sample)
    before, _, rest = text.partition("value_a")
    before, _, after_key = before.rpartition(KEY)
    end = text.partition("value_z")[2]
    quote = re.escape(after_key.partition(":")[2].strip())
    if (first := re.search(r"\{\s*[\"']?$", before)) and quote and (last := re.match(rf"{quote}\s*\}}", end)):
        return _Style(Object(), notation, first[0], last[0])
    if before.endswith("(") and after_key in ('="', "='"):
        return _Style(Keywords(), notation, "(", f"{after_key[-1]})")

    between, _, after_other_key = rest.partition("7341")[0].rpartition(KEY)
    # In one tag with its key, so that part of a tag is never taken for a whole one.
    before_key = _common_suffix(f"{before}{KEY}{after_key}", f"{between}{KEY}{after_key}").partition(KEY)[0]
    between = between.removesuffix(before_key)
    last_text = _common_prefix(between, end)
    after, separator = last_text, between.removeprefix(last_text)
    quoted = after_key == f'{after_other_key}"' and after.startswith('"')
    if quoted:
        after_key, after = after_other_key, after[1:]
    truth = re.search(f'7341.*?{KEY}([^{KEY}]*?)(?<!")[Tt]rue(?!")', rest, re.DOTALL)
    if truth and truth[1] != after_other_key:  # each type has a mark of its own
        after_other_key = re.sub("number|integer|int", WORD, after_other_key)
    item = re.search(rf"<(\w+)>{re.escape(before_key)}key_[xy]", sample)
    guard = ("<![CDATA[", "]]>") if "<![CDATA[value<f]]>" in sample else None
    befores = (before_key + KEY + after_key, before_key + KEY + after_other_key)
    return _Style(
        Tags(*befores, after, separator, quoted, guard, item[1] if item else None), notation, before_key, last_text
    )


def _notation_in(sample: str) -> Notation:
    notation = Notation(sorted_keys=sample.find("key_e") < sample.find("key_f"), ascii_only=r"\u03b1" in sample)
    if not (found := _NESTED.search(sample)):
        return notation
    indent, key_quote, _, colon, quote, comma = found.groups()
    notation = replace(notation, quote=quote, bare_keys=not key_quote)
    return replace(notation, free_spacing=True) if indent else replace(notation, comma=comma, colon=colon)


def _around_arguments(text: str, style: _Style) -> tuple[str, str]:
    """The text before the first call's arguments, and after them."""
    before = text.partition("value_a")[0].rpartition(KEY)[0]
    return before.removesuffix(style.first), text.partition("value_z")[2].removeprefix(style.last)


def _split_at_name(text: str) -> tuple[str, str]:
    """An opening, and the head that starts with the name or its opening quote."""
    name = re.search(f'"?{NAME}', text)
    return (text[: name.start()], text[name.start() :]) if name else (text, "")


def _after_prompt(text: str, prompt: str) -> str:
    """The part of a turn that the model writes itself, after any thought."""
    shared = _common_prefix(text, prompt)
    text, unshared = text.removeprefix(shared), TAG.findall(prompt.removeprefix(shared))
    if unshared:  # the prompt has instructions of its own before the turn's header
        text = text.rpartition(unshared[-1])[2]
    return _without_thought(text)


def _without_thought(text: str) -> str:
    thought = _EMPTY_THOUGHT.match(text)
    return text[thought.end() :] if thought else text


def _common_prefix(one: str, other: str) -> str:
    """In whole tags and words."""
    return "".join(commonprefix([_ATOM.findall(one), _ATOM.findall(other)]))  # noqa: RUF071 - these are not paths


def _common_suffix(one: str, other: str) -> str:
    return "".join(commonprefix([_ATOM.findall(one)[::-1], _ATOM.findall(other)[::-1]])[::-1])  # noqa: RUF071
