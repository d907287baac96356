"""Turns tokens into text as they arrive, holding back what may still become a character or a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from itertools import islice

from foredraft.text.tokenizer import Tokenizer

# An unfinished UTF-8 character has at most three bytes, so it spans at most three tokens.
_PROMPT_TAIL = 3


class TextStream:
    """An incremental detokeniser for the text after a prompt. A token's cost does not grow with the text."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._stop = [string for string in stop if string]
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stop_string: str | None = None
        """The one that has appeared, if any. The text ends before it."""

        tail = list(islice(filter(tokenizer.is_text, reversed(prompt_ids)), _PROMPT_TAIL))
        self._at_start = not tail
        # A prompt given as ids can end inside a character, which the output then completes.
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, reversed(tail))))

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def unreleased(self) -> int:
        """How many characters are held back, counting an unfinished one."""
        return len(self._held) + bool(self._utf8.getstate()[0])

    def push(self, token: int, may_stop: bool = True) -> str:
        """Add a token, and return the text that is now certain. Unless it `may_stop`, it completes no stop string."""
        if self.stopped or not self._tokenizer.is_text(token):
            return ""
        text = self._held + self._utf8.decode(self._bytes_of(token))
        matches = [(start, string) for string in self._stop if (start := text.find(string)) >= 0]
        if matches and may_stop:
            (end, self.stop_string), self._held = min(matches), ""
            return text[:end]
        certain = self._start_of_partial_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """Release the text held back for a stop string that never came. An unfinished character is dropped."""
        held, self._held = self._held, ""
        return held

    def _bytes_of(self, token: int) -> bytes:
        if self._at_start:
            self._at_start = False
            # SentencePiece marks the first word with a space that is not part of the text.
            alone = self._tokenizer.decode([token])
            if "\N{REPLACEMENT CHARACTER}" not in alone:
                return alone.encode()
        return self._tokenizer.token_bytes(token)

    def _start_of_partial_stop(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts."""
        # One that has been let through must not be found again.
        passed = max((text.rfind(string) for string in self._stop), default=-1)
        for start in range(passed + 1, len(text)):
            ending = text[start:]
            if any(string.startswith(ending) for string in self._stop):
                return start
        return len(text)
