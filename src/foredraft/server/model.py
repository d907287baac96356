"""The library as the server needs it. No other file here uses a private member of `LLM` or `Stream`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from foredraft.engine.scheduler import Load
from foredraft.engine.stream import Stream
from foredraft.llm import LLM
from foredraft.results import Delta
from foredraft.server.tools import detect_format
from foredraft.text import TextStream


class Choice:
    """One reply, which is checked and ready, and runs only when it is started and the model is stepped."""

    def __init__(self, stream: Stream) -> None:
        self.start: Callable[[], None] = stream._start
        self.poll: Callable[[], Delta | None] = stream._poll
        self.close: Callable[[], None] = stream.close


class ServedModel:
    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.tokenizer = llm._tokenizer
        self.step: Callable[[], bool] = llm._step
        self.load: Callable[[], Load] = llm._load
        self.call_format = detect_format(lambda messages, tools: self.tokenizer.render_chat(messages, {"tools": tools}))

    def choices(
        self, prompts: Sequence[Sequence[int]], options: Mapping[str, Any], count: int, grammar: str | None = None
    ) -> list[Choice]:
        """`count` for each prompt. They share one grammar and one prediction, which can be slow to prepare."""
        return [Choice(stream) for stream in self.llm._streams(prompts, options, choices=count, lark=grammar)]

    def speller(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """Given each token after the prompt in turn, it returns the characters that the token completes."""
        return TextStream(self.tokenizer, prompt, stop=()).push

    def special_id(self, text: str) -> int | None:
        """The special token that is written as `text`, if there is one."""
        hidden = [token for token in self.tokenizer.encode(text, False) if not self.tokenizer.is_text(token)]
        return next((token for token in hidden if self.tokenizer.token_bytes(token) == text.encode()), None)
