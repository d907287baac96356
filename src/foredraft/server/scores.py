"""Tokens with their log-probabilities and origins, as the protocols write them in JSON."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from foredraft.results import Delta
from foredraft.server.bodies import Json
from foredraft.text import Tokenizer

_LOWEST_LOGPROB = -9999.0
"""JSON has no minus infinity. This is the stand-in that clients of OpenAI's API know."""


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def token_name(spelling: bytes) -> str:
    """A token's text. One that holds part of a character is written as OpenAI writes it, so that names stay apart."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def scored_tokens(deltas: Sequence[Delta], tokenizer: Tokenizer) -> list[Json]:
    """Each token of the text with its alternatives, in the form that OpenAI's chat and Ollama share."""

    def entry(token: int, logprob: float) -> Json:
        spelling = tokenizer.token_bytes(token)
        return {"token": token_name(spelling), "logprob": finite(logprob), "bytes": list(spelling)}

    return [
        entry(score.token_id, score.logprob) | {"top_logprobs": [entry(*each) for each in score.top.items()]}
        for delta in deltas
        for score in delta.logprobs or ()
        if tokenizer.is_text(score.token_id)
    ]


def spelt(deltas: Sequence[Delta], spell: Callable[[int], str]) -> list[Json]:
    """Each token's text and origin, for the `origins` extension."""
    pairs = (pair for delta in deltas for pair in zip(delta.token_ids, delta.origins, strict=True))
    return [{"text": spell(token), "origin": origin} for token, origin in pairs]
