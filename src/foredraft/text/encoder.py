"""Encoding text as token ids, in memory that the context bounds rather than the text."""

from __future__ import annotations

import re
import threading
from bisect import bisect_left
from contextlib import nullcontext
from functools import cached_property
from itertools import chain, pairwise
from typing import TypeAlias

import tokenizers

from foredraft.chat.markers import any_of
from foredraft.errors import ContextLengthError, RequestError, one_line

TurnCache: TypeAlias = dict["Encoder", dict[str, list[int]]]
"""The ids of each turn of a conversation's last prompt, kept so that its next prompt encodes only what is new."""

WINDOW_CHARS = 32_768
"""How much text is encoded at a time where the cuts do not matter. The library needs some 400 bytes a character."""
_WINDOW_OVERLAP = 1024
_CUT_TOKENS = 8
"""An allowance for the tokens that cutting a text adds, such as a prefix space."""
_LONG_TEXT = 4096
"""A text of more characters is encoded as a batch: only that call releases the GIL, but it starts a thread pool."""
_HUGE_TEXT = 1_000_000


def too_long(size: str, context: int) -> ContextLengthError:
    return ContextLengthError(
        f"the prompt has {size}, but the context holds {context} tokens including the reply; shorten the prompt"
    )


class Encoder:
    """The encoding half of a tokenizer. None of its tokens covers more than `max_token_chars` characters."""

    def __init__(self, backend: tokenizers.Tokenizer, name: str, max_token_chars: int) -> None:
        self.backend = backend
        self.name = name
        self.max_token_chars = max_token_chars
        self.added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        self._one_huge_text = threading.Lock()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        _check_unicode(text)
        try:
            if len(text) <= _LONG_TEXT:
                return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)
            with self._one_huge_text if len(text) > _HUGE_TEXT else nullcontext():
                return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        except Exception as error:  # the library raises nothing narrower
            raise self._failure(error) from error

    def encode_turns(self, text: str, context: int, cache: TurnCache | None) -> list[int]:
        """The ids that `encode` gives, unless they are far too many. What `cache` holds is not encoded again."""
        if cache is None:
            self.refuse_overlong(text, context)
            return self.encode(text)
        cuts = [found.start() for found in self._verbatim.finditer(text) if found[0] in self._separators]
        turns = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        known = cache.get(self, {})
        self.refuse_overlong("".join(turn for turn in turns if turn not in known), context)
        cache[self] = known = {turn: known[turn] if turn in known else self.encode(turn) for turn in set(turns)}
        return list(chain.from_iterable(map(known.__getitem__, turns)))

    def refuse_overlong(self, text: str, context: int) -> None:
        """Raise ContextLengthError for a text that is costly to encode and cannot fit, reading as little as it can.

        It counts tokens a window at a time, and errs low. A text that passes may still be a little too long.
        """
        if len(text) <= max(WINDOW_CHARS, context):
            return
        _check_unicode(text)
        error = too_long(f"at least {len(text)} characters", context)
        text = self._without_absorbed_spaces(text)
        if len(text) > context * self.max_token_chars:
            raise error
        start = tokens = 0
        counted: dict[str, tuple[int, int]] = {}  # the texts with the fewest tokens for their size repeat themselves
        while start < len(text):
            window = text[start : start + WINDOW_CHARS]
            if window not in counted:
                counted[window] = self._count(window)
            start, tokens = start + counted[window][0], tokens + counted[window][1]
            if tokens >= context:
                raise error

    def _count(self, window: str) -> tuple[int, int]:
        """A token boundary near the window's end, but clear of the cut's effects, and the tokens before it."""
        try:
            offsets = self.backend.encode_batch([window], add_special_tokens=False)[0].offsets
        except Exception as error:
            raise self._failure(error) from error
        tokens = bisect_left(offsets, (WINDOW_CHARS - _WINDOW_OVERLAP, 0))
        return offsets[tokens][0] if tokens < len(offsets) else len(window), max(tokens - _CUT_TOKENS, 0)

    def _without_absorbed_spaces(self, text: str) -> str:
        """Some added tokens swallow any amount of white space beside them."""
        parts = self._absorbing.split(text)
        for index in range(1, len(parts), 2):
            if self.added[parts[index]].lstrip:
                parts[index - 1] = parts[index - 1].rstrip()
            if self.added[parts[index]].rstrip:
                parts[index + 1] = parts[index + 1].lstrip()
        return "".join(parts)

    @cached_property
    def _absorbing(self) -> re.Pattern[str]:
        return any_of(text for text, token in self.added.items() if token.lstrip or token.rstrip)

    @cached_property
    def _verbatim(self) -> re.Pattern[str]:
        """The added tokens at which the library splits a text before it does anything else."""
        return any_of(text for text, token in self.added.items() if not token.normalized)

    @cached_property
    def _separators(self) -> frozenset[str]:
        """Those before which a text can be cut without changing its ids, as they ignore what comes before them."""
        plain = (text for text, token in self.added.items() if not (token.lstrip or token.single_word))
        return frozenset(text for text in plain if re.match(r"[^\w\s]", text))

    def _failure(self, error: Exception) -> RequestError:
        return RequestError(f"the tokenizer of {self.name} cannot encode the text ({one_line(error)})")


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the text has a lone surrogate (U+{ord(text[error.start]):04X}) at character {error.start}; "
            "pass valid Unicode"
        ) from None
