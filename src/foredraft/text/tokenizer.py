"""A checkpoint's tokenizer and chat template."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from foredraft.chat.templates import ChatTemplates
from foredraft.text.chats import ChatEncoder, render_within
from foredraft.text.encoder import Encoder, TurnCache
from foredraft.text.files import TokenizerFiles, read_tokenizer_files
from foredraft.text.spelling import Speller

# The most code points that Unicode normalisation composes into one.
_LONGEST_COMPOSITION = 4


class Tokenizer:
    """Converts between text and token ids, and renders chat messages. Safe to share between threads."""

    def __init__(self, files: TokenizerFiles, name: str) -> None:
        self._backend = files.backend
        self._chat = ChatTemplates(files.templates, files.special_tokens, name)
        self._named_tokens = files.special_tokens
        self._chat_encoders: dict[str, ChatEncoder] = {}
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
        self._encoder = Encoder(self._backend, name, self.max_token_chars)

    @classmethod
    def load(cls, folder: Path, name: str) -> Tokenizer:
        """Read the tokenizer files in `folder`. Errors call the model `name`."""
        return cls(read_tokenizer_files(folder, name), name)

    @property
    def has_chat_template(self) -> bool:
        return self._chat.has_default

    def encode(self, text: str, add_special_tokens: bool = True, context: int | None = None) -> list[int]:
        """The ids of a text, in which special tokens count as such. One far beyond `context` is refused cheaply."""
        if context is not None:
            self._encoder.refuse_overlong(text, context)
        return self._encoder.encode(text, add_special_tokens)

    def encode_chat(
        self, messages: object, template_kwargs: Mapping[str, Any] | None, context: int, cache: TurnCache | None = None
    ) -> list[int]:
        """The ids of what `render_chat` gives, except that markers in the messages are ordinary text.

        The template writes whatever special tokens the model expects, so no BOS is added.
        """
        chat = self._chat.chat(messages, template_kwargs)
        text = render_within(chat, self._encoder, context)
        if chat.template not in self._chat_encoders:
            self._chat_encoders[chat.template] = ChatEncoder(self._encoder, chat, self._named_tokens)
        return self._chat_encoders[chat.template].encode(chat, text, context, cache)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens and ids that are not in the vocabulary."""
        return str(self._backend.decode([token for token in ids if self.is_text(token)]))

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], template_kwargs: Mapping[str, Any] | None = None
    ) -> str:
        """The prompt for the assistant's next turn. `template_kwargs` are further variables for the template."""
        return self._chat.chat(messages, template_kwargs).render()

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
        """Whether each id means the same in both vocabularies, but for added tokens that only one of them has."""
        ours, theirs = self._entries, other._entries
        if not (ours.keys() - theirs.keys() <= self._added and theirs.keys() - ours.keys() <= other._added):
            return False
        respelled = (token for token, entry in ours.items() if theirs.get(token, entry) != entry)
        return all(self._meaning(token) == other._meaning(token) for token in respelled)

    def _meaning(self, token: int) -> bytes:
        """GGUF's converter writes an added token with spaces in place of SentencePiece's mark."""
        entry = self._entries[token]
        return self._speller.spell(entry.replace("▁", " ") if token in self._added else entry)
