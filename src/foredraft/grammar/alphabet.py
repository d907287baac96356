"""A model's vocabulary, in the shape that llguidance's `TokenizerWrapper` reads."""

from __future__ import annotations

from foredraft.errors import RequestError
from foredraft.text import Tokenizer

_END = b"<end of the grammar>"
_LOOKAHEAD_BYTES = 2048
"""A mask needs only the first of the forced tokens, so a long forced text is not tokenised whole at every step."""
_LEADS = ("", "\n")
"""SentencePiece puts a space before a text's first word, so the text is also tried after something else."""


class Alphabet:
    """Each token's bytes, exactly as the text will have them. Special tokens have none, so no pattern matches them.

    Its end token is one past the model's last, as each request has end tokens of its own, or none.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = [*map(tokenizer.token_bytes, range(vocab_size)), _END]
        self.eos_token_id = vocab_size
        text_ids = [token for token in range(vocab_size) if tokenizer.is_text(token) and token not in eos_ids]
        self.special_token_ids = sorted(set(range(vocab_size + 1)).difference(text_ids))
        self._spellings = {token: self.tokens[token] for token in text_ids}
        # Where two tokens spell the same, the later wins: byte-fallback tokens come early and are the rarer.
        self._ids = {spelling: token for token, spelling in self._spellings.items()}
        self._longest = max(map(len, self._ids), default=1)

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for a text that the grammar forces: the tokenizer's own choice, wherever that spells it exactly."""
        text = text[:_LOOKAHEAD_BYTES].decode(errors="ignore").encode()
        for lead in _LEADS:
            try:
                tokens = self._tokenizer.encode(lead + text.decode(), add_special_tokens=False)
            except RequestError:
                break
            if (ending := self._ending(tokens, text)) is not None:
                return ending
        return self._longest_first(text)

    def _ending(self, tokens: list[int], text: bytes) -> list[int] | None:
        """The last few of `tokens`, if they spell `text`."""
        start, end = len(tokens), len(text)
        while start and end:
            start -= 1
            spelling = self._spellings.get(tokens[start])
            if spelling is None or not text.endswith(spelling, 0, end):
                return None
            end -= len(spelling)
        return None if end else tokens[start:]

    def _longest_first(self, text: bytes) -> list[int]:
        """Tokenise by longest match, for text that the tokenizer would normalise or read as a special token."""
        tokens, start = [], 0
        while start < len(text):
            piece = text[start : start + self._longest]
            while piece and piece not in self._ids:
                piece = piece[:-1]
            if not piece:
                break
            tokens.append(self._ids[piece])
            start += len(piece)
        return tokens
