"""An exchange is one request to generate, ready to run. Each protocol's subclass writes the answer in its own form."""

from __future__ import annotations

import dataclasses
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from foredraft.engine.options import RequestOptions
from foredraft.engine.request import Request
from foredraft.results import Delta, Result, Stats
from foredraft.server.bodies import Json, encode_json
from foredraft.server.errors import ApiError
from foredraft.server.hosting import Hosted


class Exchange(ABC):
    """The engine's requests, and the bytes that a client gets for their deltas. `Reply` runs it and sends them."""

    id_prefix: ClassVar[str]
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"

    def __init__(self, choices: Sequence[Request], stream: bool, per_prompt: int = 1) -> None:
        self.choices = choices
        """The engine's requests, `per_prompt` for each prompt."""
        self.stream = stream
        self.live = stream
        """Whether each delta is wanted at once, rather than with the last of its choice."""
        self.slow = False
        """Whether `progress` can take long enough to need a thread."""
        self.id = self.id_prefix + secrets.token_hex(12)
        self.created = int(time.time())
        self.results: dict[int, Result] = {}
        self._per_prompt = per_prompt

    @abstractmethod
    def whole(self, deltas: Sequence[Sequence[Delta]]) -> bytes:
        """The body of an answer that is not streamed, from the deltas of each choice. It runs in a thread."""

    def opening(self) -> bytes:
        """What a stream sends before the first token."""
        return b""

    @abstractmethod
    def progress(self, index: int, deltas: Sequence[Delta]) -> bytes:
        """What a stream sends for the next deltas of a choice."""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def closing(self) -> bytes:
        """What a stream sends once every choice has ended."""
        return b""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """What a stream sends instead of `closing` when it fails, too late for a status."""

    def cut(self, deltas: list[Delta]) -> list[Delta]:
        """The deltas to use. A protocol with stopping rules of its own ends a choice by giving the last a result."""
        return deltas

    def totals(self) -> Stats:
        """The sums over the finished choices. A prompt counts once, however many choices it has."""
        stats = [result.stats for _, result in sorted(self.results.items())]
        prompts = stats[:: self._per_prompt]
        counted = {field.name: stats for field in dataclasses.fields(Stats)}
        counted |= {"prompt_tokens": prompts, "cached_tokens": prompts}
        return Stats(**{name: sum(getattr(each, name) for each in among) for name, among in counted.items()})


def request_options(model: Hosted, keywords: Mapping[str, Any]) -> RequestOptions:
    """Check a request's keywords. Those that are None take the server's defaults."""
    return model.session.options(model.keywords(keywords))


def chat_choices(model: Hosted, messages: Sequence[Json], keywords: Mapping[str, Any], count: int = 1) -> list[Request]:
    """The engine's requests for replies to a conversation."""
    if not model.session.has_chat_template:
        message = f"{model.name} has no chat template; use /v1/completions, or start the server with --chat-template"
        raise ApiError(message, code="no_chat_template")
    return model.session.choices(messages, request_options(model, keywords).for_api(), count)


def event(data: Json) -> bytes:
    """A server-sent event with no name."""
    return b"data: " + encode_json(data) + b"\n\n"


def named_event(data: Json) -> bytes:
    """A server-sent event that is named after its `type`."""
    return b"event: %b\n%b" % (data["type"].encode(), event(data))
