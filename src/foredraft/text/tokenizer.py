"""A checkpoint's tokenizer and chat template."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from foredraft.chat.templates import ChatTemplates
from foredraft.errors import ForedraftError
from foredraft.text.aliases import AliasedEncoder
from foredraft.text.chats import ChatEncoder, render_within
from foredraft.text.encoder import Encoder, TurnCache
from foredraft.text.files import TokenizerFiles, read_tokenizer_files
from foredraft.text.infill import InfillTokens, find_infill_tokens
from foredraft.text.spelling import Speller

# The most code points that Unicode normalisation composes into one.
_LONGEST_COMPOSITION = 4
_LEAD = "\N{WHITE SMILING FACE}"
"""Joins no token that follows it, so it can take the space that SentencePiece puts before a text."""
_REPLY = "A sample reply."


class Tokenizer:
    """Converts between text and token ids, and renders chat messages. Safe to share between threads."""

    def __init__(self, files: TokenizerFiles, name: str) -> None:
        self._backend = files.backend
        self._chat = ChatTemplates(files.templates, files.special_tokens, name)
        self._named_tokens = files.special_tokens
        self._chat_encoders: dict[str, ChatEncoder] = {}
        self.response_template = files.response_template
        self._speller = Speller(self._backend.decoder)
        vocabulary = self._backend.get_vocab()
        self._entries: dict[int, str] = {token: entry for entry, token in vocabulary.items()}
        self.infill: InfillTokens | None = find_infill_tokens(vocabulary, files.infill_ids)
        added = self._backend.get_added_tokens_decoder()
        self._added = frozenset(added)
        self._special = frozenset(token for token, entry in added.items() if entry.special)
        self.added_ids: Mapping[str, int] = {entry.content: token for token, entry in added.items()}
        self.special_ids: Mapping[str, int] = {added[token].content: token for token in sorted(self._special)}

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

    @property
    def chat_template(self) -> str:
        """The usual template's text, which is empty if there is none."""
        return self._chat.default

    def with_chat_template(self, source: str) -> Tokenizer:
        """A tokenizer that has this template in place of all of the checkpoint's. It shares the vocabulary."""
        other = copy(self)
        vars(other).update(_chat=self._chat.replaced_by(source), response_template=None)
        return other

    def encode(self, text: str, add_special_tokens: bool = True, context: int | None = None) -> list[int]:
        """The ids of a text, in which special tokens count as such. One far beyond `context` is refused cheaply."""
        if context is not None:
            self._encoder.refuse_overlong(text, context)
        return self._encoder.encode(text, add_special_tokens)

    def encode_plain(self, text: str, context: int) -> list[int]:
        """The ids of a text in which special tokens, and those for filling in the middle, are ordinary characters."""
        return self._plain.encode([text], context)

    def encode_inside(self, text: str, encode: Callable[[str], list[int]] | None = None) -> list[int]:
        """The ids of a text that follows another, so that it gains no space."""
        encode = encode or self._encoder.encode
        if not self.adds_space:
            return encode(text)
        lead, ids = encode(_LEAD), encode(_LEAD + text)
        return ids[len(lead) :] if ids[: len(lead)] == lead else encode(text)

    @cached_property
    def adds_space(self) -> bool:
        """Whether encoding puts a space before a text, as SentencePiece does."""
        return b"".join(map(self.token_bytes, self._encoder.encode("a"))).startswith(b" ")

    def encode_chat(
        self,
        messages: object,
        template_kwargs: Mapping[str, Any] | None,
        context: int,
        cache: TurnCache | None = None,
        continuing: bool = False,
    ) -> list[int]:
        """The ids of what `render_chat` gives, except that markers in the messages are ordinary text.

        The template writes whatever special tokens the model expects, so no BOS is added.
        """
        chat = self._chat.chat(messages, template_kwargs, continuing)
        text = render_within(chat, self._encoder, context)
        if chat.template not in self._chat_encoders:
            self._chat_encoders[chat.template] = ChatEncoder(self._encoder, chat, self._named_tokens)
        return self._chat_encoders[chat.template].encode(chat, text, context, cache)

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of `ids`, without those that are not in the vocabulary. Special tokens show only if `special`."""
        shown = self._entries.__contains__ if special else self.is_text
        return str(self._backend.decode(list(filter(shown, ids)), skip_special_tokens=not special))

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], template_kwargs: Mapping[str, Any] | None = None
    ) -> str:
        """The prompt for the assistant's next turn. `template_kwargs` are further variables for the template."""
        return self._chat.chat(messages, template_kwargs).render()

    def _closing_tokens(self) -> list[int]:
        """The special tokens that the chat template writes straight after a finished reply."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}]
        try:
            _, found, after = self.render_chat(chat, {"add_generation_prompt": False}).rpartition(_REPLY)
            tokens = self.encode(after, add_special_tokens=False) if found else []
        except ForedraftError:  # no template, or a broken one, which is reported when a chat needs it
            return []
        return list(takewhile(lambda t: not self.is_text(t), (t for t in tokens if self.token_bytes(t).strip())))

    def with_end_of_turn(self, ends: frozenset[int]) -> frozenset[int]:
        """End tokens, with the one that the chat template closes a reply with if they lack it."""
        closing = self._closing_tokens()
        return ends if ends.intersection(closing) else ends.union(closing[:1])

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
        return self.special_ids.get(text)

    def shares_ids_with(self, other: Tokenizer) -> bool:
        """Whether each id means the same in both vocabularies, but for added tokens that only one of them has."""
        ours, theirs = self._entries, other._entries
        if not (ours.keys() - theirs.keys() <= self._added and theirs.keys() - ours.keys() <= other._added):
            return False
        respelled = (token for token, entry in ours.items() if theirs.get(token, entry) != entry)
        return all(self._meaning(token) == other._meaning(token) for token in respelled)

    @cached_property
    def _plain(self) -> AliasedEncoder:
        ends = self.infill.ends if self.infill else frozenset()
        markers = [text for text, token in self.added_ids.items() if token in self._special or token in ends]
        unknown = getattr(self._backend.model, "unk_token", None) or self._named_tokens.get("unk_token")
        return AliasedEncoder(self._encoder, markers, unknown)

    def _meaning(self, token: int) -> bytes:
        """GGUF's converter writes an added token with spaces in place of SentencePiece's mark."""
        entry = self._entries[token]
        return self._speller.spell(entry.replace("▁", " ") if token in self._added else entry)
