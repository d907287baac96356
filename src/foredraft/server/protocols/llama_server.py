"""llama-server's `/infill`, `/tokenize` and `/detokenize`."""

from __future__ import annotations

import dataclasses
import re
import sys
import time
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter
from pydantic import Field

from foredraft.results import Delta, Result, Stats
from foredraft.server.admission import Admission
from foredraft.server.bodies import Json, encode_json
from foredraft.server.errors import ApiError, Dialect
from foredraft.server.exchange import Exchange, event, request_options
from foredraft.server.fields import Fields, Items, RequestFields
from foredraft.server.hosting import Hosted
from foredraft.server.schemas import GenerationFields, LlamaSamplingFields, TokenLimit, token_limit

PATHS = ("/infill", "/tokenize", "/detokenize")
MAX_TOKENIZED = 1_000_000
"""The most characters or tokens to convert. The tokenizer needs some 400 bytes for each."""

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 503: "unavailable_error"}
_SWITCHED_OFF = {
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
}
"""For each of llama.cpp's samplers that we have, the options that stand for leaving it out."""


def routes(admission: Admission) -> APIRouter:
    router = APIRouter()
    router.add_route("/infill", admission.endpoint(InfillFields, InfillExchange), ["POST"])
    router.add_route("/tokenize", admission.endpoint(TokenizeFields, tokenize), ["POST"])
    router.add_route("/detokenize", admission.endpoint(DetokenizeFields, detokenize), ["POST"])
    return router


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    if error.code == "context_length_exceeded":
        kind = "exceed_context_size_error"
    return {"error": {"code": error.status, "message": str(error), "type": kind}}


DIALECT = Dialect(error_body, "POST /infill, POST /tokenize or POST /detokenize", key_header="x-api-key")


class TokenizeFields(RequestFields):
    content: Annotated[str, Field(max_length=MAX_TOKENIZED)]
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


def tokenize(fields: TokenizeFields, model: Hosted) -> Json:
    tokenizer = model.session.tokenizer
    if fields.parse_special:
        tokens = tokenizer.encode(fields.content, fields.add_special)
    else:
        added = tokenizer.encode("", fields.add_special)  # a start token, and perhaps an end token
        tokens = [*added[:1], *tokenizer.encode_plain(fields.content, sys.maxsize), *added[1:]]
    if not fields.with_pieces:
        return {"tokens": tokens}
    entries = {token: {"id": token, "piece": _piece(tokenizer.token_bytes(token))} for token in set(tokens)}
    return {"tokens": [entries[token] for token in tokens]}


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)


class DetokenizeFields(RequestFields):
    tokens: Annotated[Items[int], Field(max_length=MAX_TOKENIZED)]


def detokenize(fields: DetokenizeFields, model: Hosted) -> Json:
    return {"content": model.session.detokenize(fields.tokens, special=True)}


class ExtraFile(Fields):
    filename: str = ""
    text: str


class InfillFields(GenerationFields, LlamaSamplingFields):
    prompt_fields: ClassVar[set[str]] = {"input_extra", "input_prefix", "prompt", "input_suffix"}
    unsupported: ClassVar[dict[str, str]] = {
        **GenerationFields.unsupported,
        **LlamaSamplingFields.unsupported,
        **dict.fromkeys(("n_probs", "n_cmpl", "n"), "use /v1/completions with suffix"),
        "lora": "start the server with --adapter",
    }
    neutral: ClassVar[dict[str, Any]] = LlamaSamplingFields.neutral | {"n_cmpl": 1, "n": 1}

    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = Field([])
    prompt: str = ""
    n_predict: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    n_indent: Annotated[int, Field(ge=0, le=1000)] = 0
    t_max_predict_ms: float = 0
    samplers: Items[str] | None = None
    cache_prompt: bool | None = None
    return_tokens: bool = False
    response_fields: Items[str] = Field([])

    def options(self) -> dict[str, Any]:
        keywords = self.sampling() | self.constraint()
        if self.samplers is not None:
            for sampler in _SWITCHED_OFF.keys() - self.samplers:
                keywords |= _SWITCHED_OFF[sampler]
            if "infill" in self.samplers:  # it drops all but the likeliest few tokens
                keywords["temperature"] = 0
        return keywords | {
            "max_tokens": token_limit(self.max_tokens if self.n_predict is None else self.n_predict),
            "use_cache": self.use_cache if self.cache_prompt is None else self.cache_prompt,
            "suffix": self.input_suffix,
            "reasoning_format": "inline",
        }


