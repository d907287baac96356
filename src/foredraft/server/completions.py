"""`/v1/completions`: turning its fields into requests, and their deltas into its answer."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from foredraft.engine.session import Session
from foredraft.results import Delta, TokenLogprob
from foredraft.server.exchange import Exchange, Json, finite, spelt, token_name
from foredraft.server.schemas import CompletionFields
from foredraft.text import TextStream, Tokenizer


def completion_exchange(fields: CompletionFields, session: Session) -> Exchange:
    scores_prompt = fields.echo and fields.logprobs is not None
    options = fields.options() | {"logprobs": fields.logprobs}
    if scores_prompt:
        options["prompt_logprobs"] = fields.logprobs
    prompts = [session.tokenize(given) for given in fields.prompts]
    checked = session.options(options)
    choices = [choice for ids in prompts for choice in session.choices(ids, checked, fields.n)]
    writers = [
        _Writer(fields, session.tokenizer, ids, given if isinstance(given, str) else None)
        for ids, given in zip(prompts, fields.prompts, strict=True)
        for _ in range(fields.n)
    ]
    # A prompt's scores come with the result, and have to be sent first.
    return Exchange(fields, choices, writers, "cmpl", "text_completion", live=fields.stream and not scores_prompt)


class _Writer:
    def __init__(self, fields: CompletionFields, tokenizer: Tokenizer, prompt: list[int], given: str | None) -> None:
        """`given` is the prompt as the client wrote it, unless that was as token ids."""
        self._fields = fields
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._given = given
        self._spell = TextStream(tokenizer, prompt).push
        self._echoing = fields.echo
        self._offset = 0

    def opening(self) -> list[Json]:
        return []

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        chunk = self.whole(deltas)
        return [chunk] if any(chunk.values()) else []

    def whole(self, deltas: Sequence[Delta]) -> Json:
        result, pieces = deltas[-1].result, spelt(deltas, self._spell)
        text = "".join(delta.text for delta in deltas)
        tokens = [token for delta in deltas for token in delta.token_ids]
        scores: list[TokenLogprob | None] = [score for delta in deltas for score in delta.logprobs or ()]
        lengths = [len(piece["text"]) for piece in pieces]
        if self._echoing:
            self._echoing = False
            echo, echo_lengths = self._echo()
            text, tokens, lengths = echo + text, self._prompt + tokens, echo_lengths + lengths
            scores[:0] = (result and result.prompt_logprobs) or []
        return {
            "text": text,
            "logprobs": None if self._fields.logprobs is None else self._logprobs(tokens, scores, lengths),
            "finish_reason": result.finish_reason if result else None,
        } | ({"origins": pieces} if self._fields.origins else {})

    def _echo(self) -> tuple[str, list[int]]:
        """The prompt's text, and how many of its characters each token completes."""
        tokenizer, spell = self._tokenizer, TextStream(self._tokenizer, []).push
        pieces, offset = [], 0
        for token in self._prompt:
            piece = spell(token) if tokenizer.is_text(token) else tokenizer.token_bytes(token).decode()
            if self._given is not None and not self._given.startswith(piece, offset) and not tokenizer.is_text(token):
                piece = ""  # the tokenizer added it
            pieces.append(piece)
            offset += len(piece)
        return "".join(pieces) if self._given is None else self._given, [len(piece) for piece in pieces]

    def _logprobs(self, tokens: list[int], scores: list[TokenLogprob | None], lengths: list[int]) -> Json:
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [score and finite(score.logprob) for score in scores],
            "top_logprobs": [score and self._top(score) for score in scores],
            "text_offset": offsets,
        }

    def _top(self, score: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two with the same name, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (*score.top.items(), (score.token_id, score.logprob)):
            top.setdefault(self._name(token), finite(logprob))
        return top

    def _name(self, token: int) -> str:
        return token_name(self._tokenizer.token_bytes(token))
