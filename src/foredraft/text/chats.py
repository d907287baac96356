"""Encoding a chat so that only its template can write markers: a message that spells one stays ordinary text."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from foredraft.chat.markers import Markers, MaskedChat
from foredraft.chat.templates import Chat
from foredraft.text.aliases import AliasedEncoder, id_of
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
        self._unknown = getattr(encoder.backend.model, "unk_token", None) or named.get("unk_token")
        self._marker_ids = {id_of(text, encoder.backend) for text in self._markers.tokens if text != self._unknown}

    def encode(self, chat: Chat, text: str, context: int, cache: TurnCache | None) -> list[int]:
        """The ids of `text`, which `chat` rendered. Unless a message spells a marker, they are the tokenizer's own."""
        parts = MaskedChat(chat, text, self._markers).split()
        if parts is None:
            ids = self._encoder.encode_turns(text, context, cache)
            parts = self._markers.pattern.split(text)
            # A normaliser can make a marker out of other characters, such as full-width ones.
            if sum(map(self._marker_ids.__contains__, ids)) <= len(parts) // 2:
                return ids
        return self._aliased.encode(parts, context, cache)

    @cached_property
    def _aliased(self) -> AliasedEncoder:
        return AliasedEncoder(self._encoder, self._markers.tokens, self._unknown)


def render_within(chat: Chat, encoder: Encoder, context: int) -> str:
    """The text of a chat. Rendering stops early if the beginning alone overflows the context."""
    chars = max(_CHARS_PER_TOKEN * context, 2 * WINDOW_CHARS)
    while len(text := chat.render(chars)) == chars:
        encoder.refuse_overlong(text, context)
        chars *= 4
    return text
