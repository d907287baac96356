"""A request's options, and checking the keywords that are not about sampling."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from foredraft.chat.offers import checked_offer
from foredraft.chat.thinking import EFFORTS
from foredraft.errors import RequestError, shown
from foredraft.grammar import Grammar
from foredraft.sampling import SamplingParams, Verifier
from foredraft.text.dialect import PromptOptions

MAX_LOOKAHEAD = 64

REQUEST_OPTIONS = (
    *("lookahead", "prediction", "use_cache", "json_schema", "regex"),
    *("chat_template_kwargs", "continue_final_message", "suffix", "tools", "tool_choice", "parallel_tool_calls"),
    *("reasoning_effort", "reasoning_format", "max_reasoning_tokens"),
)


@dataclass(frozen=True)
class RequestOptions:
    """Everything about a request but its prompt, already checked."""

    sampling: SamplingParams
    verifier: Verifier
    eos_ids: frozenset[int]
    lookahead: int | None
    prediction: list[int]
    use_cache: bool
    grammar: Grammar | None = None
    prompt: PromptOptions = field(default_factory=PromptOptions)
    max_reasoning_tokens: int | None = None
    free_thought: bool = False
    """Whether the grammar lets the model open a thought first."""

    def for_api(self) -> RequestOptions:
        """For a request written to an API. Its author cannot see the template, and relies on us to present calls."""
        return replace(self, prompt=replace(self.prompt, shape_calls=True, teach_calls=True))


def checked_lookahead(value: object) -> int | None:
    """A fixed number of tokens to draft, or None for auto."""
    if isinstance(value, str) and value == "auto":
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) <= MAX_LOOKAHEAD:
        raise RequestError(f"lookahead is {shown(value)}; it must be auto, or an integer from 0 to {MAX_LOOKAHEAD}")
    return int(value)


def prompt_options(keywords: Mapping[str, Any]) -> PromptOptions:
    variables, tools, suffix = map(keywords.get, ("chat_template_kwargs", "tools", "suffix"))
    if not isinstance(variables, Mapping | None):
        raise RequestError(f"chat_template_kwargs is {shown(variables)}; it must be a dictionary")
    offer = checked_offer(tools, keywords.get("tool_choice"), flag(keywords, "parallel_tool_calls", default=True))
    if tools is not None and variables and "tools" in variables:
        raise RequestError("tools is also in chat_template_kwargs; give it once")
    if not isinstance(suffix, str | None):
        raise RequestError(f"suffix is {shown(suffix)}; it must be a string", option="suffix")
    effort, continuing = one_of(keywords, "reasoning_effort", EFFORTS), flag(keywords, "continue_final_message")
    return PromptOptions(variables or {}, offer, effort, continuing, suffix, shape_calls=tools is not None)


def flag(keywords: Mapping[str, Any], name: str, *, default: bool = False) -> bool:
    if not isinstance(value := keywords.get(name), bool | None):
        raise RequestError(f"{name} is {shown(value)}; it must be True or False", option=name)
    return default if value is None else value


def one_of(keywords: Mapping[str, Any], name: str, values: Sequence[str]) -> str | None:
    if (value := keywords.get(name)) is None or (isinstance(value, str) and value in values):
        return value
    raise RequestError(f"{name} is {shown(value)}; it must be one of {', '.join(values)}", option=name)


def count(keywords: Mapping[str, Any], name: str) -> int | None:
    if (value := keywords.get(name)) is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise RequestError(f"{name} is {shown(value)}; it must be an integer, 0 or more", option=name)
    return int(value)
