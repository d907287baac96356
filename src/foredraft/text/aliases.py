"""Encoding text in which some added tokens are ordinary characters, except where the caller puts them."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Sequence

import tokenizers

from foredraft.text.encoder import Encoder, TurnCache


class AliasedEncoder:
    """An encoder that knows some markers only by secret aliases.

    Encoding the text between markers piece by piece would instead give each piece a prefix space. Any text may give
    the `unknown` token.
    """

    def __init__(self, encoder: Encoder, markers: Collection[str], unknown: str | None) -> None:
        original, secret = encoder.backend, secrets.token_hex(8)
        self._aliases = aliases = {text: f"\ufdd0{secret}{index}\ufdd0" for index, text in enumerate(markers)}
        backend = tokenizers.Tokenizer(original.model)  # which is shared, not copied
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added = {
            text: tokenizers.AddedToken(aliases[text], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if text in aliases
            else token
            for text, token in encoder.added.items()
        }
        backend.add_tokens(list(added.values()))
        # A model with a marker in its own vocabulary may still find it in text. It is then spelt out.
        self._meanings = {
            id_of(text, original): [piece.id for character in text for piece in original.model.tokenize(character)]
            for text in markers
            if original.model.token_to_id(text) is not None and text != unknown
        }
        self._meanings |= {id_of(token.content, backend): [id_of(text, original)] for text, token in added.items()}
        self._encoder = Encoder(backend, encoder.name, max([encoder.max_token_chars, *map(len, aliases.values())]))

    def encode(self, parts: Sequence[str], context: int, cache: TurnCache | None = None) -> list[int]:
        """The ids of text and markers by turns."""
        text = "".join(self._aliases[part] if index % 2 else part for index, part in enumerate(parts))
        ids = self._encoder.encode_turns(text, context, cache)
        return [meant for token in ids for meant in self._meanings.get(token, (token,))]


def id_of(added: str, backend: tokenizers.Tokenizer) -> int:
    token = backend.token_to_id(added)
    assert token is not None
    return token
