"""Mapping the target's tokens to a draft model's vocabulary, and the draft's logits back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from foredraft.core import Array
from foredraft.sampling import to_host
from foredraft.text import Tokenizer

_STAND_IN = 0
"""What the draft sees for a token that it has no way to spell. That can only cost it a guess."""


class Vocabulary(Protocol):
    stretch: int
    """The most draft tokens for each of the target's, over a whole text, that memory is set aside for."""

    def to_draft(self, tokens: Iterable[int]) -> list[int]:
        """At least one draft token for each of the target's, whatever its neighbours."""

    def to_target(self, logits: Array) -> Array: ...


class SameVocabulary:
    """The same ids, though either embedding may be padded further than the other."""

    stretch = 1

    def __init__(self, draft_size: int) -> None:
        self._draft_size = draft_size

    def to_draft(self, tokens: Iterable[int]) -> list[int]:
        return [token if token < self._draft_size else _STAND_IN for token in tokens]

    def to_target(self, logits: Array) -> Array:
        return logits


class ReducedVocabulary(SameVocabulary):
    """A head that reads any of the target's tokens, and scores only those with these `ids`."""

    def __init__(self, ids: Array, target_size: int) -> None:
        super().__init__(target_size)
        self.ids = ids

    def to_target(self, logits: Array) -> Array:
        scores = np.full(self._draft_size, -np.inf, np.float32)
        scores[self.ids] = to_host(logits)
        return scores


class TranslatedVocabulary:
    """Matches tokens by their bytes. A draft token's probability goes to the longest target token that begins it.

    The result is a true distribution over the target's ids, and drafts are drawn from it, so every verifier is exact.
    """

    stretch = 4

    def __init__(self, target: Tokenizer, target_size: int, draft: Tokenizer, draft_size: int) -> None:
        self._target = target
        self._target_size = target_size
        self._draft_ids = _ids_by_bytes(draft, draft_size)
        self._spellings: dict[int, list[int]] = {}
        target_ids = _ids_by_bytes(target, target_size)
        if target.eos_token_id in range(target_size) and draft.eos_token_id is not None:
            target_ids[draft.token_bytes(draft.eos_token_id)] = int(target.eos_token_id or 0)
        starts = (_longest_start(draft.token_bytes(token), target_ids) for token in range(draft_size))
        # One bin past the vocabulary collects the tokens that have no counterpart.
        self._bins = np.array([target_ids.get(start, target_size) for start in starts])

    def to_draft(self, tokens: Iterable[int]) -> list[int]:
        return [piece for token in tokens for piece in self._spell(token)]

    def to_target(self, logits: Array) -> Array:
        logits = to_host(logits)
        with np.errstate(all="ignore"):  # the pipeline deals with zeros and NaN
            weights = np.bincount(self._bins, np.exp(logits - logits.max()), self._target_size + 1)
            return np.log(weights[:-1].astype(np.float32))

    def _spell(self, token: int) -> list[int]:
        if token not in self._spellings:
            rest, pieces = self._target.token_bytes(token), []
            while rest:
                start = _longest_start(rest, self._draft_ids)
                pieces.append(self._draft_ids.get(start, _STAND_IN))
                rest = rest[len(start) or 1 :]
            self._spellings[token] = pieces or [_STAND_IN]
        return self._spellings[token]


def _ids_by_bytes(tokenizer: Tokenizer, size: int) -> dict[bytes, int]:
    """Where two tokens spell the same, the later wins: byte-fallback tokens come early and are the rarer."""
    return {spelling: token for token in range(size) if (spelling := tokenizer.token_bytes(token))}


def _longest_start(text: bytes, known: Mapping[bytes, int]) -> bytes:
    while text and text not in known:
        text = text[:-1]
    return text
