"""An exchange: one HTTP request that is ready to run, with the parts of an answer that both routes share."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from foredraft.engine.request import Request
from foredraft.results import Delta, Result
from foredraft.server.errors import ApiError
from foredraft.server.schemas import CompletionFields, GenerationFields

Json: TypeAlias = dict[str, Any]

MAX_ECHOED = 2**21
_LOWEST_LOGPROB = -9999.0
"""JSON has no minus infinity. This is the stand-in that clients of OpenAI's API know."""


class Writer(Protocol):
    """Turns the deltas of one choice into entries of the answer's `choices`, without their `index`."""

    def opening(self) -> list[Json]:
        """The entries that a stream sends before the first token."""

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]: ...

    def whole(self, deltas: Sequence[Delta]) -> Json: ...


@dataclass
class Exchange:
    fields: GenerationFields
    choices: list[Request]
    """The engine's requests, `n` for each prompt."""
    writers: Sequence[Writer]
    id_prefix: str
    object: str
    live: bool
    """Whether a choice can be sent before it has ended."""
    results: dict[int, Result] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self.echoed = 0
        """The prompt tokens that the answer repeats, with their alternatives. They are slow to write, and large."""
        if isinstance(fields := self.fields, CompletionFields) and fields.echo:
            self.echoed = sum(choice.prompt_length for choice in self.choices) * (1 + (fields.logprobs or 0))
        if self.echoed > MAX_ECHOED:
            remedy = f"keep it to {MAX_ECHOED} with fewer prompts, choices or logprobs"
            raise ApiError(f"echo would list {self.echoed} tokens and alternatives; {remedy}", param="echo")

    def answer(self, choices: list[Json], **more: Any) -> Json:
        head = {"id": self.id, "object": self.object, "created": self._created, "model": self.fields.model}
        return head | {"choices": choices} | more

    def usage(self) -> Json:
        """The answer's `usage` field. A prompt counts once, however many choices it has."""
        stats = [result.stats for _, result in sorted(self.results.items())]
        prompts = stats[:: self.fields.n]
        prompt_tokens, new_tokens = sum(each.prompt_tokens for each in prompts), sum(each.new_tokens for each in stats)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(each.accepted_prediction_tokens for each in stats),
                "rejected_prediction_tokens": sum(each.rejected_prediction_tokens for each in stats),
            },
        }


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def token_name(spelling: bytes) -> str:
    """A token's text. One that holds part of a character is written as OpenAI writes it, so that names stay apart."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def spelt(deltas: Sequence[Delta], spell: Callable[[int], str]) -> list[Json]:
    """Each token's text and origin, for the `origins` extension."""
    pairs = (pair for delta in deltas for pair in zip(delta.token_ids, delta.origins, strict=True))
    return [{"text": spell(token), "origin": origin} for token, origin in pairs]
