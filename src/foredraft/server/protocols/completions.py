"""OpenAI's `/v1/completions`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar

from fastapi import APIRouter
from pydantic import Field, field_validator, model_validator

from foredraft.results import Delta, TokenLogprob
from foredraft.server.admission import Admission
from foredraft.server.bodies import MAX_BODY_BYTES, Json
from foredraft.server.errors import ApiError
from foredraft.server.fields import Items, unsupported
from foredraft.server.hosting import Hosted
from foredraft.server.protocols.openai import ChoiceFields, ChoicesExchange
from foredraft.server.schemas import Alternatives
from foredraft.server.scores import finite, spelt, token_name
from foredraft.text import TextStream, Tokenizer
from foredraft.text.prompts import MAX_PREDICTION_CHARS

MAX_ECHOED = 2**21
DEFAULT_MAX_TOKENS = 16


def routes(admission: Admission) -> APIRouter:
    router = APIRouter()
    router.add_route("/v1/completions", admission.endpoint(CompletionFields, CompletionExchange), ["POST"])
    return router


class CompletionFields(ChoiceFields):
    prompt_fields: ClassVar[set[str]] = {"prompts", "suffix"}

    prompts: Items[Any] = Field(alias="prompt")
    suffix: str = ""
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int = 1

    @field_validator("prompts", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        for each in prompts:
            if not (isinstance(each, str) or (isinstance(each, list) and all(type(item) is int for item in each))):
                raise ValueError("it must be a string, a list of token ids, or a list of either")
        return prompts

    @model_validator(mode="after")
    def _can_be_honoured(self) -> CompletionFields:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", "ask for n choices with logprobs, and pick one")
        if self.echo and self.suffix:
            raise unsupported("echo with suffix", "give one of them", "echo")
        if len(self.suffix) > (most := MAX_BODY_BYTES // len(self.prompts)):  # it is tokenised with each prompt
            message = f"suffix is too long for {len(self.prompts)} prompts; give at most {most} characters"
            raise ApiError(message, param="suffix")
        return self

    @model_validator(mode="after")
    def _prediction_fits(self) -> CompletionFields:
        """Limit the prediction's total size: each prompt's choices copy it as they start, on the engine's thread."""
        if self.prediction and len(self.prediction.content) > (most := MAX_PREDICTION_CHARS // len(self.prompts)):
            message = f"prediction is too long for {len(self.prompts)} prompt(s); give at most {most} characters"
            raise ApiError(message, param="prediction")
        return self

    @property
    def choice_count(self) -> int:
        return self.n * len(self.prompts)


class CompletionExchange(ChoicesExchange):
    id_prefix = "cmpl-"

    def __init__(self, fields: CompletionFields, model: Hosted) -> None:
        session, scored = model.session, fields.logprobs if fields.echo else None
        own = {"logprobs": fields.logprobs, "prompt_logprobs": scored, "suffix": fields.suffix or None}
        keywords = model.keywords(fields.options() | own | {"reasoning_format": "inline"})
        options = session.options({"max_tokens": DEFAULT_MAX_TOKENS} | keywords)
        asked = [(given, choice) for given in fields.prompts for choice in session.choices(given, options, fields.n)]
        writers = [
            _Writer(fields, session.tokenizer, choice.tokens, given if isinstance(given, str) else None)
            for given, choice in asked
        ]
        super().__init__(fields, [choice for _, choice in asked], writers, "text_completion")
        self.live = fields.stream and scored is None  # a prompt's scores come with the result, and are sent first
        self.slow = fields.echo
        echoed = sum(choice.prompt_length for choice in self.choices) * (1 + (fields.logprobs or 0))
        if fields.echo and echoed > MAX_ECHOED:
            remedy = f"keep it to {MAX_ECHOED} with fewer prompts, choices or logprobs"
            raise ApiError(f"echo would list {echoed} tokens and alternatives; {remedy}", param="echo")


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
