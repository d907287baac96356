"""A chat's history, and building the next prompt from it."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from foredraft.errors import ContextLengthError

if TYPE_CHECKING:
    from foredraft.engine.session import Session
    from foredraft.text.encoder import TurnCache

logger = logging.getLogger("foredraft")

# The room kept for a reply of unknown length, unless that is over a quarter of the context.
_USUAL_REPLY_TOKENS = 1024


class Conversation:
    """The turns so far. Without a chat template they form one running text, which each reply continues."""

    def __init__(
        self, session: "Session", system: str | None, raw: bool, template_kwargs: dict[str, Any] | None
    ) -> None:
        if not raw and not session.has_chat_template:
            logger.info("The model has no chat template, so it continues the text as it is (--raw).")
        self._session = session
        self._system = system
        self._raw = raw or not session.has_chat_template
        self._template_kwargs = template_kwargs
        self._cache: TurnCache = {}
        self.turns: list[tuple[str, str]] = []
        """Each message with its reply, oldest first."""

    def prompt_for(self, message: str, max_tokens: int | None) -> list[int]:
        """The token ids of the history and a new message.

        It drops the oldest turns until there is room for a reply. A message that cannot fit at all drops none.
        """
        context = self._session.max_context
        room = min(_USUAL_REPLY_TOKENS, context // 4) if max_tokens is None else min(max_tokens, context // 2)

        @cache
        def prompt(dropped: int) -> list[int]:
            return self._tokenize(self.turns[dropped:], message)

        def fits(dropped: int) -> bool:
            try:
                return len(prompt(dropped)) + room <= context
            except ContextLengthError:
                return False

        # Most turns drop none or one, so the search starts there and doubles.
        fewest = most = 0
        while most < len(self.turns) and not fits(most):
            fewest, most = most + 1, min(2 * most or 1, len(self.turns))
        dropped = bisect_left(range(most), True, lo=fewest, key=fits)
        ids = prompt(dropped)
        if dropped:
            del self.turns[:dropped]
            turns = "the oldest turn" if dropped == 1 else f"the {dropped} oldest turns"
            logger.info("The context of %d tokens is full: dropped %s.", context, turns)
        return ids

    def _tokenize(self, turns: Sequence[tuple[str, str]], message: str) -> list[int]:
        if self._raw:
            opening = f"{self._system}\n\n" if self._system else ""
            return self._session.tokenize(opening + "".join(f"{said}{reply}\n" for said, reply in turns) + message)
        # An empty system message still counts: it replaces the one that many templates would add.
        messages = [] if self._system is None else [{"role": "system", "content": self._system}]
        for said, reply in turns:
            messages += [{"role": "user", "content": said}, {"role": "assistant", "content": reply}]
        messages.append({"role": "user", "content": message})
        return self._session.tokenize(messages, self._template_kwargs, cache=self._cache)
