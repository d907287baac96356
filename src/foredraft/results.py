"""What generation returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length"]

Origin: TypeAlias = Literal["accepted", "corrected", "bonus"]
"""A drafted token that was kept, the target's replacement for a wrong one, or the target's token past a draft's end."""

CallEnding: TypeAlias = Literal["whole", "cut", "broken"]
"""A call is cut when the reply runs out of tokens. A broken one went wrong, and its text follows as an `Answer`."""


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the raw model, with the likeliest tokens at its position, best first."""

    token_id: int
    logprob: float
    top: dict[int, float]


@dataclass
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    new_tokens: int = 0
    target_calls: int = 0
    """Passes of the target that gave tokens. Earlier chunks of a long prompt do not count."""
    drafted: int = 0
    """Positions that were guessed. A tree counts as its longest branch."""
    accepted: int = 0
    prefill_seconds: float = 0.0
    """From the start of work on the request to its first output."""
    decode_seconds: float = 0.0
    """Spent on the rounds after that, without any time that the reader took."""
    draft_rounds: int = 0
    """Passes of the target that had a draft to verify."""
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    """Drafted tokens that the request's `prediction` suggested, by whether they were kept."""
    reasoning_tokens: int = 0
    """New tokens that are inside thoughts, without their tags."""


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made. It can be put back as it is in an assistant message's `tool_calls`."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Answer:
    text: str


@dataclass(frozen=True)
class Markup:
    """The tags and white space around a thought, as `Result.text` has them."""

    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of a call's arguments. The pieces of a call that ends whole join to a JSON object."""

    index: int
    text: str
    ending: CallEnding | None = None
    """Set on the last piece."""


Part: TypeAlias = Thought | Answer | Markup | CallStart | CallArguments
"""A piece of a parsed reply, for protocols that stream it in blocks. Parts are not public."""


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    """Includes the token that stopped generation, which `text` leaves out."""
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob | None] | None
    """One per prompt token. The first is None, as nothing predicts it."""
    stats: Stats
    reasoning: str = ""
    content: str = ""
    """The answer: the text without its thoughts and tool calls."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None
    """The stop string that ended the reply, if one did."""


@dataclass(frozen=True)
class Delta:
    """What one round added. `text` can lag `token_ids` while a character or a possible stop string is incomplete."""

    text: str
    token_ids: list[int]
    origins: list[Origin]
    logprobs: list[TokenLogprob] | None
    result: Result | None = None
    """Set on the last delta only."""
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that this round completed."""
    parts: list[Part] = field(default_factory=list, repr=False)
