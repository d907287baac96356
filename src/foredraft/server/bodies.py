"""Reading request bodies as JSON, within limits of size and depth, and writing JSON responses."""

from __future__ import annotations

import json
import math
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

from fastapi import Request, Response

from foredraft.server.errors import ApiError

Json: TypeAlias = dict[str, Any]

MAX_BODY_BYTES = 8 * 2**20
MAX_DEPTH = 64
MAX_BRACKETS = 250_000
"""No other thread runs while JSON is parsed, and millions of empty arrays would stall every stream for a second."""


async def body_chunks(request: Request) -> AsyncIterator[bytes]:
    # A page on any site can post a form to this port. A browser asks for permission only before it posts JSON.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and media_type != "application/json":
        raise ApiError("a request from a browser must have Content-Type: application/json", 415)
    too_large = ApiError(f"the body is over {MAX_BODY_BYTES // 2**20} MiB; send less", 413, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    size = brackets = 0
    async for chunk in request.stream():
        size += len(chunk)
        brackets += chunk.count(b"[") + chunk.count(b"{")
        if size > MAX_BODY_BYTES:
            raise too_large
        if brackets > MAX_BRACKETS:
            raise ApiError(f"the body has over {MAX_BRACKETS} opening brackets; send less", 413, code=too_large.code)
        yield chunk


def parse_json(text: bytes | str) -> Any:
    too_deep = ApiError(f"the JSON is nested more than {MAX_DEPTH} deep; flatten it")
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {str(error).partition(';')[0]}") from None
    if deeper_than(value, MAX_DEPTH):
        raise too_deep
    return value


def deeper_than(value: Any, limit: int) -> bool:
    """Whether more than `limit` arrays and objects lie one inside another."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for each in children for child in each if type(child) is dict or type(child) is list]
        if not level:
            break
    return bool(level)


def encode_json(value: Any) -> bytes:
    """JSON in pure ASCII, since some readers of event streams take U+2028 and U+0085 for the end of a line."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def json_response(value: Json) -> Response:
    return Response(encode_json(value), media_type="application/json")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
