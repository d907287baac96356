"""A chat's history, and building the next prompt from it."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from foredraft.errors import ContextLengthError
from foredraft.results import Delta

if TYPE_CHECKING:
    from foredraft.engine.options import RequestOptions
    from foredraft.engine.request import Request
    from foredraft.engine.session import Session
    from foredraft.text.encoder import TurnCache

logger = logging.getLogger("foredraft")

# The room kept for a reply of unknown length, unless that is over a quarter of the context.
_USUAL_REPLY_TOKENS = 1024


class Turn(NamedTuple):
    """A message and its reply, whole and in its two parts."""

    message: str
    text: str
    reasoning: str
    content: str


class Conversation:
    """The turns so far. Without a chat template they form one running text, which each reply continues."""

    def __init__(self, session: "Session", system: str | None, raw: bool) -> None:
        if not raw and not session.has_chat_template:
            logger.info("The model has no chat template, so it continues the text as it is (--raw).")
        self._session = session
        self._system = system
        self._raw = raw or not session.has_chat_template
        self._cache: TurnCache = {}
        self.turns: list[Turn] = []
        """Oldest first."""

    def remember(self, message: str, deltas: Sequence[Delta]) -> None:
        parts = ((delta.text, delta.reasoning, delta.content) for delta in deltas)
        self.turns.append(Turn(message, *map("".join, zip(*parts, strict=True))))

    def opening(self, message: str) -> str | list[dict[str, str]]:
        """The prompt for a message that has no history."""
        return self._prompt([], message)

    def request_for(self, message: str, options: "RequestOptions") -> "Request":
        """A request for the reply to a new message.

        It drops the oldest turns until there is room for a reply. A message that cannot fit at all drops none.
        """
        context, max_tokens = self._session.max_context, options.sampling.max_tokens
        room = min(_USUAL_REPLY_TOKENS, context // 4) if max_tokens is None else min(max_tokens, context // 2)

        @cache
        def request(dropped: int) -> "Request":
            return self._session.request(self._prompt(self.turns[dropped:], message), options, self._cache)

        def fits(dropped: int) -> bool:
            try:
                return request(dropped).prompt_length + room <= context
            except ContextLengthError:
                return False

        # Most turns drop none or one, so the search starts there and doubles.
        fewest = most = 0
        while most < len(self.turns) and not fits(most):
            fewest, most = most + 1, min(2 * most or 1, len(self.turns))
        dropped = bisect_left(range(most), True, lo=fewest, key=fits)
        chosen = request(dropped)
        if dropped:
            del self.turns[:dropped]
            turns = "the oldest turn" if dropped == 1 else f"the {dropped} oldest turns"
            logger.info("The context of %d tokens is full: dropped %s.", context, turns)
        return chosen

    def _prompt(self, turns: Sequence[Turn], message: str) -> str | list[dict[str, str]]:
        if self._raw:
            opening = f"{self._system}\n\n" if self._system else ""
            return opening + "".join(f"{turn.message}{turn.text}\n" for turn in turns) + message
        # An empty system message still counts: it replaces the one that many templates would add.
        messages = [] if self._system is None else [{"role": "system", "content": self._system}]
        for turn in turns:
            thought = {"reasoning_content": turn.reasoning} if turn.reasoning else {}
            messages.append({"role": "user", "content": turn.message})
            messages.append({"role": "assistant", "content": turn.content, **thought})
        return [*messages, {"role": "user", "content": message}]
