"""What OpenAI's routes share: the form of errors, and the fields and answers of the two that have `choices`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field, field_validator

from foredraft.engine.request import Request
from foredraft.results import Delta
from foredraft.server.bodies import Json, encode_json
from foredraft.server.errors import ApiError, Dialect
from foredraft.server.exchange import Exchange, event
from foredraft.server.fields import Fields
from foredraft.server.schemas import GenerationFields, TokenLimit, token_limit

MAX_N = 32

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_DONE = b"data: [DONE]\n\n"


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


DIALECT = Dialect(error_body, "POST /v1/chat/completions, POST /v1/completions, POST /v1/responses or GET /v1/models")


class StreamOptions(Fields):
    include_usage: bool = False


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError('give each part as {"type": "text", "text": "..."}')
        return "".join(part["text"] for part in content)


class ChoiceFields(GenerationFields):
    """The fields that both completion routes take."""

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    stream_options: StreamOptions = StreamOptions()
    prediction: Prediction | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    origins: bool = False

    @property
    def choice_count(self) -> int:
        return self.n

    def options(self) -> dict[str, Any]:
        """These fields as keywords of `LLM.generate`."""
        limits = (self.n_predict, self.max_completion_tokens, self.max_tokens)
        return self.sampling() | {
            "max_tokens": token_limit(next((limit for limit in limits if limit is not None), None)),
            "prediction": self.prediction.content if self.prediction else None,
            **self.constraint(),
        }


class Writer(Protocol):
    """Turns the deltas of one choice into entries of the answer's `choices`, without their `index`."""

    def opening(self) -> list[Json]:
        """The entries that a stream sends before the first token."""

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]: ...

    def whole(self, deltas: Sequence[Delta]) -> Json: ...


class ChoicesExchange(Exchange):
    def __init__(self, fields: ChoiceFields, choices: Sequence[Request], writers: Sequence[Writer], kind: str) -> None:
        super().__init__(choices, fields.stream, fields.n)
        self._writers = writers
        self._head = {"id": self.id, "object": kind, "created": self.created, "model": fields.model}
        self._streams_usage = fields.stream_options.include_usage

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> bytes:
        # A choice at a time, as no other thread runs while JSON is encoded.
        choices = [encode_json({"index": at} | each.whole(deltas[at])) for at, each in enumerate(self._writers)]
        head, _, tail = encode_json(self._head | {"choices": [], "usage": self._usage()}).partition(b'"choices":[')
        return b'%b"choices":[%b]%b' % (head, b",".join(choices), tail[1:])

    def opening(self) -> bytes:
        return b"".join(self._chunks(index, writer.opening()) for index, writer in enumerate(self._writers))

    def progress(self, index: int, deltas: Sequence[Delta]) -> bytes:
        return self._chunks(index, self._writers[index].chunks(deltas))

    def closing(self) -> bytes:
        return (event(self._head | {"choices": [], "usage": self._usage()}) if self._streams_usage else b"") + _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error_body(error)) + _DONE

    def _chunks(self, index: int, choices: Iterable[Json]) -> bytes:
        usage = {"usage": None} if self._streams_usage else {}
        return b"".join(event(self._head | {"choices": [{"index": index} | choice]} | usage) for choice in choices)

    def _usage(self) -> Json:
        totals = self.totals()
        return {
            "prompt_tokens": totals.prompt_tokens,
            "completion_tokens": totals.new_tokens,
            "total_tokens": totals.prompt_tokens + totals.new_tokens,
            "prompt_tokens_details": {"cached_tokens": totals.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": totals.accepted_prediction_tokens,
                "rejected_prediction_tokens": totals.rejected_prediction_tokens,
                "reasoning_tokens": totals.reasoning_tokens,
            },
        }