class InfillExchange(Exchange):
    id_prefix = "infill-"

    def __init__(self, fields: InfillFields, model: Hosted) -> None:
        extras = (f"{file.filename}\n{file.text}\n\n".lstrip("\n") for file in fields.input_extra)
        prefix = "".join([*extras, fields.input_prefix, fields.prompt])
        super().__init__(model.session.choices(prefix, request_options(model, fields.options()), 1), fields.stream)
        self.live = fields.stream or fields.n_indent > 0 or fields.t_max_predict_ms > 0
        self._fields = fields
        self._outdent = re.compile(rf"\n[ \t]{{0,{fields.n_indent - 1}}}(?=[^ \t])") if fields.n_indent else None
        self._text, self._tokens = "", list[int]()
        self._began, self._first_token = time.monotonic(), 0.0

    def cut(self, deltas: list[Delta]) -> list[Delta]:
        """End the reply at a line that is indented by less than `n_indent`, or at a line's end once time is up."""
        if not self.live:
            return deltas
        (delta,), now, sent = deltas, time.monotonic(), len(self._text)
        self._text, self._first_token = self._text + delta.text, self._first_token or now
        self._tokens += delta.token_ids
        ends = []
        if self._outdent and (line := self._outdent.search(self._text, max(self._text.rfind("\n", 0, sent), 0))):
            ends.append(line.end())
        if 0 < self._fields.t_max_predict_ms < 1000 * (now - self._first_token) and "\n" in delta.text:
            ends.append(self._text.index("\n", sent) + 1)
        if not ends:
            return deltas
        stats = Stats(self.choices[0].prompt_length, new_tokens=len(self._tokens))
        stats.prefill_seconds, stats.decode_seconds = self._first_token - self._began, now - self._first_token
        result = Result(self._text[: min(ends)], self._tokens, "length", None, None, stats)
        return [dataclasses.replace(delta, text=result.text[sent:], result=result)]

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> bytes:
        result = self.results[0]
        return encode_json(self._final(result.text, result.token_ids if self._fields.return_tokens else []))

    def progress(self, index: int, deltas: Sequence[Delta]) -> bytes:
        return b"".join(
            event({"index": 0, "content": delta.text, "tokens": delta.token_ids, "stop": False}) for delta in deltas
        )

    def closing(self) -> bytes:
        return event(self._final("", []))

    def failure(self, error: ApiError) -> bytes:
        return event(error_body(error))

    def _final(self, text: str, tokens: list[int]) -> Json:
        result, stats = self.results[0], self.results[0].stats
        timings = {
            "cache_n": stats.cached_tokens,
            **_timings("prompt", stats.prompt_tokens - stats.cached_tokens, stats.prefill_seconds),
            **_timings("predicted", stats.new_tokens, stats.decode_seconds),
            "draft_n": stats.drafted,
            "draft_n_accepted": stats.accepted,
        }
        answer = {
            **{"index": 0, "content": text, "tokens": tokens, "stop": True, "model": self._fields.model},
            "stop_type": "limit" if result.finish_reason == "length" else "word" if result.stop_string else "eos",
            "stopping_word": result.stop_string or "",
            "has_new_line": "\n" in result.text,
            "truncated": False,
            "tokens_predicted": stats.new_tokens,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_cached": stats.cached_tokens,
            "timings": timings,
        }
        by_path = answer | {f"timings/{name}": value for name, value in timings.items()}
        wanted = self._fields.response_fields
        return {path: by_path[path] for path in wanted if path in by_path} if wanted else answer


def _timings(phase: Literal["prompt", "predicted"], tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }
