"""`/v1/chat/completions`: turning its fields into requests, and their deltas into its answer."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

from foredraft.engine.session import Session
from foredraft.results import Delta, TokenLogprob
from foredraft.server.errors import ApiError
from foredraft.server.exchange import Exchange, Json, finite, spelt, token_name
from foredraft.server.schemas import ChatFields
from foredraft.server.tools import (
    CallFormat,
    CallParser,
    CallPart,
    Offer,
    call_grammar,
    offer_in,
    strict_arguments_grammar,
    template_messages,
)
from foredraft.text import TextStream, Tokenizer


def chat_exchange(fields: ChatFields, session: Session, call_format: CallFormat) -> Exchange:
    if not session.has_chat_template:
        raise ApiError(f"{fields.model} has no chat template; use /v1/completions")
    offer, options, grammar = offer_in(fields), fields.options(), None
    tools = [{"type": "function", "function": tool.function.model_dump()} for tool in offer.tools]
    prompt = session.tokenize(
        template_messages(fields.messages, tools, call_format),
        chat_template_kwargs=fields.chat_template_kwargs,
        tools=None if call_format is CallFormat.PROMPTED else tools,
    )
    if offer.required or (offer.tools and "json_schema" in options):
        answer = options.pop("json_schema", None)
        grammar = call_grammar(offer, call_format, session.tokenizer.special_id, None if offer.required else answer)
    elif "regex" not in options:
        grammar = strict_arguments_grammar(offer, session.tokenizer.special_id)
    choices = session.choices(prompt, session.options(options, grammar), fields.n)
    writers = [_Writer(fields, offer, session.tokenizer, prompt) for _ in choices]
    kind = "chat.completion.chunk" if fields.stream else "chat.completion"
    return Exchange(fields, choices, writers, "chatcmpl", kind, live=fields.stream)


class _Writer:
    def __init__(self, fields: ChatFields, offer: Offer, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._fields = fields
        self._tokenizer = tokenizer
        self._spell = TextStream(tokenizer, prompt).push
        names = {tool.function.name for tool in offer.tools}
        self._parser = CallParser(names, parallel=offer.parallel) if names else None

    def opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}]

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        text, parts = self._split(deltas)
        delta: Json = {"content": text} if text else {}
        if parts:
            delta["tool_calls"] = [{"index": part.index} | _call(part) for part in parts]
        about = self._about_tokens(deltas)
        chunks = [{"delta": delta, **about, "finish_reason": None}] if delta or any(about.values()) else []
        if reason := self._finish_reason(deltas):  # apart, as some clients read no text from the last chunk
            chunks.append({"delta": {}, "logprobs": None, "finish_reason": reason})
        return chunks

    def whole(self, deltas: Sequence[Delta]) -> Json:
        text, parts = self._split(deltas)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if parts:
            message |= {"content": text or None, "tool_calls": [_call(part) for part in parts]}
        return {"message": message, **self._about_tokens(deltas), "finish_reason": self._finish_reason(deltas)}

    def _split(self, deltas: Sequence[Delta]) -> tuple[str, list[CallPart]]:
        text = "".join(delta.text for delta in deltas)
        return self._parser.push(text, last=deltas[-1].result is not None) if self._parser else (text, [])

    def _finish_reason(self, deltas: Sequence[Delta]) -> str | None:
        if (result := deltas[-1].result) is None:
            return None
        called = self._parser is not None and self._parser.calls > 0
        return "tool_calls" if called and result.finish_reason == "stop" else result.finish_reason

    def _about_tokens(self, deltas: Sequence[Delta]) -> Json:
        about: Json = {"logprobs": None}
        if self._fields.logprobs:
            scores = (score for delta in deltas for score in delta.logprobs or ())
            content = [self._scored(score) for score in scores if self._tokenizer.is_text(score.token_id)]
            about["logprobs"] = {"content": content, "refusal": None}
        if self._fields.origins:
            about["origins"] = spelt(deltas, self._spell)
        return about

    def _scored(self, score: TokenLogprob) -> Json:
        top = [self._token(token, logprob) for token, logprob in score.top.items()]
        return self._token(score.token_id, score.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        spelling = self._tokenizer.token_bytes(token)
        return {"token": token_name(spelling), "logprob": finite(logprob), "bytes": list(spelling)}


def _call(part: CallPart) -> Json:
    if part.name is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
