"""A checkpoint's tokenizer and chat template."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from foredraft.chat.templates import ChatTemplates
from foredraft.errors import RequestError, one_line
from foredraft.text.files import TokenizerFiles, read_tokenizer_files
from foredraft.text.spelling import Speller

# The most code points that Unicode normalisation composes into one.
_LONGEST_COMPOSITION = 4
_LONG_TEXT = 20_000
"""A text of more characters is encoded as a batch: only that call releases the GIL, but it starts a thread pool."""


class Tokenizer:
    """Converts between text and token ids, and renders chat messages. Safe to share between threads."""

    def __init__(self, files: TokenizerFiles, name: str) -> None:
        self._name = name
        self._backend = files.backend
        self._chat = ChatTemplates(files.templates, files.special_tokens, name)
        self._speller = Speller(self._backend.decoder)
        self._entries: dict[int, str] = {token: entry for entry, token in self._backend.get_vocab().items()}
        added = self._backend.get_added_tokens_decoder()
        self._added = frozenset(added)
        self._special = frozenset(token for token, entry in added.items() if entry.special)

        self.vocab_size: int = max(self._entries, default=-1) + 1
        """One more than the highest id. A model's embedding may be padded beyond it."""
        # GPT-2 names its end token nowhere but in transformers' code.
        eos = files.special_tokens.get("eos_token", "<|endoftext|>")
        self.eos_token_id: int | None = self._backend.token_to_id(eos)
        longest = max(map(len, self._entries.values()), default=1)
        self.max_token_chars: int = longest * (1 if self._backend.normalizer is None else _LONGEST_COMPOSITION)
        """No token covers more characters than this, leaving aside any that the tokenizer throws away."""

    @classmethod
    def load(cls, folder: Path, name: str) -> Tokenizer:
        """Read the tokenizer files in `folder`. Errors call the model `name`."""
        return cls(read_tokenizer_files(folder, name), name)

    @property
    def has_chat_template(self) -> bool:
        return self._chat.has_default

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text has a lone surrogate (U+{ord(text[error.start]):04X}) at character {error.start}; "
                "pass valid Unicode"
            ) from None
        try:
            if len(text) > _LONG_TEXT:
                return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
            return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # the library raises nothing narrower
            raise RequestError(f"the tokenizer of {self._name} cannot encode the text ({one_line(error)})") from error

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens and ids that are not in the vocabulary."""
        return str(self._backend.decode([token for token in ids if self.is_text(token)]))

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], template_kwargs: Mapping[str, Any] | None = None
    ) -> str:
        """The prompt for the assistant's next turn. `template_kwargs` are further variables for the template."""
        return self._chat.render(messages, template_kwargs)

    def is_text(self, token: int) -> bool:
        """Whether decoding shows `token`: it is neither special nor padding."""
        return token in self._entries and token not in self._special

    def token_bytes(self, token: int) -> bytes:
        """The bytes that `token` adds in mid-text; a special token's literal text; nothing for padding."""
        entry = self._entries.get(token)
        if entry is None:
            return b""
        return entry.encode() if token in self._special else self._speller.spell(entry)

    def special_id(self, text: str) -> int | None:
        """The special token that is written as `text`, if there is one."""
        return next((token for token in self._special if self._entries.get(token) == text), None)

    def shares_ids_with(self, other: Tokenizer) -> bool:
        """Whether the two vocabularies are the same, but for added tokens that only one of them has."""
        if len(other._entries) > len(self._entries):
            return other.shares_ids_with(self)
        extra = self._entries.keys() - other._entries.keys()
        return other._entries.items() <= self._entries.items() and extra <= self._added
