"""Encoding a chat so that only its template can write markers: a message that spells one stays ordinary text."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from functools import cached_property

import tokenizers

from foredraft.chat.markers import Markers, MaskedChat
from foredraft.chat.templates import Chat
from foredraft.text.encoder import WINDOW_CHARS, Encoder, TurnCache

_CHARS_PER_TOKEN = 8
"""More than usual text has. A rendering that outgrows the context at this rate is measured before it goes on."""


class ChatEncoder:
    """Encodes the chats of one template. `sample` is any of them, and `named` are tokens such as `bos_token`."""

    def __init__(self, encoder: Encoder, sample: Chat, named: Mapping[str, str]) -> None:
        self._encoder = encoder
        special = {text for text, token in encoder.added.items() if token.special}
        self._markers = Markers(sample, named, encoder.added, special)
        # Any text may give the unknown token.
        unknown = getattr(encoder.backend.model, "unk_token", None) or named.get("unk_token")
        self._marker_ids = {_id_of(text, encoder.backend): text for text in self._markers.tokens - {unknown}}

    def encode(self, chat: Chat, text: str, context: int, cache: TurnCache | None) -> list[int]:
        """The ids of `text`, which `chat` rendered. Unless a message spells a marker, they are the tokenizer's own."""
        parts = MaskedChat(chat, text, self._markers).split()
        if parts is None:
            ids = self._encoder.encode_turns(text, context, cache)
            parts = self._markers.pattern.split(text)
            # A normaliser can make a marker out of other characters, such as full-width ones.
            if sum(map(self._marker_ids.__contains__, ids)) <= len(parts) // 2:
                return ids
        aliases, encoder, meanings = self._aliased
        parts[1::2] = map(aliases.__getitem__, parts[1::2])
        ids = encoder.encode_turns("".join(parts), context, cache)
        return [meant for token in ids for meant in meanings.get(token, (token,))]

    @cached_property
    def _aliased(self) -> tuple[dict[str, str], Encoder, dict[int, list[int]]]:
        """A secret alias for each marker, an encoder that knows markers only by those, and what its ids mean in ours.

        Encoding the text between markers piece by piece would instead give each piece a prefix space.
        """
        original, secret = self._encoder.backend, secrets.token_hex(8)
        aliases = {text: f"\ufdd0{secret}{index}\ufdd0" for index, text in enumerate(self._markers.tokens)}
        backend = tokenizers.Tokenizer(original.model)  # which is shared, not copied
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added = {
            text: tokenizers.AddedToken(aliases[text], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if text in aliases
            else token
            for text, token in self._encoder.added.items()
        }
        backend.add_tokens(list(added.values()))
        # A model with a marker in its own vocabulary may still find it in text. It is then spelt out.
        meanings = {
            token: [piece.id for character in text for piece in original.model.tokenize(character)]
            for token, text in self._marker_ids.items()
            if original.model.token_to_id(text) is not None
        }
        meanings |= {_id_of(token.content, backend): [_id_of(text, original)] for text, token in added.items()}
        longest = max(self._encoder.max_token_chars, *map(len, aliases.values()))
        return aliases, Encoder(backend, self._encoder.name, longest), meanings


def _id_of(added: str, backend: tokenizers.Tokenizer) -> int:
    token = backend.token_to_id(added)
    assert token is not None
    return token


def render_within(chat: Chat, encoder: Encoder, context: int) -> str:
    """The text of a chat. Rendering stops early if the beginning alone overflows the context."""
    chars = max(_CHARS_PER_TOKEN * context, 2 * WINDOW_CHARS)
    while len(text := chat.render(chars)) == chars:
        encoder.refuse_overlong(text, context)
        chars *= 4
    return text
