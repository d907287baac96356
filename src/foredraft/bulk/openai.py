"""Reads the lines of OpenAI's batch files: each is a request's body, which becomes a prompt and keywords."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from foredraft.errors import RequestError, shown
from foredraft.files.records import PROMPT_FIELDS, prompt_of

MAX_CHOICES = 32

_FRAME = ("custom_id", "method", "url", "body")
_ROUTES = {"/chat/completions": "messages", "/completions": "prompt", "/responses": "input"}
"""The end of each URL, and the field that holds its prompt."""
_UNUSED = (
    *("user", "safety_identifier", "metadata", "store", "service_tier", "stream", "stream_options", "modalities"),
    *("prompt_cache_key", "prompt_cache_retention", "verbosity", "include", "truncation"),
)
"""Fields that change nothing here. Any other that is not an option fails its line, when the options are checked."""
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass(frozen=True)
class BatchRequest:
    prompt: Any
    """Chat messages, token ids, or text to continue as it is."""
    keywords: dict[str, Any]
    choices: int
    model: Any
    unused: set[str]


def is_batch_line(value: Any) -> bool:
    if not isinstance(value, dict) or value.keys() & PROMPT_FIELDS:
        return False
    return "body" in value and bool(value.keys() & {"custom_id", "url", "method"} or isinstance(value["body"], dict))


def batch_request(line: dict[str, Any]) -> BatchRequest:
    body = _given(line["body"], "body")
    unused = (line.keys() - _FRAME) | (body.keys() & _UNUSED)
    if body.get("modalities", ["text"]) != ["text"]:
        raise RequestError(f"modalities is {shown(body['modalities'])}; only text can be generated")
    keywords = {name: value for name, value in body.items() if name not in _UNUSED}
    field = _prompt_field(line.get("url"), body)
    if field == "input":
        unused |= _as_chat(keywords)
        field = "messages"
    prompt = prompt_of({field: keywords.pop(field)})
    model, choices = keywords.pop("model", None), keywords.pop("n", 1)
    if type(choices) is not int or not 1 <= choices <= MAX_CHOICES:
        raise RequestError(f"n is {shown(choices)}; give an integer from 1 to {MAX_CHOICES}")
    _as_keywords(keywords)
    return BatchRequest(prompt, keywords, choices, model, unused)


def _given(value: Any, name: str) -> dict[str, Any]:
    """An object's fields, less those that are null. A data frame writes 20 as 20.0, which is taken as meant."""
    if not isinstance(value, dict):
        raise RequestError(f"{name} is {shown(value)}; give a JSON object")
    given = {field: item for field, item in value.items() if item is not None}
    return given | {field: int(item) for field, item in given.items() if isinstance(item, float) and item.is_integer()}


def _prompt_field(url: Any, body: dict[str, Any]) -> str:
    fields = [field for end, field in _ROUTES.items() if url is None or str(url).rstrip("/ ").endswith(end)]
    if not fields:
        raise RequestError(f"url is {shown(url)}; only /v1{', /v1'.join(_ROUTES)} can be run")
    for field in fields if url is None else fields[:1]:
        if field in body:
            return field
    raise RequestError(f'its body needs "{fields[0]}"; its fields are {shown(list(body))}')


def _as_keywords(fields: dict[str, Any]) -> None:
    """Respell the fields that `LLM.generate` takes in another form."""
    if limits := [fields.pop(name) for name in _LIMITS if name in fields]:
        fields["max_tokens"] = None if limits[-1] == -1 else limits[-1]
    if fields.get("top_p") == 0:
        fields["top_p"] = math.ulp(0)  # OpenAI takes 0 to mean the likeliest token alone
    alternatives = fields.pop("top_logprobs", 0)
    if alternatives or isinstance(fields.get("logprobs"), bool):
        fields["logprobs"] = alternatives if alternatives or fields["logprobs"] else None
    if isinstance(prediction := fields.get("prediction"), dict):
        content: Any = prediction.get("content")
        is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
        fields["prediction"] = "".join(str(part.get("text", "")) for part in content) if is_parts else content
    for name, neutral in (("echo", False), ("best_of", 1)):
        if fields.pop(name, neutral) != neutral:
            raise RequestError(f"{name} is not supported; remove it")
    if "response_format" in fields:
        fields |= _constraint(_given(fields.pop("response_format"), "response_format"))


def _constraint(wanted: dict[str, Any]) -> dict[str, Any]:
    if wanted.get("type") == "text":
        return {}
    holder = _given(wanted.get("json_schema", wanted), "response_format.json_schema")
    if wanted.get("type") == "json_object" or (wanted.get("type") == "json_schema" and "schema" in holder):
        return {"json_schema": holder.get("schema") or {"type": "object"}}
    raise RequestError(f"the format is {shown(wanted)}; give the type text, json_object, or json_schema with a schema")


def _as_chat(fields: dict[str, Any]) -> set[str]:
    """Respell a body for /v1/responses as one for /v1/chat/completions. Returns the names of what is left out."""
    items = fields.pop("input")
    opening = [{"role": "system", "content": fields.pop("instructions")}] if "instructions" in fields else []
    items = items if isinstance(items, list) else [{"role": "user", "content": items}]
    fields["messages"] = [*opening, *map(_message, items)]
    text, reasoning = (_given(fields.pop(name, {}), name) for name in ("text", "reasoning"))
    if "format" in text:
        fields["response_format"] = text.pop("format")
    if "effort" in reasoning:
        fields["reasoning_effort"] = reasoning.pop("effort")
    if isinstance(fields.get("tools"), list):
        fields["tools"] = [_nested(tool) for tool in fields["tools"]]
    if "tool_choice" in fields:
        fields["tool_choice"] = _nested(fields["tool_choice"])
    return {*(f"text.{name}" for name in text), *(f"reasoning.{name}" for name in reasoning)}


def _message(item: Any) -> dict[str, Any]:
    if not isinstance(item, dict) or "role" not in item:
        raise RequestError(f"input holds {shown(item)}; give only messages there, or use /v1/chat/completions")
    content = item.get("content")
    if isinstance(content, list):
        content = [part | {"type": "text"} if isinstance(part, dict) and "text" in part else part for part in content]
    return {"role": item["role"], "content": content}


def _nested(tool: Any) -> Any:
    if not isinstance(tool, dict) or tool.get("type") != "function" or "function" in tool:
        return tool
    return {"type": "function", "function": {name: value for name, value in tool.items() if name != "type"}}
